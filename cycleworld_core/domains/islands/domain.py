"""What is particular to `islands`."""

from collections.abc import Mapping, Sequence
from itertools import groupby, pairwise, product
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cycleworld_core.domain import Domain, Score, Trial
from cycleworld_core.domains.islands import scores
from cycleworld_core.domains.islands.codec import MapCodec, to_latents
from cycleworld_core.domains.islands.simulator import (
    CHUNK,
    FIELDS,
    HEADINGS,
    SCENERIES,
    SIDE,
    flight,
    make_maps,
    seen_from,
)
from cycleworld_core.domains.islands.vocabulary import HEADING_DIM, FlightPrompts, say
from cycleworld_core.evaluation.statistics import Tally
from cycleworld_core.evaluation.trials import Protocol
from cycleworld_core.models.world import World
from cycleworld_core.randomness import keyed_noise, seed_for
from cycleworld_core.sampling.chunk import Chunk, prompts_by_video
from cycleworld_core.sampling.prompts import Condition
from cycleworld_core.sampling.timeline import Timeline

if TYPE_CHECKING:
    from cycleworld_core.training.data.clips import Source

SLIP = 0.015  # of the picture: a chunk that turns more of it between land and sea has a fault


class Islands(Domain):
    parts = (MapCodec, FlightPrompts)
    scores = MappingProxyType(
        {
            "map_error": Score("Squared error of the last map against the first, moved as the prompts say"),
            "wrong_coast": Score("Share of the last picture that has land and sea mixed up", format=".1%"),
            "likeness": Score("Correlation of the last map with the first, at the best shift", "higher", ".2f"),
            "speed": Score("The camera's speed, over the one asked for", "nearer 1", ".3f"),
        }
    )
    hint = (
        "This small model flies north, south, east or west, or hovers. The first prompt may choose what it flies "
        "over: islands, continents, lakes or a desert. The map wraps round at its edges."
    )
    watch = "Pick an island and follow it. The map should only slide, never change."
    quick_prompts = MappingProxyType({way: say({"way": way}) for way in HEADINGS})
    drawable = True

    def prompts(self, world: World) -> list[str]:
        return [say({"way": way, "scenery": scenery}) for way, scenery in product(HEADINGS, SCENERIES)]

    def clips(self, world: World) -> "Source":
        from cycleworld_core.domains.islands.clips import FlightClips

        return FlightClips()

    def trial(self, world: World, protocol: Protocol, seeds: Sequence[int]) -> Trial:
        return Trial([timeline(protocol, seed) for seed in seeds])

    def true_trial(self, world: World, protocol: Protocol, seeds: Sequence[int]) -> Trial:
        timelines = self.trial(world, protocol, seeds).timelines
        noise = torch.stack([keyed_noise((FIELDS, SIDE, SIDE), "truth", seed) for seed in seeds])
        maps = make_maps(torch.tensor([seed % len(SCENERIES) for seed in seeds]), noise)
        path = route(world, [t.by_chunk(world) for t in timelines])
        return Trial(timelines, torch.stack([to_latents(seen_from(maps, part)) for part in path.split(CHUNK, 1)], 1))

    def score(self, world: World, chunks: Sequence[Chunk], trial: Trial | None = None) -> dict[str, Tally]:
        """The camera's speed is read from the latents, and the rest from decoded pictures."""
        flown = places(world, chunks)
        first, last = (scores.read_back(last_map(chunk).to(world.device)).cpu() for chunk in (chunks[0], chunks[-1]))
        truth = seen_from(first, flown[:, -1:])[:, 0]
        moves = torch.stack([scores.camera_move(*pair) for pair in pairwise(map(last_map, chunks))], 1)
        asked = flown.diff(dim=1)
        return {
            "map_error": Tally.of(scores.map_error(last, truth)),
            "wrong_coast": Tally.of(scores.wrong_coast(last, truth)),
            "likeness": Tally.of(scores.likeness(last, first)),
            "speed": Tally((moves * asked).sum((1, 2)).numpy(), asked.square().sum((1, 2)).numpy()),
        }

    def errors(self, world: World, chunks: Sequence[Chunk], since: int = 0) -> NDArray[Any]:
        """The map's error, read from the latents."""
        truth = seen_from(last_map(chunks[0]), places(world, chunks)[:, since:])
        return scores.map_error(torch.stack([last_map(chunk) for chunk in chunks[since:]], 1), truth).numpy()

    def faults(self, world: World, chunks: Sequence[Chunk]) -> Mapping[str, tuple[NDArray[Any], NDArray[Any]]]:
        steps = zip(pairwise(map(last_map, chunks)), places(world, chunks).diff(dim=1).split(1, 1), strict=True)
        wrong = np.stack([scores.wrong_coast(b, seen_from(a, move)[:, 0]) for (a, b), move in steps], 1)
        return {f"{SLIP:.1%} of land and sea changed": (wrong > SLIP, np.ones_like(wrong, bool))}


def timeline(protocol: Protocol, seed: int) -> Timeline:
    """The sceneries take turns, and every prompt has another heading than the one before."""
    rng, count = np.random.default_rng(seed_for("trial", seed)), len(HEADINGS)
    turns = (rng.integers(count) + rng.integers(1, count, len(protocol.switches)).cumsum()) % count
    meanings = [{"way": list(HEADINGS)[turn]} for turn in turns]
    meanings[0]["scenery"] = list(SCENERIES)[seed % len(SCENERIES)]
    return Timeline(dict(zip(protocol.switches, map(say, meanings), strict=True)), protocol.seconds)


def last_map(chunk: Chunk) -> Tensor:
    return chunk.latent[:, -1, -FIELDS:]


def route(world: World, prompts: Sequence[Sequence[Any]]) -> Tensor:
    """The camera's position in every picture, from each video's prompts, chunk by chunk."""
    encoder = world.text_encoder

    def headings(video: Sequence[Any]) -> Tensor:
        spells = [list(spell) for _, spell in groupby(video, lambda row: id(row) if isinstance(row, Tensor) else row)]
        embeddings = Condition.of(encoder, [spell[0] for spell in spells], opening=False).embedding(encoder)
        return embeddings[:, 0, :HEADING_DIM].repeat_interleave(torch.tensor([len(spell) for spell in spells]), 0)

    return flight(torch.stack([headings(video) for video in prompts]).double())


def places(world: World, chunks: Sequence[Chunk]) -> Tensor:
    """[videos, chunks, 2]: where the camera should be at the end of each chunk, counted from the end of the first."""
    ends = route(world, prompts_by_video(chunks))[:, CHUNK - 1 :: CHUNK]
    return ends - ends[:, :1]


DOMAIN = Islands()

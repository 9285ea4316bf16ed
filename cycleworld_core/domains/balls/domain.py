"""What is particular to worlds of balls."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import combinations, compress, product
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cycleworld_core.domain import Domain, Score, Trial
from cycleworld_core.domains.balls import scores
from cycleworld_core.domains.balls.codec import BallCodec
from cycleworld_core.domains.balls.drawing import render
from cycleworld_core.domains.balls.scores import Expected
from cycleworld_core.domains.balls.simulator import CHUNK, COLOURS, GRAVITY, random_start, simulate
from cycleworld_core.domains.balls.tracking import Tracks, track
from cycleworld_core.domains.balls.vocabulary import Lexicon, Scene, parse
from cycleworld_core.evaluation.statistics import Tally
from cycleworld_core.evaluation.trials import Protocol
from cycleworld_core.models.world import World
from cycleworld_core.randomness import seed_for
from cycleworld_core.sampling.blend import Blend
from cycleworld_core.sampling.chunk import Chunk, prompts_by_video
from cycleworld_core.sampling.prompts import Condition
from cycleworld_core.sampling.timeline import Timeline

if TYPE_CHECKING:
    from cycleworld_core.training.data.clips import Source

SIZE = 128  # of the pictures that are scored
NUDGE = 1 / 512  # of the perturbed simulator's start: a quarter of a scored pixel


class Balls(Domain):
    parts = (BallCodec, Lexicon)
    scores = MappingProxyType(
        {
            "physics_error": Score("Position error over a chunk, in radii, against the simulator", format=".3f"),
            "intact": Score("Share of pictures with exactly the right balls", "higher", ".1%"),
            "fault_rate": Score("Share of chunks in which a ball vanishes, splits or jumps", format=".1%"),
            "motion": Score("Speed in the last 10 s, over the simulator's", "nearer 1", ".2f"),
            "obedience": Score("Share of prompts whose gravity shows", "higher", ".0%"),
        }
    )
    hint = (
        "This small model knows red, green, blue and yellow balls, which the first prompt chooses, and gravity that "
        "pulls down, up, left or right, or none."
    )
    watch = "Watch whether the balls keep their speed. The cycle does not help here, and in time they lie on the floor."
    quick_prompts = MappingProxyType(
        {way: f"gravity pulls {way}" for way in ("down", "up", "left", "right")} | {"float": "no gravity"}
    )

    def recognises(self, card: Mapping[str, Any], parts: Sequence[str]) -> bool:
        return Lexicon.__name__ in parts

    def prompts(self, world: World) -> list[str]:
        casts = [cast for n in range(1, len(COLOURS) + 1) for cast in combinations(COLOURS, n)]
        return [str(Scene(*scene)) for scene in product(casts, GRAVITY)]

    def clips(self, world: World) -> "Source":
        from cycleworld_core.domains.balls.clips import BallClips

        return BallClips()

    def trial(self, world: World, protocol: Protocol, seeds: Sequence[int]) -> Trial:
        return Trial([timeline(protocol, seed) for seed in seeds])

    def true_trial(self, world: World, protocol: Protocol, seeds: Sequence[int]) -> Trial:
        return replace(self.trial(world, protocol, seeds), truth=simulated(world, protocol, seeds))

    def nudged_truth(self, world: World, protocol: Protocol, seeds: Sequence[int]) -> Tensor:
        return simulated(world, protocol, seeds, NUDGE)

    def score(self, world: World, chunks: Sequence[Chunk], trial: Trial | None = None) -> dict[str, Tally]:
        return scores.score(*watched(world, chunks))

    def faults(self, world: World, chunks: Sequence[Chunk]) -> Mapping[str, tuple[NDArray[Any], NDArray[Any]]]:
        """Only a chunk that follows an intact one can go wrong."""
        tracks, expected = watched(world, chunks)
        eligible = scores.by_chunk(scores.intact_pictures(tracks, expected.present)).all(2)[:, :-1]
        error = scores.physics_error(np.where(expected.present[:, None, :, None], tracks.position, np.nan), expected)
        worst = np.where(expected.present[:, None], error.mean(2), 0).max(-1)
        return {
            "a fault": (scores.faulty_chunks(tracks, expected.present)[:, 1:], eligible),
            "a ball off by a radius": (worst > 1, eligible),
        }


def timeline(protocol: Protocol, seed: int) -> Timeline:
    """One to four balls, each count as likely, and a different gravity in every segment."""
    rng = np.random.default_rng(seed_for("trial", seed))
    colours = tuple(compress(COLOURS, rng.permutation(4) <= rng.integers(4)))
    turns = (rng.integers(5) + rng.integers(1, 5, len(protocol.switches)).cumsum()) % 5
    scenes = [Scene(() if i else colours, list(GRAVITY)[turn]) for i, turn in enumerate(turns)]
    return Timeline(dict(zip(protocol.switches, map(str, scenes), strict=True)), protocol.seconds)


@torch.no_grad()
def simulated(world: World, protocol: Protocol, seeds: Sequence[int], nudge: float = 0) -> Tensor:
    """True latents [videos, chunks, ...], coded by way of their pictures."""
    expected = expectation([timeline(protocol, seed).by_chunk(world) for seed in seeds])
    rng = np.random.default_rng(seed_for("truth", seeds[0]))
    start = random_start(expected.present, rng)
    start = replace(start, position=start.position + rng.normal(0, nudge, start.position.shape))
    path, _ = simulate(start, expected.gravity.repeat(CHUNK, 1))
    videos = zip(torch.tensor(path).float().unflatten(1, (-1, CHUNK)), torch.tensor(expected.present), strict=True)
    return torch.stack(
        [
            torch.cat(
                [world.codec.encode(render(chunk, present, SIZE)[None].to(world.device)).cpu() for chunk in chunks]
            )
            for chunks, present in videos
        ]
    )


def expectation(prompts: Sequence[Sequence[Blend]]) -> Expected:
    """From each video's prompts, chunk by chunk. A blend asks for the weighted mean of its gravities."""
    scenes = {text: parse(text) for text in {text for video in prompts for blend in video for text in blend}}
    present = [[any(c in scenes[text].colours for text in video[0]) for c in COLOURS] for video in prompts]
    pull = {text: np.array(GRAVITY[scene.gravity]) for text, scene in scenes.items()}
    gravity = np.array([[sum(w * pull[text] for text, w in blend.items()) for blend in video] for video in prompts])
    return Expected(np.array(present), gravity, np.diff(gravity, axis=1, prepend=gravity[:, :1]).any(-1).cumsum(1))


@torch.no_grad()
def watched(world: World, chunks: Sequence[Chunk]) -> tuple[Tracks, Expected]:
    """The balls in the decoded pictures, and those asked for. If no first prompt names any, the first picture does."""
    pictures = (world.codec.frames(chunk.latent.to(world.device), (SIZE, SIZE), {}) for chunk in chunks)
    tracks = Tracks.join([track(x.cpu().numpy()) for x in pictures])
    readings: Any = [Condition.of(world.text_encoder, video, opening=True).rows for video in prompts_by_video(chunks)]
    expected = expectation(readings)
    named = expected.present.any(1, keepdims=True) & bool(chunks[0].prompts)
    return tracks, replace(expected, present=np.where(named, expected.present, tracks.seen[:, 0]))


DOMAIN = Balls()

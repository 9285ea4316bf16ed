"""Batches of `balls` videos under random prompts, and their scores."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from cycleworld_core.cycle.guidance import Guide
from cycleworld_core.errors import require, require_number
from cycleworld_core.evaluation.physics import Expected, score
from cycleworld_core.evaluation.statistics import Tally
from cycleworld_core.evaluation.tracking import Tracks, track
from cycleworld_core.models.lexicon import Lexicon, Scene, parse
from cycleworld_core.models.world import World
from cycleworld_core.randomness import seed_for
from cycleworld_core.sampling.blend import Blend
from cycleworld_core.sampling.chunk import Chunk
from cycleworld_core.sampling.generation import generate
from cycleworld_core.sampling.rollout import Rollout
from cycleworld_core.sampling.timeline import Timeline
from cycleworld_core.simulators import balls
from cycleworld_core.simulators.drawing import render

TEST_SEEDS = 1_000_000
"""The first seed of reported scores. Settings are tuned on lower ones only."""
SIZE = 128  # of the pictures that are scored
BATCH = 64


@dataclass(frozen=True)
class Protocol:
    seeds: int = 64
    seconds: float = 10.0
    switch_every: float = 10.0
    first_seed: int = TEST_SEEDS

    def __post_init__(self) -> None:
        require_number("seeds", self.seeds, 1, 100_000, whole=True)
        require_number("first_seed", self.first_seed, 0, 2**62, whole=True)
        require_number("seconds", self.seconds, 1.5, 3600)
        require_number("switch_every", self.switch_every, 1.5, 3600)

    @property
    def all_seeds(self) -> range:
        return range(self.first_seed, self.first_seed + self.seeds)

    def batches(self) -> Iterator[range]:
        return (self.all_seeds[i : i + BATCH] for i in range(0, self.seeds, BATCH))

    def timeline(self, seed: int) -> Timeline:
        """One to four balls, each count as likely, and a different gravity in every segment."""
        rng = np.random.default_rng(seed_for("trial", seed))
        colours = tuple(compress(balls.COLOURS, rng.permutation(4) <= rng.integers(4)))
        starts = np.arange(0, self.seconds - 1.49, self.switch_every)
        turns = (rng.integers(5) + rng.integers(1, 5, len(starts)).cumsum()) % 5
        scenes = [Scene(() if i else colours, list(balls.GRAVITY)[turn]) for i, turn in enumerate(turns)]
        return Timeline({start: str(scene) for start, scene in zip(starts, scenes, strict=True)}, self.seconds)


@dataclass(frozen=True)
class Trials:
    tracks: Tracks
    expected: Expected
    discrepancy: balls.Array | None = None  # [videos, chunks − 1]

    def scores(self) -> dict[str, Tally]:
        return score(self.tracks, self.expected)


def has_physics(world: World) -> bool:
    return isinstance(world.text_encoder, Lexicon)


def scored_world(world: World) -> World:
    require(has_physics(world), f"Physics scores need a world of balls, and {world.card.name} is none.")
    return world.resized((SIZE, SIZE))


def expectation(prompts: Sequence[Sequence[Blend]]) -> Expected:
    """From each video's prompts, chunk by chunk. A blend asks for the weighted mean of its gravities."""
    scenes = {text: parse(text) for text in {text for video in prompts for blend in video for text in blend}}
    present = [[any(c in scenes[text].colours for text in video[0]) for c in balls.COLOURS] for video in prompts]
    pull = {text: np.array(balls.GRAVITY[scene.gravity]) for text, scene in scenes.items()}
    gravity = np.array([[sum(w * pull[text] for text, w in blend.items()) for blend in video] for video in prompts])
    return Expected(np.array(present), gravity, np.diff(gravity, axis=1, prepend=gravity[:, :1]).any(-1).cumsum(1))


def protocol_expectation(world: World, protocol: Protocol) -> Expected:
    timelines = [protocol.timeline(seed) for seed in protocol.all_seeds]
    return expectation([[t.at(n * world.chunk_seconds) for n in range(t.chunks(world))] for t in timelines])


def run_trials(world: World, protocol: Protocol, guidance: Guide | None = None, monitor: bool = False) -> Trials:
    world, tracks, measured = scored_world(world), [], []
    expected = protocol_expectation(world, protocol)
    with tqdm(total=expected.segment.size, unit="chunk", leave=False, mininterval=1) as bar:
        for batch in protocol.batches():
            rollout, parts = Rollout(world, batch, monitor=monitor), []
            for chunk in generate(
                world, [protocol.timeline(seed) for seed in batch], guidance=guidance, rollout=rollout
            ):
                parts.append(track(chunk.frames))
                bar.update(len(batch))
            tracks.append(Tracks.join(parts))
            measured.append([chunk.discrepancy for chunk in rollout.history[1:]])
    discrepancy = np.concatenate(measured, 1).T if monitor else None
    return Trials(Tracks.join(tracks, axis=0), expected, discrepancy)


def true_start(expected: Expected, seed: int) -> balls.State:
    return balls.random_start(expected.present, np.random.default_rng(seed_for("truth", seed)))


@torch.no_grad()
def encode_truth(world: World, position: balls.Array, present: np.ndarray) -> Tensor:
    """Latents of simulated positions [videos, pictures, colours, 2], by way of their pictures."""
    clips = zip(torch.tensor(position).float(), torch.tensor(present), strict=True)
    return torch.cat([world.codec.encode(render(p, there, SIZE)[None].to(world.device)) for p, there in clips])


@torch.no_grad()
def codec_ceiling(world: World, protocol: Protocol) -> Trials:
    """True simulations, passed through the codec: the best that any generator could score."""
    world = scored_world(world)
    expected = protocol_expectation(world, protocol)
    path, _ = balls.simulate(true_start(expected, protocol.first_seed), expected.gravity.repeat(balls.CHUNK, 1))
    parts = []
    for chunk in tqdm(np.split(path, expected.gravity.shape[1], 1), leave=False, mininterval=1):
        parts.append(
            track(world.codec.frames(encode_truth(world, chunk, expected.present), (SIZE, SIZE), {}).cpu().numpy())
        )
    return Trials(Tracks.join(parts), expected)


def video_trial(chunks: Sequence[Chunk], tracks: Sequence[Tracks]) -> Trials:
    """One video that is already made. If its first prompt names no ball, those of its first picture are expected."""
    first = next(chunk for chunk in chunks if chunk.prompts)
    expected, joined = (
        expectation([[(chunk.prompts or first.prompts)[0] for chunk in chunks]]),
        Tracks.join(list(tracks)),
    )
    if first.index or not expected.present.any():
        expected = replace(expected, present=joined.seen[:, 0])
    return Trials(joined, expected)

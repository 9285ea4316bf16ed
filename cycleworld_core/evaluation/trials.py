"""Batches of videos under a domain's random prompts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor
from tqdm.auto import tqdm

from cycleworld_core.cycle.guidance import Guide
from cycleworld_core.cycle.reverse import cycle_discrepancy
from cycleworld_core.domain import Trial
from cycleworld_core.errors import require_number
from cycleworld_core.models.corrector import Reverse
from cycleworld_core.models.world import World
from cycleworld_core.sampling.chunk import Chunk
from cycleworld_core.sampling.generation import actions_by_chunk, generate
from cycleworld_core.sampling.rollout import Rollout

TEST_SEEDS = 1_000_000
"""The first seed of reported scores. Settings are tuned on lower ones only."""
BATCH, BATCH_SECONDS = 64, 64 * 60  # Longer videos come in smaller batches, which bounds the memory.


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

    @property
    def tuning(self) -> bool:
        """Whether settings may be chosen on these videos. A domain with little data keeps the two kinds apart."""
        return self.first_seed < TEST_SEEDS

    @property
    def switches(self) -> list[float]:
        """When each prompt starts. The last has two chunks or more."""
        return np.arange(0, self.seconds - 1.49, self.switch_every).tolist()

    def batches(self, world: World, most: int | None = None) -> Iterator[range]:
        """As many seeds as the world has true videos for. With none, its domain says why at the first batch."""
        seeds = self.all_seeds[: world.domain.available(world, self) or None]
        size = min(most or BATCH, max(1, int(BATCH_SECONDS / self.seconds)))
        return (seeds[i : i + size] for i in range(0, len(seeds), size))


def play(
    world: World, trial: Trial, seeds: Sequence[int], guidance: Guide | None, monitor: bool = False
) -> list[Chunk]:
    """A trial's videos, without their pictures."""
    start = None if trial.truth is None else trial.truth[:, 0]
    rollout = Rollout(world, seeds, start=start, monitor=monitor, decode=False)
    chunks = generate(world, trial.timelines, guidance=guidance, rollout=rollout, actions=trial.actions)
    total = max(timeline.chunks(world) for timeline in trial.timelines) - len(rollout)
    for _ in tqdm(chunks, f"{len(seeds)} videos", total, leave=False, unit="chunk", mininterval=1, delay=1):
        pass
    return rollout.history


def true_chunks(world: World, trial: Trial) -> list[Chunk]:
    """A trial's truth, as if it had been generated."""
    assert trial.truth is not None
    prompts = zip(*(timeline.by_chunk(world) for timeline in trial.timelines), strict=True)
    moves = actions_by_chunk(world, trial.actions, *trial.truth.shape[:2])
    return [
        Chunk(n, n * world.chunk_seconds, trial.truth[:, n], rows, actions=None if moves is None else moves[:, n])
        for n, rows in enumerate(prompts)
    ]


def reverses(world: World, trial: Trial, seeds: Sequence[int]) -> Iterator[tuple[Reverse, Tensor]]:
    """R and its ε for each of a trial's chunks but the first, as a rollout would set them up."""
    first, *chunks = true_chunks(world, trial)
    rollout = Rollout(world, seeds)
    rollout.commit(first)
    for chunk in chunks:
        yield rollout.reverse(chunk.prompts, chunk.actions), rollout.noise("monitor")
        rollout.commit(chunk)


def reverse_errors(world: World, trial: Trial, seeds: Sequence[int]) -> Tensor:
    """D of each video's second true chunk: R's own error."""
    assert trial.truth is not None
    reverse, noise = next(reverses(world, trial, seeds))
    previous, x = trial.truth[:, :2].to(world.device).unbind(1)
    return cycle_discrepancy(reverse, x, previous, noise).cpu()

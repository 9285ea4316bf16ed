"""One side of a video: generated here, or read from a run whose weights are missing."""

import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from cycleworld_core.domain import Domain
from cycleworld_core.errors import require
from cycleworld_core.io.recording import FILES
from cycleworld_core.io.run import Run
from cycleworld_core.models.world import World
from cycleworld_core.sampling.chunk import Chunk
from cycleworld_core.sampling.rollout import Rollout
from cycleworld_core.sampling.timeline import Timeline


class Side(ABC):
    world_name: str
    fps: float
    traits: dict[str, str]
    """What may tell it from another side, in words."""
    domain = Domain()

    @property
    @abstractmethod
    def history(self) -> Sequence[Chunk]: ...

    @abstractmethod
    def picture_count(self, chunks: int) -> int:
        """How many pictures the first chunks hold."""

    @abstractmethod
    def frames(self, index: int) -> NDArray[Any]:
        """A chunk's pictures, or its states."""

    @abstractmethod
    def save(self, folder: Path, timeline: Timeline | None) -> None:
        """Write a run folder."""

    def errors(self) -> list[float]:
        """Each chunk's true error. Empty where the truth is not known."""
        return []

    def scores(self, chunks: int) -> dict[str, float | None]:
        """The domain's scores of the first chunks."""
        return {}

    def release(self) -> None:  # noqa: B027
        """Free any caches."""


class Generated(Side):
    def __init__(self, rollout: Rollout, inherited: Sequence[Chunk] = ()) -> None:
        """inherited: first chunks from another seed or other weights. To the rollout they are a given start."""
        self.rollout, self.inherited, self.world = rollout, list(inherited), rollout.world
        self.world_name, self.fps, self.domain = self.world.card.name, self.world.card.fps, self.world.domain
        self.traits = {
            "variant": self.world.variant or "",
            "corrector": f"{self.world.corrector.kind} corrector" if self.world.corrector else "",
            "lora": "LoRA" if "lora" in self.world.hashes else "",
            "seed": f"seed {rollout.seed}",
        }
        self._errors: list[float] = []

    def __len__(self) -> int:
        return len(self.rollout)

    @property
    def history(self) -> list[Chunk]:
        if not self.inherited:
            return self.rollout.history
        return self.inherited + self.rollout.history[len(self.inherited) :]

    def picture_count(self, chunks: int) -> int:
        return self.world.codec.picture_count(chunks * self.world.card.sampler.chunk_frames)

    def frames(self, index: int) -> NDArray[Any]:
        return self.rollout.frames(self.rollout.history[index])

    def save(self, folder: Path, timeline: Timeline | None) -> None:
        Run.save(folder, self.rollout, timeline)

    @torch.no_grad()
    def errors(self) -> list[float]:
        history, known = self.history, len(self._errors)
        if known < len(history) and history[-1].prompts:
            new = self.domain.errors(self.world, history, known)
            self._errors += [] if new is None else new[0].tolist()
        return self._errors

    @torch.no_grad()
    def scores(self, chunks: int) -> dict[str, float | None]:
        history = self.history[:chunks]
        if len(history) < 2 or not history[-1].prompts:
            return {}
        return {name: tally.estimate().value for name, tally in self.domain.score(self.world, history).items()}

    def release(self) -> None:
        self.rollout.release()

    def branch(self, at: int) -> "Generated":
        return Generated(self.rollout.branch(at), self.inherited[:at])

    def handed_to(self, world: World, seed: int) -> "Generated":
        """A copy that these weights and this seed will continue."""
        if world.hashes == self.world.hashes and seed == self.rollout.seed and world.card.size == self.world.card.size:
            return self.branch(len(self))
        require(
            (world.card.space, world.chunk_shape) == (self.world.card.space, self.world.chunk_shape),
            "A branch cannot change to another world or size. Set them back, or press Play for a new video.",
        )
        return Generated(Rollout(world, seed, start=self.rollout.latents), self.history)


class Recorded(Side):
    """It plays the run's saved video."""

    def __init__(self, run: Run) -> None:
        self.run, self.world_name, self.fps = run, run.origin.world, run.origin.fps
        self.traits = {"variant": run.origin.variant or "", "seed": f"seed {run.seed}"}
        self._reader: tuple[int, Iterator[NDArray[Any]]] = (-1, iter(()))

    @property
    def history(self) -> list[Chunk]:
        return self.run.chunks

    @cached_property
    def _lengths(self) -> tuple[int, int]:
        """Pictures in the first chunk, which may be short, and in each later one."""
        saved, each = sum(1 for _ in self.run.pictures()), self.run.origin.chunk_pictures
        require(saved > each * (len(self.history) - 1), "This run's video is shorter than its record.")
        return saved % each or each, each

    def picture_count(self, chunks: int) -> int:
        first, each = self._lengths
        return first + (chunks - 1) * each if chunks else 0

    def frames(self, index: int) -> NDArray[Any]:
        (position, pictures), first = self._reader, self.picture_count(index)
        if position != index:
            pictures = islice(self.run.pictures(), first, None)
        self._reader = index + 1, pictures
        return np.stack(list(islice(pictures, self.picture_count(index + 1) - first)))

    def save(self, folder: Path, timeline: Timeline | None) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        for path in (self.run.folder / name for name in FILES):
            if path.exists():
                shutil.copy(path, folder)

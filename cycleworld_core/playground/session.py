"""One user's video: steer it while it grows, compare it with another setting, branch it, save it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cycleworld_core.cycle.guidance import Guidance, Guide
from cycleworld_core.errors import Refusal, require
from cycleworld_core.io.files import write_json
from cycleworld_core.io.run import Run, write_discrepancies
from cycleworld_core.io.video import write_gif, write_video
from cycleworld_core.models.world import World
from cycleworld_core.sampling.chunk import Chunk
from cycleworld_core.sampling.disturbance import Disturbance
from cycleworld_core.sampling.generation import generate
from cycleworld_core.sampling.rollout import Rollout
from cycleworld_core.sampling.timeline import Timeline, Words

WORKING_MEMORY = 16 * 2**30  # on a GPU, for guidance and decoding


@dataclass(frozen=True)
class Rival:
    """The other side of a comparison. It shares the seed and the prompts, and differs in one setting."""

    eta: float | None = None
    """0 turns guidance off."""
    world: World | None = None

    def guidance(self, main: Guide | None) -> Guide | None:
        if self.eta is None:
            return main
        return replace(main if isinstance(main, Guidance) else Guidance(), eta=self.eta) if self.eta else None


def describe(guidance: Guide | None) -> str:
    if isinstance(guidance, Guidance):
        return f"CGI, η = {guidance.eta:g}" + (f", K = {guidance.k}" if guidance.k != 1 else "")
    return "CGI off" if guidance is None else "own guidance"


@dataclass(eq=False)
class Session:
    sides: list[Rollout]
    """The user's video, then the rival's if there is one."""
    timeline: Timeline
    rival: Rival | None = None
    in_turn: bool = False
    """Finish the first side before starting the second, so that only one cache exists at a time."""
    parent: list[Chunk] = field(default_factory=list)
    """The chunks of the video that this one branched from."""
    _switches: dict[int, Words] = field(default_factory=dict)
    _disturbances: dict[int, Disturbance] = field(default_factory=dict)
    _repeating: bool = False
    """Whether chunks take the guidance that they had in the parent. It ends once the user changes it."""
    controls: Guide | None = None
    """The guidance that the user last asked for."""

    @classmethod
    def begin(
        cls, world: World, timeline: Timeline, seed: int = 0, start: Tensor | None = None, rival: Rival | None = None
    ) -> "Session":
        timeline.check(world)
        worlds = [world, *([rival.world or world] if rival else [])]
        session = cls([Rollout(each, seed, start=start) for each in worlds], timeline, rival)
        require(not session.finished, "The start already fills the video. Make the video longer.")
        session.in_turn = bool(rival) and not _room_for_two(world)
        return session

    @classmethod
    def open(cls, run: Run, world: World) -> "Session":
        """A saved run, to extend, branch or repeat."""
        disturbances = {chunk.index: chunk.disturbance for chunk in run.chunks if chunk.disturbance}
        return cls([run.rollout(world)], run.timeline, _disturbances=disturbances, controls=run.chunks[-1].guidance)

    @property
    def world(self) -> World:
        return self.sides[0].world

    @property
    def made(self) -> int:
        """Chunks that every side has."""
        return min(map(len, self.sides))

    @property
    def finished(self) -> bool:
        return self.made >= self.timeline.chunks(self.world)

    @property
    def labels(self) -> list[str]:
        guides = [self.controls, *([self.rival.guidance(self.controls)] if self.rival else [])]
        variants = self.rival and self.rival.world
        return [f"{s.world.variant}, " * bool(variants) + describe(g) for s, g in zip(self.sides, guides, strict=True)]

    def advance(self, guidance: Guide | None) -> list[Chunk]:
        """Make the next chunk on every side. If the sides take turns, the list is empty until both have it."""
        require(not self.finished, "The video has reached its end. Make it longer to go on.")
        if guidance != self.controls:
            self.controls, self._repeating = guidance, False
        (main, *others), made = self.sides, []
        if len(main) < self.timeline.chunks(self.world) and (self.in_turn or len(main) == self.made):
            guide = self.parent[len(main)].guidance if self._repeating and len(main) < len(self.parent) else guidance
            made = [
                next(generate(self.world, self.timeline, guidance=guide, rollout=main, disturbances=self._disturbances))
            ]
            if self.in_turn:
                return []
        for other in others if self.rival else ():
            if self.in_turn:
                main.release(decoder=False)
            model = main.history[len(other)]
            made = made or [replace(model, frames=main.frames(model))]
            made.append(other.step(model.prompts, self.rival.guidance(model.guidance), model.disturbance))  # type: ignore[union-attr]
        return made

    def frames(self, index: int) -> list[NDArray[Any]]:
        """An earlier chunk's pictures on every side."""
        return [side.frames(side.history[index]) for side in self.sides]

    def say(self, prompt: Words) -> None:
        """Switch to this prompt from the next chunk until the timeline's next one."""
        n = len(self.sides[0])
        require(n < self.timeline.chunks(self.world), "The video has reached its end. Make it longer, or branch.")
        timeline = self.timeline.switched(self.world, n, prompt)
        timeline.check(self.world)
        self.timeline, self._switches[n] = timeline, prompt

    def retime(self, timeline: Timeline) -> None:
        """Replace the plan. Chunks already made, and prompts given with `say`, stay."""
        for n, prompt in self._switches.items():
            timeline = timeline.switched(self.world, n, prompt) if n < timeline.chunks(self.world) else timeline
        timeline.check(self.world)
        self.timeline = timeline

    def disturb(self, disturbance: Disturbance) -> None:
        """Damage the next chunk, on every side."""
        require(not self.finished, "The video has reached its end. Play one, then disturb it.")
        self._disturbances[len(self.sides[0])] = disturbance

    def branch(self, at: int) -> "Session":
        """Keep the first `at` chunks. Until something is changed, the branch repeats this video."""
        history = self.sides[0].history
        at = max(at, sum(not chunk.prompts for chunk in history))
        return replace(
            self,
            sides=[side.branch(at) for side in self.sides],
            parent=history[:],
            _switches=dict(self._switches),
            _disturbances=dict(self._disturbances),
            _repeating=True,
        )

    def release(self) -> None:
        """Free the caches, and keep the video."""
        for side in self.sides:
            side.release()

    @torch.no_grad()
    def report(self) -> list[dict[str, Any]]:
        """Each side's cost and mean discrepancy and, in a world of balls, its true physics scores."""
        rows = []
        for label, side in zip(self.labels, self.sides, strict=True):
            chunks = side.history[: self.made]
            made, measured = (
                [c for c in chunks if c.prompts],
                [c.discrepancy for c in chunks if c.discrepancy is not None],
            )
            row: dict[str, Any] = {"side": label, "discrepancy": fmean(measured) if measured else None}
            row["seconds_per_chunk"] = fmean(c.compute_seconds for c in made) if made else None
            if made and len(chunks) > 1:
                scores = side.world.domain.score(side.world, chunks)
                row |= {name: tally.estimate().value for name, tally in scores.items()}
            rows.append(row)
        return rows

    def export(self, path: Path) -> Path:
        """By the ending: .mp4 or .gif (all sides), .csv (discrepancies), .json (timeline) or .zip (the run)."""
        require(self.made, "There is nothing to save yet. Play a video first.")
        card = self.world.card
        chunks = (side_by_side(self.frames(i)) for i in range(self.made))
        match path.suffix:
            case ".mp4":
                write_video(path, chunks, (card.size[0] * len(self.sides), card.size[1]), card.fps)
            case ".gif":
                write_gif(path, chain.from_iterable(chunks), card.fps)
            case ".csv":
                write_discrepancies(path, [side.history for side in self.sides])
            case ".json":
                write_json(path, self.timeline.to_json())
            case ".zip":
                with TemporaryDirectory() as folder:
                    Run.save(folder, self.sides[0], self.timeline).pack(path)
            case _:
                raise Refusal(f"Cannot save {path.name}. The ending must be .mp4, .gif, .csv, .json or .zip.")
        return path


def side_by_side(sides: Sequence[NDArray[np.uint8]]) -> NDArray[np.uint8]:
    """The rival goes on the left, and a grey line marks where its picture ends."""
    frames, width = np.concatenate(sides[::-1], 2), sides[0].shape[2]
    if len(sides) > 1:
        frames[:, :, width - 1 : width + 1] = 128
    return frames


def _room_for_two(world: World) -> bool:
    if world.device.type != "cuda":
        return True
    c, (_, _, height, width) = world.generator.config, world.chunk_shape
    cache = 2 * c.num_layers * c.dim * world.card.sampler.context_frames * height * width // c.patch**2
    return (
        torch.cuda.mem_get_info(world.device)[0]
        > 2 * cache * world.generator.proj_out.weight.element_size() + WORKING_MEMORY
    )

"""A video of one side or two. All that it says of itself comes from the chunks that were made."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from cycleworld_core.cycle.guidance import Guidance
from cycleworld_core.errors import require
from cycleworld_core.io.video import Frames
from cycleworld_core.playground.curves import curve_frames
from cycleworld_core.playground.labels import describe_history, was_guided
from cycleworld_core.playground.sides import Side
from cycleworld_core.sampling.chunk import Chunk
from cycleworld_core.sampling.timeline import Timeline

S = TypeVar("S", bound=Side, covariant=True)


@dataclass(eq=False)
class Video(Generic[S]):
    sides: Sequence[S]
    """The user's own comes first, and is shown on the right of the one that it is compared with."""
    timeline: Timeline
    """The first side's prompts: those that have played, then those to come."""
    _states: list[Sequence[NDArray[Any]]] = field(default_factory=list, init=False, repr=False)

    @property
    def fps(self) -> float:
        return self.sides[0].fps

    @property
    def made(self) -> int:
        """Chunks that every side has."""
        return min(len(side.history) for side in self.sides)

    @property
    def length(self) -> int:
        """Chunks that it will have in the end."""
        return self.made

    @property
    def finished(self) -> bool:
        return self.made >= self.length

    @property
    def histories(self) -> list[Sequence[Chunk]]:
        made = self.made
        return [side.history[:made] for side in self.sides]

    @property
    def places(self) -> list[str]:
        return ["right", "left"] if len(self.sides) > 1 else [""]

    @property
    def labels(self) -> list[str]:
        """Each side's guidance so far, after whatever else tells the sides apart."""
        histories, first, last = self.histories, self.sides[0].traits, self.sides[-1].traits
        guides = [chunk.guidance for history in histories for chunk in history if was_guided(chunk)]
        mixed_targets = len({guide.target for guide in guides if isinstance(guide, Guidance)}) > 1
        labels = []
        for side, history in zip(self.sides, histories, strict=True):
            traits = [words for key, words in side.traits.items() if words and first.get(key) != last.get(key)]
            labels.append(", ".join([*traits, describe_history(history, self.seconds_at, mixed_targets)]))
        return labels

    def seconds_at(self, chunk: int) -> float:
        return self.sides[0].picture_count(chunk) / self.fps

    def caption(self, index: int) -> str:
        """A chunk's prompt. Where the sides differ, the left one's comes first."""
        return "  |  ".join(dict.fromkeys(side.history[index].text for side in reversed(self.sides)))

    def pictures(self, index: int, decoded: Sequence[NDArray[Any]] = ()) -> Sequence[Frames]:
        """A chunk's pictures on every side. `decoded` saves decoding a chunk that was just made."""
        frames = decoded or [side.frames(index) for side in self.sides]
        if frames[0].ndim == 4:
            return frames
        self._states += [[side.frames(n) for side in self.sides] for n in range(len(self._states), index + 1)]
        return curve_frames([np.concatenate(s) for s in zip(*self._states[: index + 1], strict=True)], len(frames[0]))

    def report(self) -> list[dict[str, Any]]:
        """For each side: its label, mean discrepancy and cost, and the scores that its domain knows."""
        rows = []
        for label, side, chunks in zip(self.labels, self.sides, self.histories, strict=True):
            costs = [chunk.compute_seconds for chunk in chunks if chunk.prompts]
            measured = [chunk.discrepancy for chunk in chunks if chunk.discrepancy is not None]
            rows.append(
                {
                    "side": label,
                    "discrepancy": fmean(measured) if measured else None,
                    "seconds_per_chunk": fmean(costs) if costs else None,
                    **side.scores(len(chunks)),
                }
            )
        return rows

    def beside(self, other: "Video[Side]") -> "Video[Side]":
        """This video's own side, with the other's on its left, for as long as both last."""
        pair = Video[Side]([self.sides[0], other.sides[0]], self.timeline)
        require(pair.made, "One of these videos has no pictures yet.")
        formats = {(side.world_name, side.fps, side.frames(0).shape) for side in pair.sides}
        require(len(formats) == 1, "Only videos of one world and one size can play side by side.")
        return pair

    def release(self) -> None:
        """Free the caches, and keep the video."""
        for side in self.sides:
            side.release()


def side_by_side(sides: Sequence[Frames]) -> Frames:
    """The second side goes on the left, and a grey line marks where its picture ends."""
    frames, width = np.concatenate(sides[::-1], 2), sides[0].shape[2]
    if len(sides) > 1:
        frames[:, :, width - 1 : width + 1] = 96
    return frames

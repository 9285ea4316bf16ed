"""Prompts over seconds."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any

from cycleworld_core.errors import require, require_number
from cycleworld_core.sampling.blend import Blend, as_blend, blend_from_json, blend_to_json

if TYPE_CHECKING:  # Reading a prompt file should not wait for torch.
    from cycleworld_core.models.world import World

FORMAT = 1
DEFAULT_SECONDS = 5.0  # of a prompt whose duration is not given
MAX_SECONDS = 24 * 3600
MAX_SEGMENTS = 100_000
SLACK = 1e-6  # seconds: 0.1 + 0.2 is not after 0.3

Words = str | Mapping[str, float]


@dataclass(frozen=True, init=False)
class Segment:
    start: float
    prompts: Blend
    transition: float
    """Seconds over which the prompts fade in, linearly, from those before."""

    def __init__(self, start: float, prompts: Words, transition: float = 0.0) -> None:
        require_number("A prompt's start, in seconds,", start, 0, MAX_SECONDS)
        require_number("A transition, in seconds,", transition, 0, MAX_SECONDS)
        vars(self).update(start=float(start), prompts=as_blend(prompts), transition=float(transition))


@dataclass(frozen=True, init=False)
class Timeline:
    """`Timeline({0: "a red ball", 5: "gravity pulls up"}, seconds=12)`. The last prompt holds to the end."""

    segments: tuple[Segment, ...]
    seconds: float

    def __init__(self, prompts: Mapping[Any, Words] | Iterable[Segment], seconds: float | None = None) -> None:
        given = (Segment(*item) for item in prompts.items()) if isinstance(prompts, Mapping) else prompts
        segments = tuple(given)
        require(
            0 < len(segments) <= MAX_SEGMENTS and all(isinstance(s, Segment) for s in segments),
            f'A timeline needs 1 to {MAX_SEGMENTS:,} prompts with their starts, as in Timeline({{0: "a red ball"}}).',
        )
        segments = tuple(sorted(segments, key=lambda s: s.start))
        require(segments[0].start == 0, f"The first prompt must start at 0 s, not {segments[0].start:g} s.")
        for a, b in pairwise(segments):
            require(a.start < b.start, f"Two prompts start at {a.start:g} s.")
        seconds = segments[-1].start + DEFAULT_SECONDS if seconds is None else seconds
        require_number("The duration, in seconds,", seconds, 0.001, MAX_SECONDS)
        vars(self).update(segments=segments, seconds=float(seconds))

    @classmethod
    def lasting(cls, prompts: Sequence[Words], durations: Sequence[float]) -> Timeline:
        for duration in durations:
            require_number("A prompt's duration, in seconds,", duration, 0.001, MAX_SECONDS)
        *starts, end = accumulate(durations, initial=0.0)
        return cls([Segment(*pair) for pair in zip(starts, prompts, strict=True)], end)

    @classmethod
    def every(cls, each: float | None, prompts: Sequence[Words], seconds: float | None = None) -> Timeline:
        """Switch every `each` seconds. With None, the prompts share the duration equally."""
        require(prompts and not isinstance(prompts, str), "Give a list of one or more prompts.")
        if seconds is not None:
            require_number("The duration, in seconds,", seconds, 0.001, MAX_SECONDS)
        if each is None:
            each = DEFAULT_SECONDS if seconds is None else seconds / len(prompts)
        timeline = cls.lasting(prompts, [each] * len(prompts))
        return timeline if seconds is None else cls(timeline.segments, seconds)

    def at(self, seconds: float) -> Blend:
        """The prompts of a chunk that starts at this time."""
        i = bisect_right(self.segments, seconds + SLACK, key=lambda s: s.start) - 1
        segment = self.segments[i]
        if i == 0 or seconds >= segment.start + segment.transition - SLACK or not segment.transition:
            return segment.prompts
        share, before = max(0, seconds - segment.start) / segment.transition, self.segments[i - 1].prompts
        texts = {**before, **segment.prompts}
        return as_blend({t: (1 - share) * before.get(t, 0) + share * segment.prompts.get(t, 0) for t in texts})

    def chunks(self, world: World) -> int:
        """The video's length, rounded up to whole chunks."""
        return max(1, _chunk_at(self.seconds, world))

    def by_chunk(self, world: World) -> list[Blend]:
        return [self.at(n * world.chunk_seconds) for n in range(self.chunks(world))]

    def switched(self, world: World, chunk: int, prompts: Words) -> Timeline:
        """With other prompts from this chunk until the next segment."""
        kept = [s for s in self.segments if _chunk_at(s.start, world) != chunk]
        return Timeline([*kept, Segment(chunk * world.chunk_seconds, prompts)], self.seconds)

    def check(self, world: World) -> None:
        """Refuse prompts that the world cannot read, or that no chunk would show."""
        starts = [_chunk_at(s.start, world) for s in self.segments]
        for segment, start, end in zip(self.segments, starts, [*starts[1:], math.inf], strict=True):
            name = f"The prompt {next(iter(segment.prompts))[:60]!r} at {segment.start:g} s would never be shown:"
            require(start < self.chunks(world), f"{name} the video ends at {self.seconds:g} s. Make it longer.")
            require(start < end, f"{name} prompts change only between chunks, every {world.chunk_seconds:g} s.")
            for text in segment.prompts:
                world.text_encoder.read(world.text_encoder.recall(text), opening=start == 0)
                if text not in self.segments[0].prompts:
                    world.text_encoder.check_switch(text)

    def to_json(self) -> dict[str, Any]:
        segments = [
            {"start": s.start, "prompts": blend_to_json(s.prompts), "transition": s.transition} for s in self.segments
        ]
        return {"format": FORMAT, "seconds": self.seconds, "segments": segments}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Timeline:
        stated = data.get("format", FORMAT)
        require(stated == FORMAT, f"The format is {stated!r}, not {FORMAT}. If a later release wrote this, upgrade.")
        segments = [
            Segment(s["start"], blend_from_json(s["prompts"]), s.get("transition", 0)) for s in data["segments"]
        ]
        return cls(segments, data.get("seconds"))


def _chunk_at(seconds: float, world: World) -> int:
    """The first chunk that starts at or after this time."""
    return math.ceil((seconds - SLACK) / world.chunk_seconds)

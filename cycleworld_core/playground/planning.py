"""Changing a timeline while its video plays."""

import math
from collections.abc import Sequence
from itertools import groupby

from cycleworld_core.models.world import World
from cycleworld_core.sampling.blend import Blend
from cycleworld_core.sampling.chunk import Chunk
from cycleworld_core.sampling.timeline import SLACK, Segment, Timeline


def first_chunks(timeline: Timeline, world: World) -> list[int]:
    """The chunk at which each prompt takes over. Prompts change only between chunks."""
    return [math.ceil((segment.start - SLACK) / world.chunk_seconds) for segment in timeline.segments]


def seconds_at(world: World, chunk: int) -> float:
    """When this chunk appears in the video. With Wan's codecs, the first chunk is shorter than the others."""
    return world.codec.picture_count(chunk * world.card.sampler.chunk_frames) / world.card.fps


def cut_after(timeline: Timeline, world: World, chunk: int) -> Timeline:
    """Without the prompts that would begin after this chunk."""
    starts = zip(timeline.segments, first_chunks(timeline, world), strict=True)
    return Timeline([segment for segment, first in starts if first <= chunk], timeline.seconds)


def interrupted(timeline: Timeline, world: World, chunk: int, prompt: Blend) -> tuple[Timeline, range]:
    """The timeline with a live prompt that holds until the next line, and the chunks that the prompt gets.

    No line is lost. Where one begins at the same chunk, the live prompt takes the first half of its time, or
    comes after it if it lasts one chunk only.
    """
    starts, end = first_chunks(timeline, world), timeline.chunks(world)
    if chunk >= end:
        return timeline, range(0)
    current = sum(start <= chunk for start in starts) - 1
    line, until = timeline.segments[current], [*starts, end][current + 1]
    if line.prompts == prompt:
        return timeline, range(chunk, until)
    segments = list(timeline.segments)
    if starts[current] == chunk:
        if until == chunk + 1:
            return interrupted(timeline, world, until, prompt)
        until = math.ceil((chunk + until) / 2)
        segments[current] = Segment(until * world.chunk_seconds, line.prompts, line.transition)
    return Timeline([*segments, Segment(chunk * world.chunk_seconds, prompt)], timeline.seconds), range(chunk, until)


def following(played: Sequence[Chunk], timeline: Timeline, world: World) -> Timeline:
    """What these chunks were made from, and then the rest of the timeline."""
    if timeline.chunks(world) < len(played):
        timeline = Timeline(timeline.segments, len(played) * world.chunk_seconds)
    planned = timeline.by_chunk(world)
    actual = [chunk.prompts[0] if chunk.prompts else planned[chunk.index] for chunk in played] + planned[len(played) :]
    if actual == planned:
        return timeline
    runs = groupby(range(len(actual)), actual.__getitem__)
    return Timeline([Segment(next(chunks) * world.chunk_seconds, blend) for blend, chunks in runs], timeline.seconds)

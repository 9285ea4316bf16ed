"""The one loop from a timeline to chunks."""

from collections.abc import Iterator, Mapping, Sequence

from torch import Tensor

from cycleworld_core.cycle.guidance import Guide, check_guidance
from cycleworld_core.errors import require
from cycleworld_core.models.world import World
from cycleworld_core.sampling.chunk import Chunk
from cycleworld_core.sampling.disturbance import Disturbance
from cycleworld_core.sampling.rollout import Rollout
from cycleworld_core.sampling.timeline import Timeline


def generate(
    world: World,
    timeline: Timeline | Sequence[Timeline],
    seed: int | Sequence[int] = 0,
    guidance: Guide | None = None,
    *,
    start: Tensor | None = None,
    rollout: Rollout | None = None,
    disturbances: Mapping[int, Disturbance] | None = None,
) -> Iterator[Chunk]:
    """Yield a video's chunks, beginning with those of `start`. A batch may have one timeline per seed.

    Given a `rollout`, it continues that one instead, and yields only new chunks. Bad input is refused at
    the call, before any work.
    """
    timelines = [timeline] if isinstance(timeline, Timeline) else timeline
    require(all(isinstance(t, Timeline) for t in timelines), 'Give a Timeline, such as Timeline({0: "a red ball"}).')
    for each in timelines:
        each.check(world)
    check_guidance(world, guidance)
    video = rollout or Rollout(world, seed, start=start)
    end = max(t.chunks(world) for t in timelines)
    require(
        rollout or len(video) < end, f"The start already fills the video's {timelines[0].seconds:g} s. Make it longer."
    )

    def chunks() -> Iterator[Chunk]:
        if rollout is None:
            yield from video.replay()
        while (n := len(video)) < end:
            yield video.step([t.at(n * world.chunk_seconds) for t in timelines], guidance, (disturbances or {}).get(n))

    return chunks()

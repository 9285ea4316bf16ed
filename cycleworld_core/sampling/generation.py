"""The one loop from a timeline to chunks."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from cycleworld_core.cycle.guidance import Guide
from cycleworld_core.errors import Refusal, require
from cycleworld_core.models.world import World
from cycleworld_core.sampling.chunk import Chunk
from cycleworld_core.sampling.disturbance import Disturbance
from cycleworld_core.sampling.guiding import check_guidance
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
    actions: ArrayLike | Tensor | None = None,
) -> Iterator[Chunk]:
    """Yield a video's chunks, beginning with those of `start`. A batch may have one timeline per seed.

    Given a `rollout`, it continues that one instead, and yields only new chunks. Bad input is refused at
    the call, before any work. `actions` is [time, size] for the whole video, its start included: actions[t]
    leads from picture t to t + 1.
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
    moves = actions_by_chunk(world, actions, len(video.seeds), end)
    if moves is not None:
        video.note_actions(moves)

    def chunks() -> Iterator[Chunk]:
        world.text_encoder.encode_ahead(text for t in timelines for segment in t.segments for text in segment.prompts)
        if rollout is None:
            yield from video.replay()
        while (n := len(video)) < end:
            prompts = [t.at(n * world.chunk_seconds) for t in timelines]
            yield video.step(prompts, guidance, (disturbances or {}).get(n), None if moves is None else moves[:, n])

    return chunks()


def actions_by_chunk(world: World, actions: ArrayLike | Tensor | None, batch: int, chunks: int) -> Tensor | None:
    """[batch, chunks, pictures, size]: the action that leads to each picture."""
    space, needed = world.card.actions, world.codec.picture_count(chunks * world.card.sampler.chunk_frames) - 1
    if space is None:
        require(actions is None, f"The world {world.card.name} was trained without actions, and takes none.")
        return None
    if actions is None:
        raise Refusal(f"The world {world.card.name} was trained with actions. Give an array [{needed}, {space.size}].")
    given = space.checked(actions, batch)
    require(
        given.shape[1] >= needed, f"This video needs {needed} actions, and there are {given.shape[1]}. Make it shorter."
    )
    unknown = space.typical.expand(batch, chunks * world.chunk_pictures - needed, -1)  # up to the first picture
    return torch.cat([unknown, given[:, :needed]], 1).unflatten(1, (chunks, -1))

"""Long rollouts that training advances by one window at a time."""

import random
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor

from cycleworld_core.cycle.reverse import cycle_discrepancy
from cycleworld_core.models.corrector import LocalCorrector
from cycleworld_core.models.world import World
from cycleworld_core.processes import gathered
from cycleworld_core.randomness import seed_for
from cycleworld_core.sampling.chunk import Chunk
from cycleworld_core.sampling.prompts import Condition, as_rows
from cycleworld_core.sampling.rollout import Rollout
from cycleworld_core.training.data.clips import ActionSource, Source
from cycleworld_core.training.data.prompts import Story


@dataclass(frozen=True)
class Window:
    latents: Tensor  # [batch, frames, channels, height, width]
    text: Tensor  # [batch, length, text_dim]
    cycle: Tensor
    """L_cycle (Eq. 5): the mean discrepancy of the window's chunks."""


@dataclass(frozen=True)
class Videos:
    """A batch of videos in the making, and their inputs for each chunk that is to be generated."""

    number: int
    rollout: Rollout
    prompts: Sequence[tuple[Any, ...]]
    actions: Sequence[Tensor | None]

    @property
    def made(self) -> int:
        return sum(bool(chunk.prompts) for chunk in self.rollout.history)


@dataclass
class Streams:
    """One batch of videos per slot. Each has `windows` windows and, if there are several, one prompt switch."""

    world: World
    stories: Sequence[Story]
    batch: int
    window_chunks: int
    windows: int
    seed: int
    source: Source | None = None
    """Gives the actions, in a world that takes them, and the true starts."""
    true_start: bool = False
    videos: dict[int, Videos] = field(default_factory=dict)

    def advance(self, slot: int, last_step: int, gradient: bool, cycle: bool = False) -> Window:
        """Self-forcing: denoise each chunk up to `last_step`, the only step with a gradient, and continue from it."""
        videos = self.videos.get(slot) or self._begin(slot, 0)
        if videos.made == len(videos.prompts):
            videos = self._begin(slot, videos.number + 1)
        self.videos[slot] = videos
        rollout, first, sampler = videos.rollout, videos.made, self.world.card.sampler
        rows, opening, latents, cycles = videos.prompts[first], not len(rollout), [], []
        for actions in videos.actions[first : first + self.window_chunks]:
            # An opening has more steps than other chunks, and counts them from its end.
            extra = len(sampler.steps(opening=not len(rollout))) - len(sampler.timesteps)
            chunk = rollout.denoise(rows, actions=actions, last_step=max(1, last_step + extra), gradient=gradient)
            if cycle and len(rollout):
                cycles.append(self._discrepancy(rollout, chunk))
            latents.append(chunk.latent)
            rollout.commit(chunk)
        # The cache is rebuilt from the history at the next window: it then depends on nothing but the checkpoint.
        rollout.release()
        text = Condition.of(self.world.text_encoder, rows, opening).embedding(self.world.text_encoder)
        return Window(torch.cat(latents, 1), text, torch.stack(cycles).mean() if cycles else latents[0].new_zeros(()))

    def state(self) -> dict[str, Any]:
        mine = {str(slot): (videos.number, videos.rollout.latents) for slot, videos in self.videos.items()}
        return {slot: videos for each in gathered(mine) for slot, videos in each.items()}

    def restore(self, state: dict[str, Any]) -> None:
        for slot, (number, latents) in state.items():
            videos = self.videos[int(slot)] = self._begin(int(slot), number)
            made = latents.split(self.world.card.sampler.chunk_frames, 1)[len(videos.rollout) :]
            for latent, rows, actions in zip(made, videos.prompts, videos.actions, strict=False):
                n = len(videos.rollout)
                videos.rollout.commit(Chunk(n, n * self.world.chunk_seconds, latent, rows, actions=actions))

    def _discrepancy(self, rollout: Rollout, chunk: Chunk) -> Tensor:
        world, corrector, previous = self.world, self.world.need_corrector(), rollout.history[-1]
        with nullcontext() if corrector.kind == "paper" else torch.autocast(world.device.type, enabled=False):
            if not isinstance(corrector, LocalCorrector) or not previous.prompts:  # A true start has no known actions.
                return rollout.measure(chunk.prompts, "loss", actions=chunk.actions)(chunk.latent).mean()
            reverse, x = corrector.whole(chunk.embedding(world), previous.embedding(world)), chunk.latent
            return cycle_discrepancy(reverse, x, previous.latent.to(x), x, rollout.lone_frames).mean()

    def _begin(self, slot: int, number: int) -> Videos:
        """The same videos whenever it is called, so that a checkpoint needs only their number and latents."""
        world, space, chunks = self.world, self.world.card.actions, self.windows * self.window_chunks
        draw = random.Random(seed_for(self.seed, slot, number))
        pairs = [draw.sample(self.stories, 2) if len(self.stories) > 1 else self.stories for _ in range(self.batch)]
        stories = [(*pair[0], pair[-1][0]) for pair in pairs]
        before, after = (as_rows([story[i] for story in stories], self.batch) for i in (0, 1))

        start, actions = None, list[Tensor | None]([None] * chunks)
        with torch.random.fork_rng([world.device] if world.device.type == "cuda" else []):
            torch.manual_seed(seed_for(self.seed, slot, number))
            if self.source and self.true_start:  # They go on under the clip's own prompt, less its actions.
                clips = self.source.clips(number, self.batch, 1).to("cpu")
                width = clips.text.shape[-1] - (world.chunk_pictures * space.width if space else 0)
                start, before = clips.latents[:, 0], as_rows(clips.text[:, 0, :, :width], self.batch)
            if space:
                drawn = cast(ActionSource, self.source).actions(self.batch, chunks)
                actions = [space.checked(each, self.batch) for each in drawn.unbind(1)]

        # All slots switch in the same window, since sharded networks must run the same passes.
        switch = random.Random(seed_for(self.seed, number)).randint(1, max(1, self.windows - 1))
        prompts = [before if chunk < switch * self.window_chunks else after for chunk in range(chunks)]
        seeds = [seed_for(self.seed, slot, number, row) for row in range(self.batch)]
        return Videos(number, Rollout(world, seeds, start=start, decode=False), prompts, actions)

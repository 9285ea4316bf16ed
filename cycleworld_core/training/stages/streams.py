"""Long rollouts that training advances by one window at a time."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from cycleworld_core.models.world import World
from cycleworld_core.processes import gathered
from cycleworld_core.randomness import seed_for
from cycleworld_core.sampling.chunk import Chunk
from cycleworld_core.sampling.prompts import as_rows
from cycleworld_core.sampling.rollout import Rollout

Story = tuple[str, ...]
"""A prompt, and optionally the one that follows it."""


@dataclass(frozen=True)
class Window:
    latents: Tensor  # [batch, frames, channels, height, width]
    prompts: Sequence[str]
    cycle: Tensor
    """L_cycle (Eq. 5): the mean discrepancy of the window's chunks."""
    opening: bool = False


@dataclass
class Streams:
    """One batch of videos per slot. Each has `windows` windows and, if there are several, one prompt switch."""

    world: World
    stories: Sequence[Story]
    batch: int
    window_chunks: int
    windows: int
    seed: int
    videos: dict[int, tuple[int, Rollout]] = field(default_factory=dict)

    def advance(self, slot: int, last_step: int, gradient: bool, cycle: bool = False) -> Window:
        """Self-forcing: denoise each chunk up to `last_step`, the only step with a gradient, and continue from it."""
        number, rollout = self.videos.get(slot) or (0, self._begin(slot, 0))
        if len(rollout) == self.windows * self.window_chunks:
            number, rollout = number + 1, self._begin(slot, number + 1)
        self.videos[slot] = number, rollout
        prompts, latents, cycles = self._prompts(slot, number, len(rollout)), [], []
        for _ in range(self.window_chunks):
            # An opening has more steps than other chunks, and counts them from its end.
            extra = len(rollout.world.card.sampler.steps(not len(rollout))) - len(rollout.world.card.sampler.timesteps)
            chunk = rollout.denoise(list(prompts), last_step=max(1, last_step + extra), gradient=gradient)
            if cycle and len(rollout):
                cycles.append(rollout.measure(chunk.prompts, "loss")(chunk.latent).mean())
            latents.append(chunk.latent)
            rollout.commit(chunk)
        # The cache is rebuilt from the history at the next window: it then depends on nothing but the checkpoint.
        rollout.release()
        loss = torch.stack(cycles).mean() if cycles else torch.zeros(())
        return Window(torch.cat(latents, 1), prompts, loss, opening=len(rollout) == self.window_chunks)

    def state(self) -> dict[str, Any]:
        mine = {str(slot): (number, rollout.latents) for slot, (number, rollout) in self.videos.items()}
        return {slot: video for each in gathered(mine) for slot, video in each.items()}

    def restore(self, state: dict[str, Any]) -> None:
        for key, (number, latents) in state.items():
            rollout = self._begin(int(key), number)
            for n, latent in enumerate(latents.split(self.world.card.sampler.chunk_frames, 1)):
                rows = as_rows(list(self._prompts(int(key), number, n)), self.batch)
                rollout.commit(Chunk(n, n * self.world.chunk_seconds, latent, rows))
            self.videos[int(key)] = number, rollout

    def _begin(self, slot: int, number: int) -> Rollout:
        return Rollout(self.world, [seed_for(self.seed, slot, number, row) for row in range(self.batch)], decode=False)

    def _prompts(self, slot: int, number: int, chunk: int) -> Sequence[str]:
        # All slots switch in the same window, since sharded networks must run the same passes.
        switch = random.Random(seed_for(self.seed, number)).randint(1, max(1, self.windows - 1))
        draw = random.Random(seed_for(self.seed, slot, number))
        pairs = [draw.sample(self.stories, 2) for _ in range(self.batch)]
        return [(*story, other[0])[chunk >= switch * self.window_chunks] for story, other in pairs]

"""Endless training clips for the `balls` world, simulated as they are needed."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Annotated

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cycleworld_core.domains.balls import simulator as balls
from cycleworld_core.domains.balls.codec import MAP, to_latents
from cycleworld_core.domains.balls.drawing import colour_maps
from cycleworld_core.domains.balls.simulator import CHUNK
from cycleworld_core.domains.balls.vocabulary import embed
from cycleworld_core.errors import require
from cycleworld_core.randomness import seed_for
from cycleworld_core.training.data.clips import Clips
from cycleworld_core.training.settings import Count, Range, Settings, Share

COUNT_ODDS = np.array([1, 2, 3, 3]) / 9  # of one to four balls: crowded scenes are the hard ones
STEPS_PER_POOL = 1000


@dataclass(frozen=True)
class Pool:
    position: Tensor  # [scenes, chunks, CHUNK, colours, 2]
    present: Tensor  # [scenes, colours]
    gravity: Tensor  # [scenes, chunks], indices into balls.GRAVITY


@lru_cache(maxsize=3)
def simulate_pool(number: int, scenes: int, chunks: int, switching: bool) -> Pool:
    rng = np.random.default_rng(seed_for("pool", number, chunks))
    counts = 1 + rng.choice(len(COUNT_ODDS), scenes, p=COUNT_ODDS)
    present = rng.permuted(np.arange(len(balls.COLOURS)) < counts[:, None], axis=1)
    segment = np.arange(chunks) // (rng.integers(3, 21, (scenes, 1)) if switching else np.full((scenes, 1), chunks))
    gravity = np.take_along_axis(rng.integers(len(balls.GRAVITY), size=(scenes, chunks)), segment, 1)
    pull = np.array(list(balls.GRAVITY.values()))[gravity].repeat(CHUNK, 1)
    position, _ = balls.simulate(balls.random_start(present, rng), pull)
    return Pool(torch.tensor(position).float().unflatten(1, (-1, CHUNK)), torch.tensor(present), torch.tensor(gravity))


@dataclass(frozen=True)
class BallClips(Settings):
    """Each switch of gravity pumps energy in, so clips come from long simulations with many switches."""

    scenes: Count = 1024
    chunks: Annotated[int, Range(2, 10**4)] = 160
    switch_share: Share = 0.25
    """Share of clips whose second chunk starts a new prompt."""

    def clips(self, step: int, batch: int, chunks: int, steady: bool = False) -> Clips:
        pool = simulate_pool(step // STEPS_PER_POOL, self.scenes, self.chunks, True)
        starts = self.chunks - chunks + 1
        switches = F.pad(pool.gravity.diff() != 0, (0, 1))[:, :starts]
        odds = torch.where(switches, self.switch_share / switches.sum(), (1 - self.switch_share) / (~switches).sum())
        if steady:
            odds = (pool.gravity.unfold(1, chunks, 1).diff() == 0).all(-1).float()
        require(odds.any(), f"No simulated clip keeps its gravity for {chunks} chunks. Lower window_chunks.")
        early = torch.linspace(1, 0.1, starts) ** 2  # Most videos are short, and their balls slow.
        index = torch.multinomial((odds * early).flatten(), batch, replacement=True)
        scene = index // starts
        named = pool.present[scene] & (torch.rand(batch, 1) > 0.5) if steady else None
        return _cut(pool, scene, (index % starts)[:, None] + torch.arange(chunks), named)

    def openings(self, step: int, batch: int) -> Clips:
        pool = simulate_pool(step // STEPS_PER_POOL, 32 * self.scenes, 1, False)
        scene = torch.randint(len(pool.present), (batch,))
        named = pool.present[scene] & (torch.rand(batch, 1) > 0.1)  # A first prompt may name no ball.
        return _cut(pool, scene, torch.zeros_like(scene)[:, None], named)


def _cut(pool: Pool, scene: Tensor, chunk: Tensor, named: Tensor | None) -> Clips:
    maps = colour_maps(pool.position[scene[:, None], chunk].flatten(1, 2), pool.present[scene, None], MAP)
    latents = to_latents(maps).unflatten(1, (chunk.shape[1], -1))
    colours = None if named is None else named[:, None].expand(-1, chunk.shape[1], -1)
    return Clips(latents, embed(pool.gravity[scene[:, None], chunk], colours))

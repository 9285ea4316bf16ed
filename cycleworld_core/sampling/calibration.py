"""The step scale s, which gives η the same meaning in every world."""

import math
from typing import get_args

import torch

from cycleworld_core.cycle.guidance import Guidance, Target
from cycleworld_core.models.world import World
from cycleworld_core.sampling.rollout import Rollout

SHARE = 0.02
"""η = 10 moves a finished chunk by this share of its root mean square."""
ROUNDS = 3


@torch.no_grad()
def measure_scales(world: World) -> dict[str, float]:
    """Guide a few chunks, compare each with its unguided twin, and rescale until the median move is SHARE."""
    prompts, videos = world.card.examples, 1 if world.card.needs_gpu else 32
    rows = [prompts[row % len(prompts)] for row in range(videos)]
    rollout = Rollout(world, range(videos), monitor=False, decode=False)
    scales = dict.fromkeys(get_args(Target), math.prod(world.chunk_shape) / 1000)
    rollout.step(rows)
    for _ in range(ROUNDS):
        plain = rollout.denoise(rows)
        for target, s in scales.items():
            move = rollout.denoise(rows, Guidance(target=target, scale=s)).latent - plain.latent
            share = (move.flatten(1).norm(dim=1) / plain.latent.flatten(1).norm(dim=1)).median().item()
            scales[target] = s * min(SHARE / max(share, 1e-12), 100)
        rollout.commit(plain)
    return {target: float(f"{s:.3g}") for target, s in scales.items()}

"""The step scale s, which gives η the same meaning in every world."""

import math
from typing import get_args

import torch
from torch import Tensor

from cycleworld_core.cycle.guidance import Guidance, Target
from cycleworld_core.models.world import World
from cycleworld_core.sampling.rollout import Rollout

SHARE = 0.005
"""η = 10 moves a finished chunk by this share of its root mean square."""
ROUNDS, HALVINGS = 3, 10


@torch.no_grad()
def measure_scales(world: World) -> dict[str, float]:
    """Guide a few chunks, compare each with its unguided twin, and rescale until the mean move is SHARE.

    Where that step overshoots, so that D rises, it is halved until it no longer does.
    """
    prompts, videos = world.card.examples, 1 if world.card.needs_gpu else 64
    rows = [prompts[row % len(prompts)] for row in range(videos)]
    rollout = Rollout(world, range(videos), monitor=False, decode=False)
    scales = dict.fromkeys(get_args(Target), math.prod(world.chunk_shape) / 1000)
    rollout.step(rows)
    for remaining in reversed(range(ROUNDS)):
        plain = rollout.denoise(rows)
        discrepancy = rollout.measure(plain.prompts, "calibration")

        def guided(target: Target) -> Tensor:
            return rollout.denoise(rows, Guidance(target=target, scale=scales[target])).latent

        for target in scales:
            move = (guided(target) - plain.latent).flatten(1).norm(dim=1) / plain.latent.flatten(1).norm(dim=1)
            scales[target] *= min(SHARE / max(move.mean().item(), 1e-12), 100)
            for _ in range(0 if remaining else HALVINGS):
                if discrepancy(guided(target)).mean() <= discrepancy(plain.latent).mean():
                    break
                scales[target] /= 2
        rollout.commit(plain)
    return {target: float(f"{s:.3g}") for target, s in scales.items()}

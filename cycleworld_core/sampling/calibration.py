"""The step scale s, which gives η the same meaning in every world."""

from typing import get_args

import torch
from torch import Tensor

from cycleworld_core.cycle.guidance import Guidance, Step, Target
from cycleworld_core.models.world import World
from cycleworld_core.sampling.rollout import Rollout

SHARE = 0.02
"""η = 10 moves the clean estimate by this share of its root mean square."""


def measure_scales(world: World, chunks: int = 4) -> dict[str, float]:
    """Scale each target's step until its median move, over the steps of a few unguided chunks, is SHARE."""
    found: dict[Target, list[Tensor]] = {target: [] for target in get_args(Target)}

    def probe(z: Tensor, step: Step) -> Tensor:
        plain = step.denoise(z)
        for target, scales in found.items():
            s = torch.tensor(float(z[0].numel()) / 100)
            for _ in range(2):  # G is not linear, so the first guess is checked.
                moved = Guidance(target=target, scale=s.item())(z, step)
                share = (moved - plain).flatten(1).norm(dim=1) / plain.flatten(1).norm(dim=1)
                s = (s * SHARE / share.median().cpu().clamp(min=1e-6)).clamp(max=1e11)
            scales.append(s)
        return plain

    prompts, videos = world.card.examples, 1 if world.card.needs_gpu else 16
    rollout = Rollout(world, range(videos), monitor=False, decode=False)
    for _ in range(chunks):
        rollout.step([prompts[row % len(prompts)] for row in range(videos)], probe)
    return {target: float(f"{torch.stack(scales).median():.3g}") for target, scales in found.items()}

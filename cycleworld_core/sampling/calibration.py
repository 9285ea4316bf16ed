"""The step scale s, derived from R's and G's own gain. It gives η the same meaning in every world."""

from collections import defaultdict
from collections.abc import Sequence
from typing import get_args

import torch
from torch import Tensor

from cycleworld_core.cycle.descent import Discrepancy, line_search, value_and_gradient
from cycleworld_core.cycle.guidance import PAPER_ETA, Step, Target
from cycleworld_core.errors import require
from cycleworld_core.models.world import World
from cycleworld_core.sampling.rollout import Rollout

SHARE = 0.5
"""Where no truth can tune it, η = 10 goes this share of the way to the minimum of D along its gradient."""
VIDEOS, CHUNKS = 16, 2


def steps_to_minimum(discrepancy: Discrepancy, z: Tensor) -> Tensor:
    """Per batch row, the τ for which z − τ·∇D has the least D: 1 / (2·g²) for the square of a map with gain g."""
    d, gradient = value_and_gradient(discrepancy, z)
    return line_search(discrepancy, z, d, gradient, gradient)


def scale_from(steps: Tensor, share: float = SHARE) -> float:
    """The s with which η = 10 takes a share of the median step."""
    require(steps.any(), "No step along the gradient lowers the discrepancy, so this corrector cannot guide.")
    return float(f"{share * steps[steps > 0].median().item() / PAPER_ETA:.4g}")


@torch.no_grad()
def measure_scales(world: World, share: float = SHARE, targets: Sequence[str] = get_args(Target)) -> dict[str, float]:
    """For each target, over the denoising steps of a few unguided chunks."""
    examples, videos = world.card.examples, 1 if world.generator.config.full_size else VIDEOS
    prompts = [examples[row % len(examples)] for row in range(videos)]
    steps = defaultdict(list)

    def probe(z: Tensor, step: Step) -> Tensor:
        x0 = step.denoise(z)
        if "noisy" in targets:
            steps["noisy"].append(steps_to_minimum(lambda z: step.discrepancy(step.denoise(z)), z))
        if "clean" in targets:
            steps["clean"].append(steps_to_minimum(step.discrepancy, x0))
        return x0

    rollout = Rollout(world, range(videos), monitor=False, decode=False)
    for _ in range(1 + CHUNKS):
        rollout.step(prompts, probe, actions=world.typical_actions())
    return {target: scale_from(torch.cat(each), share) for target, each in steps.items()}

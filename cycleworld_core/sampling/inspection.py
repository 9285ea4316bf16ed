"""A close look at one chunk's cycle."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from cycleworld_core.cycle.guidance import Step
from cycleworld_core.cycle.reverse import predecessor
from cycleworld_core.errors import require, require_number
from cycleworld_core.sampling.rollout import Rollout


@dataclass(frozen=True)
class Inspection:
    previous: NDArray[Any]
    """The pictures of the chunk before. For a local corrector, its last picture, once for each of the new chunk."""
    reconstruction: NDArray[Any]
    """The same pictures as the corrector predicts them backwards."""
    steps: list[tuple[float, float]]
    """D before and after guidance, at each denoising step."""


@torch.no_grad()
def inspect_chunk(rollout: Rollout, index: int) -> Inspection:
    """Make the chunk again on a branch, and watch. Of a batch, the first row is measured."""
    require(len(rollout) > 1, "The cycle starts at the second chunk. Generate some more.")
    require_number("The chunk", index, 1, len(rollout) - 1, whole=True)
    chunk, before, steps = rollout.history[index], rollout.branch(index), []
    require(chunk.prompts, f"Chunk {index} was given, not generated.")

    def watched(z: Tensor, step: Step) -> Tensor:
        plain = step.denoise(z)
        guided = chunk.guidance(z, step) if chunk.guidance else plain
        steps.append((step.discrepancy(plain)[0].item(), step.discrepancy(guided)[0].item()))
        return guided

    before.denoise(list(chunk.prompts), watched, chunk.disturbance, chunk.actions)
    previous, reverse = before.history[-1], before.reverse(chunk.prompts, chunk.actions)
    guess = predecessor(reverse, chunk.latent.to(rollout.world.device), before.noise("monitor"))
    real, seen = (before.frames(replace(previous, latent=x)) for x in (reverse.target(previous.latent), guess))
    return Inspection(real, seen, steps)

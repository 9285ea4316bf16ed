"""Fitting a local corrector. The cycle helps as far as R is more exact than G, so all here serves exactness."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from cycleworld_core.cycle.reverse import cycle_discrepancy
from cycleworld_core.models.corrector import LocalCorrector
from cycleworld_core.models.local import LocalNetwork
from cycleworld_core.training.data.clips import Source
from cycleworld_core.training.job import Job
from cycleworld_core.training.learner import Learner, Optimiser
from cycleworld_core.training.loop import fit_one
from cycleworld_core.training.settings import Count, Settings, Steps, Weight

EXACT = Optimiser(lr=3e-3, betas=(0.9, 0.99), eps=1e-15, weight_decay=0, muon=False, decay=0.9)


@dataclass(frozen=True)
class LocalFitting(Settings):
    steps: Steps
    batch: Count = 32
    noise: Weight = 0.0
    """Standard deviation added to R's input. R learns to shrink it, and the cycle amplifies whatever R shrinks."""
    optimiser: Optimiser = EXACT


def local_loss(
    job: Job, network: LocalNetwork, source: Source, batch: int, noise: float = 0
) -> Callable[[int], Tensor]:
    """The mean of √D on true pairs, as a function of the step. The root keeps its gradient as the error falls."""

    def loss(step: int) -> Tensor:
        clips = source.clips(step, batch, 2).to(job.device)
        previous, x = clips.latents.unbind(1)
        if noise:
            x = x + noise * torch.randn_like(x)
        d = cycle_discrepancy(LocalCorrector(network).given(clips.text[:, 1]), x, previous, noise=x)  # It reads no ε.
        return (d + 1e-20).sqrt().mean()

    return loss


def train_local(job: Job, start: LocalNetwork, source: Source, config: LocalFitting) -> LocalNetwork:
    """In float32, whatever the job's precision."""
    network = job.trainee(start)
    loss = local_loss(job, network, source, config.batch, config.noise)
    with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False):
        fit_one(job, config.steps, Learner(network, config.optimiser), loss)
    return job.result(network, start)

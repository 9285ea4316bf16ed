"""Fitting a local corrector. The cycle helps as far as R is more exact than G, so all here serves exactness."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from einops import reduce
from torch import Tensor

from cycleworld_core.models.corrector import LocalCorrector
from cycleworld_core.models.local import LocalNetwork
from cycleworld_core.models.world import World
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
    lag_decay: Weight = 0.0
    """Picture k counts 1 / k^lag_decay. At 2, far pictures that have moved by a wavelength make no false minima."""
    optimiser: Optimiser = EXACT


def condition_columns(world: World, steps: int) -> tuple[int, int]:
    """How many columns of an embedding hold the prompt, and how many the actions of one of a chunk's steps."""
    actions = world.card.actions.width * world.chunk_pictures if world.card.actions else 0
    return world.generator.config.text_dim - actions, actions // steps


def jittered(x: Tensor, largest: float) -> Tensor:
    """With Gaussian noise, whose standard deviation is drawn for each batch row."""
    return x + largest * torch.rand_like(x[:, :1, :1, :1, :1]) * torch.randn_like(x) if largest else x


def local_loss(job: Job, network: LocalNetwork, source: Source, config: LocalFitting) -> Callable[[int], Tensor]:
    """The mean of √D on true pairs, as a function of the step. The root keeps its gradient as the error falls."""

    def loss(step: int) -> Tensor:
        clips = source.clips(step, config.batch, 2).to(job.device)
        (previous, x), reverse = clips.latents.unbind(1), LocalCorrector(network).given(clips.text[:, 1])
        if config.noise:
            x = x + config.noise * torch.randn_like(x)
        error = reverse.predict(x, x) - reverse.target(previous)  # A local R reads no ε.
        by_lag = reduce(error**2, "b f (p c) h w -> b (f p)", "mean", p=network.config.pictures)
        weights = torch.arange(1.0, by_lag.shape[1] + 1, device=x.device) ** -config.lag_decay
        d = by_lag @ (weights / weights.sum())
        return (d + 1e-20).sqrt().mean()

    return loss


def fit_in_float32(job: Job, steps: int, learner: Learner, loss: Callable[[int], Tensor]) -> None:
    """Whatever the job's precision, and without TF32."""
    with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False):
        fit_one(job, steps, learner, loss)


def train_local(job: Job, start: LocalNetwork, source: Source, config: LocalFitting) -> LocalNetwork:
    network = job.trainee(start)
    fit_in_float32(job, config.steps, Learner(network, config.optimiser), local_loss(job, network, source, config))
    return job.result(network, start)

"""The local corrector of a user's data, fitted one step back at a time."""

from dataclasses import dataclass
from typing import Annotated, Literal

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from cycleworld_core.errors import require
from cycleworld_core.models.local import LocalConfig, LocalNetwork
from cycleworld_core.models.world import World
from cycleworld_core.training.corrector import local_config
from cycleworld_core.training.data.clips import Source
from cycleworld_core.training.job import Job
from cycleworld_core.training.learner import Learner, Optimiser
from cycleworld_core.training.settings import Count, Range, Settings, Share, Steps, Weight
from cycleworld_core.training.stages.local import fit_in_float32, jittered

NUDGE = 0.02  # by which R's Jacobian is probed, in a latent that varies by about 1


@dataclass(frozen=True)
class StepFitting(Settings):
    steps: Steps
    batch: Count = 32
    width: Annotated[int, Range(1, 4096)] = 96
    depth: Annotated[int, Range(1, 64)] = 3
    together: Literal[1, 2, 4] | None = None
    """Pictures or states that step back as one. It takes 2 to show a speed. By default 2 pictures, or 1 state."""
    contraction: Weight = 0.02
    """Weight of R's squared Jacobian. It makes R blind to changes that the data never shows, so CGI makes none."""
    noise: Weight = 0.0
    """Largest standard deviation added to R's input."""
    unrolled: Share = 0.3
    """The last share of the steps, in which it learns from whole chunks, and so from its own outputs."""
    optimiser: Optimiser = Optimiser(weight_decay=0.01, decay=0.95)

    def network(self, world: World) -> LocalConfig:
        least = world.codec.pictures_per_frame // world.codec.separable_pictures
        together = self.together or max(least, 2 if world.has_pictures else 1)
        require(together >= least, f"This codec mixes {least} pictures, so they can only step back together.")
        return local_config(world, self.width, self.depth, together)


def train_steps(job: Job, start: LocalNetwork, source: Source, config: StepFitting) -> LocalNetwork:
    """Fit single steps first, since D takes up to 78 steps to learn from the 12 that a chunk has.

    The loss is the absolute error, so that a number that cannot be known does not drown those that can.
    """
    network = job.trainee(start)

    def jacobian(pictures: Tensor, conditions: Tensor) -> Tensor:
        """Its mean square, by a finite difference."""
        pairs = torch.cat([pictures, pictures + NUDGE * torch.randn_like(pictures)], 1)
        return (network.step(pairs, conditions).diff(dim=1) / NUDGE).square().mean()

    def loss(step: int) -> Tensor:
        unrolled = step >= (1 - config.unrolled) * config.steps
        clips = source.clips(step, config.batch, 2 if unrolled else 1).to(job.device)
        x, text = clips.latents[:, -1], clips.text[:, -1]
        pictures = rearrange(x, "b f (p c) h w -> b (f p) c h w", p=start.config.pictures)
        conditions = network.conditions(text, pictures.shape[1])[:, 1:].flatten(0, 1)
        before, after = (each.flatten(0, 1)[:, None] for each in (pictures[:, :-1], pictures[:, 1:]))
        if unrolled:
            error = F.l1_loss(network(jittered(x, config.noise), text), network.last_picture(clips.latents[:, 0]))
        else:
            error = F.l1_loss(network.step(jittered(after, config.noise), conditions), before)
        return error + config.contraction * jacobian(after[::7], conditions[::7]) if config.contraction else error

    fit_in_float32(job, config.steps, Learner(network, config.optimiser), loss)
    return job.result(network, start)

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
from cycleworld_core.training.data.clips import Source
from cycleworld_core.training.job import Job
from cycleworld_core.training.learner import Optimiser
from cycleworld_core.training.settings import Range, Share
from cycleworld_core.training.stages.local import LocalFitting, fit_in_float32


@dataclass(frozen=True)
class StepFitting(LocalFitting):
    optimiser: Optimiser = Optimiser(weight_decay=0.01, decay=0.95)
    width: Annotated[int, Range(1, 4096)] = 96
    depth: Annotated[int, Range(1, 64)] = 3
    unrolled: Share = 0.3
    """The last share of the steps, in which it learns from whole chunks, and so from its own outputs."""
    together: Literal[1, 2, 4] | None = None
    """Pictures or states that step back as one. It takes 2 to show a speed. By default 2 pictures, or 1 state."""

    def network(self, world: World) -> LocalConfig:
        codec, space, (_, channels, height, width) = world.codec, world.card.actions, world.chunk_shape
        least = codec.pictures_per_frame // codec.separable_pictures
        together = self.together or max(least, 2 if world.has_pictures else 1)
        require(together >= least, f"This codec mixes {least} pictures, so they can only step back together.")
        return LocalConfig(
            channels,
            pictures=codec.pictures_per_frame // together,
            text_dim=world.generator.config.text_dim - (world.chunk_pictures * space.width if space else 0),
            action_dim=together * space.width if space else 0,
            width=self.width,
            depth=self.depth,
            kernel=1 if height == width == 1 else 3,
        )


def train_steps(job: Job, start: LocalNetwork, source: Source, config: StepFitting) -> LocalNetwork:
    """Fit single steps first, since D takes up to 78 steps to learn from the 12 that a chunk has.

    The loss is the absolute error, so that a number that cannot be known does not drown those that can.
    """
    network = job.trainee(start)

    def noised(x: Tensor) -> Tensor:
        return x + config.noise * torch.rand_like(x[:, :1, :1, :1, :1]) * torch.randn_like(x) if config.noise else x

    def single_steps(step: int) -> Tensor:
        clips = source.clips(step, config.batch, 1).to(job.device)
        pictures = rearrange(clips.latents, "b 1 f (p c) h w -> b (f p) c h w", p=start.config.pictures)
        conditions = network.conditions(clips.text[:, 0], pictures.shape[1])[:, 1:].flatten(0, 1)
        before, after = (x.flatten(0, 1)[:, None] for x in (pictures[:, :-1], pictures[:, 1:]))
        return F.l1_loss(network.step(noised(after), conditions), before)

    def whole_chunks(step: int) -> Tensor:
        clips = source.clips(step, config.batch, 2).to(job.device)
        previous, x = clips.latents.unbind(1)
        return F.l1_loss(network(noised(x), clips.text[:, 1]), network.last_picture(previous))

    def loss(step: int) -> Tensor:
        return single_steps(step) if step < (1 - config.unrolled) * config.steps else whole_chunks(step)

    fit_in_float32(job, network, config, loss)
    return job.result(network, start)

"""Fitting a trajectory corrector: from a chunk, it must give back that chunk and the one before."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

from einops import reduce
from torch import Tensor

from cycleworld_core.errors import require
from cycleworld_core.models.trajectory import TrajectoryConfig, TrajectoryNetwork
from cycleworld_core.models.world import World
from cycleworld_core.training.data.clips import Source
from cycleworld_core.training.job import Job
from cycleworld_core.training.learner import Learner, Optimiser
from cycleworld_core.training.loop import fit_one
from cycleworld_core.training.settings import Count, Range, Settings, Steps, Weight
from cycleworld_core.training.stages.local import condition_columns, jittered

GROWING = 0.3  # the first share of the steps, in which it rewinds ever further


@dataclass(frozen=True)
class TrajectoryFitting(Settings):
    steps: Steps
    batch: Count = 64
    state: Annotated[int, Range(1, 1024)] = 8
    """Numbers in its state. It needs at least two for each way in which the scene can move."""
    width: Annotated[int, Range(1, 4096)] = 96
    noise: Weight = 0.03
    """Largest standard deviation added to R's input."""
    optimiser: Optimiser = Optimiser(lr=3e-3, weight_decay=0.01, decay=0.9)

    def network(self, world: World) -> TrajectoryConfig:
        frames, channels, *cells = world.chunk_shape
        require(cells == [1, 1], "A trajectory corrector needs states, or pictures with --codec whole:N.")
        words, actions = condition_columns(world, frames)
        return TrajectoryConfig(
            channels, frames, world.codec.separable_pictures, words, actions, self.state, self.width
        )


def trajectory_loss(
    job: Job, network: TrajectoryNetwork, source: Source, config: TrajectoryFitting
) -> Callable[[int], Tensor]:
    """Each picture's distance is not squared, so that a past that cannot be known does not drown the rest."""

    def loss(step: int) -> Tensor:
        clips = source.clips(step, config.batch, 2).to(job.device)
        x, truth = clips.latents[:, 1], clips.latents.flatten(1, 2)
        grown = min(1, step / (GROWING * config.steps)) if config.steps else 1
        frames = 1 + int(grown * (truth.shape[1] - 1))
        error = (network(jittered(x, config.noise), network.conditions(*clips.text.unbind(1))) - truth)[:, -frames:]
        return (reduce(error**2, "b f (p c) 1 1 -> b f p", "mean", p=network.config.pictures) + 1e-20).sqrt().mean()

    return loss


def train_trajectory(
    job: Job, start: TrajectoryNetwork, source: Source, config: TrajectoryFitting
) -> TrajectoryNetwork:
    network = job.trainee(start)
    fit_one(job, config.steps, Learner(network, config.optimiser), trajectory_loss(job, network, source, config))
    return job.result(network, start)

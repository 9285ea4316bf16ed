"""What is particular to worlds of pendulums."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray

from cycleworld_core.domain import Domain, Score, Trial
from cycleworld_core.domains.pendulum.simulator import energy, swings, training_swings
from cycleworld_core.evaluation.statistics import Tally
from cycleworld_core.evaluation.trials import Protocol
from cycleworld_core.models.world import World
from cycleworld_core.randomness import seed_for
from cycleworld_core.sampling.chunk import Chunk
from cycleworld_core.sampling.timeline import Timeline

if TYPE_CHECKING:
    from cycleworld_core.training.data.clips import Source

SPACE_OF_0_1_0 = "custom-664833b2aab7b9"  # Every pendulum of that release has it, whatever its name.
JUMP = 0.01  # of the energy, from one chunk to the next


class Pendulum(Domain):
    scores = MappingProxyType({"energy_drift": Score("Change of energy since the first chunk, as a share of it")})
    hint = "This model swings a pendulum, and ignores its prompt."
    watch = "Watch whether the swings keep their height."

    def recognises(self, card: Mapping[str, Any], parts: Sequence[str]) -> bool:
        return card.get("space") == SPACE_OF_0_1_0

    def clips(self, world: World) -> "Source":
        from cycleworld_core.training.data.clips import LatentDataset

        latents = world.codec.encode(torch.tensor(training_swings()))
        return LatentDataset(list(latents), [world.text_encoder.embed("")] * len(latents))

    def trial(self, world: World, protocol: Protocol, seeds: Sequence[int]) -> Trial:
        return Trial([Timeline({0: world.card.examples[0]}, protocol.seconds)] * len(seeds))

    def true_trial(self, world: World, protocol: Protocol, seeds: Sequence[int]) -> Trial:
        timelines = self.trial(world, protocol, seeds).timelines
        chunks = timelines[0].chunks(world)
        states = swings(len(seeds), chunks * world.chunk_pictures, seed_for("truth", seeds[0]))
        return Trial(timelines, world.codec.encode(torch.tensor(states)).unflatten(1, (chunks, -1)))

    def score(self, world: World, chunks: Sequence[Chunk], trial: Trial | None = None) -> dict[str, Tally]:
        return {"energy_drift": Tally.of(self.errors(world, chunks, len(chunks) - 1))}

    def errors(self, world: World, chunks: Sequence[Chunk], since: int = 0) -> NDArray[Any]:
        return abs(_energies(world, chunks[since:]) / _energies(world, chunks[:1]) - 1)

    def faults(self, world: World, chunks: Sequence[Chunk]) -> Mapping[str, tuple[NDArray[Any], NDArray[Any]]]:
        energies = _energies(world, chunks)
        jumped = abs(energies[:, 1:] / energies[:, :-1] - 1) > JUMP
        return {f"energy off by {JUMP:.0%}": (jumped, np.ones_like(jumped))}


def _energies(world: World, chunks: Sequence[Chunk]) -> NDArray[Any]:
    """[videos, chunks]."""
    return np.stack([energy(world.codec.frames(c.latent, world.card.size, {}).numpy()).mean(1) for c in chunks], 1)


DOMAIN = Pendulum()

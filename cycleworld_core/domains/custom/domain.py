"""A world trained on a user's data. Its truth is the data that it was not trained on."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from cycleworld_core.domain import Domain, Score, Trial
from cycleworld_core.errors import Refusal
from cycleworld_core.evaluation.statistics import Tally
from cycleworld_core.evaluation.trials import TEST_SEEDS, Protocol
from cycleworld_core.models.world import World
from cycleworld_core.sampling.chunk import Chunk

if TYPE_CHECKING:
    from cycleworld_core.domains.custom.footage import Footage, Place

ENOUGH = 10  # windows, of which tuning needs five to choose on and five to test on


class Custom(Domain):
    scores = MappingProxyType(
        {"held_out_error": Score("Squared error of the last chunk, in pictures from 0 to 1 or in standardised states")}
    )
    hint = "Its prompts are read as sets of the words in its captions. Without captions, it ignores them."
    watch = "Watch whether the video keeps its shapes and its motion."
    takes_data = True

    def recognises(self, card: Mapping[str, Any], parts: Sequence[str]) -> bool:
        return "Vocabulary" in parts

    def clips(self, world: World) -> "Footage | None":
        from cycleworld_core.domains.custom.truth import footage

        return footage(world, "training")

    def available(self, world: World, protocol: Protocol) -> int:
        return min(protocol.seeds, len(_windows(world, protocol)[1]))

    def true_trial(self, world: World, protocol: Protocol, seeds: Sequence[int]) -> Trial:
        held_out, places, chunks = _windows(world, protocol)
        if not (held_out and places):
            raise Refusal(
                f"The world {world.card.name} has no held-out data: it is outside its training folder, or had too "
                "little. Give data that it was not trained on with --data PATH."
            )
        first = 0 if protocol.tuning else TEST_SEEDS
        return held_out.trial([places[(seed - first) % len(places)] for seed in seeds], chunks)

    def score(self, world: World, chunks: Sequence[Chunk], trial: Trial | None = None) -> dict[str, Tally]:
        if trial is None or trial.truth is None:
            return {}
        made, true = self.observed(world, chunks[-1].latent), self.observed(world, trial.truth[:, len(chunks) - 1])
        return {"held_out_error": Tally.of((made - true).square().mean((1, 2)))}

    @torch.no_grad()
    def observed(self, world: World, latent: Tensor) -> Tensor:
        if not world.has_pictures:
            return super().observed(world, latent)
        videos = [world.codec.decode(x.to(world.device), world.card.size, {}).cpu() for x in latent.split(1)]
        return torch.cat(videos).float().clamp(0, 1).flatten(2)


def _windows(world: World, protocol: Protocol) -> "tuple[Footage | None, list[Place], int]":
    """The held-out data, where its windows start, and their length in chunks.

    Scores reach as far as a few episodes last. Tuning also cuts long episodes up, until it has enough windows.
    """
    from cycleworld_core.domains.custom.truth import footage

    held_out = footage(world, "tuning" if protocol.tuning else "report")
    if held_out is None:
        return None, [], 0
    chunks = held_out.horizon(protocol.seconds, ENOUGH if protocol.tuning else min(ENOUGH, len(held_out.episodes)))
    return held_out, held_out.windows(chunks), chunks


DOMAIN = Custom()

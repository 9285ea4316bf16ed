"""What a kind of world knows beyond its weights. Generic code asks `world.domain`, and never which world it has."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal

from cycleworld_core.errors import Refusal

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import Tensor

    from cycleworld_core.evaluation.statistics import Tally
    from cycleworld_core.evaluation.trials import Protocol
    from cycleworld_core.models.world import World
    from cycleworld_core.sampling.chunk import Chunk
    from cycleworld_core.sampling.timeline import Timeline
    from cycleworld_core.training.data.clips import Source


@dataclass(frozen=True)
class Score:
    meaning: str
    better: Literal["lower", "higher", "nearer 1"] = "lower"
    format: str = ".3g"

    def cost(self, value: float) -> float:
        """Lower is better."""
        return {"lower": value, "higher": -value, "nearer 1": abs(value - 1)}[self.better]


@dataclass(frozen=True)
class Trial:
    """A batch of videos to make, with one timeline for each."""

    timelines: Sequence[Timeline]
    truth: Tensor | None = None
    """The true latents [videos, chunks, frames, channels, height, width]. Videos then start from the first chunk."""
    actions: Tensor | None = None
    """[videos, time, size]: actions[:, t] leads from picture t to t + 1."""


class Domain:
    """The defaults are those of a world that has no truth. Chunks hold a batch of videos, and no pictures."""

    parts: Sequence[type] = ()
    """Its own codecs and text encoders."""
    scores: Mapping[str, Score] = MappingProxyType({})
    """The first is primary. Empty if there is no truth."""
    hint = ""
    """What its prompts can say."""
    watch = ""
    """What to look for when two settings play side by side."""
    quick_prompts: Mapping[str, str] = MappingProxyType({})
    """A button's label, and its prompt."""
    drawable = False
    """Whether a sketch makes a good start."""
    takes_data = False
    """Whether its truth is a data set, which `world.data` can name."""

    def recognises(self, card: Mapping[str, Any], parts: Sequence[str]) -> bool:
        """Whether a world of release 0.1.0, which names no domain, is of this one. `parts` are class names."""
        return False

    def prompts(self, world: World) -> list[str]:
        """Opening prompts to train with."""
        return list(world.card.examples)

    def clips(self, world: World) -> Source | None:
        """True clips to train on."""
        return None

    def available(self, world: World, protocol: Protocol) -> int:
        """How many independent true videos there are, of those that the protocol asks for."""
        return protocol.seeds if self.scores else 0

    def trial(self, world: World, protocol: Protocol, seeds: Sequence[int]) -> Trial:
        """The videos that are scored."""
        return self.true_trial(world, protocol, seeds)

    def true_trial(self, world: World, protocol: Protocol, seeds: Sequence[int]) -> Trial:
        """Videos whose true latents are known. They may be shorter than asked, where the data is."""
        raise Refusal(
            f"The world {world.card.name} has no ground truth to measure against. "
            "Judge its videos with `cycleworld eval vbench`, `videophy` or `pace`."
        )

    def nudged_truth(self, world: World, protocol: Protocol, seeds: Sequence[int]) -> Tensor | None:
        """The truth from a start that is imperceptibly off. Where the world is chaotic, no model can do better."""
        return None

    def score(self, world: World, chunks: Sequence[Chunk], trial: Trial | None = None) -> dict[str, Tally]:
        """The scores of two chunks or more. Without a trial, those that the prompts alone allow."""
        return {}

    def errors(self, world: World, chunks: Sequence[Chunk], since: int = 0) -> NDArray[Any] | None:
        """The true error [videos, chunks] of the chunks from index `since` on, if the prompts alone give it."""
        return None

    def faults(self, world: World, chunks: Sequence[Chunk]) -> Mapping[str, tuple[NDArray[Any], NDArray[Any]]]:
        """For each kind of fault: which chunks but the first have it, and which could. Both [videos, chunks − 1]."""
        return {}

    def observed(self, world: World, latent: Tensor) -> Tensor:
        """What drift is measured on: [videos, pictures, numbers] for a chunk. By default, the latent's pictures."""
        return latent.reshape(len(latent), latent.shape[1] * world.codec.separable_pictures, -1)

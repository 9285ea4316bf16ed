"""The reverse model R in its three kinds, and what is known about its use with each generator."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from cycleworld_core.models.local import LocalNetwork
from cycleworld_core.models.trajectory import TrajectoryNetwork
from cycleworld_core.models.transformer import CausalWan


class Reverse(NamedTuple):
    """R under one prompt. D is the mean squared difference between these two, which have the shape of a chunk."""

    predict: Callable[[Tensor, Tensor], Tensor]
    """From the new chunk and noise ε to R's view of the past."""
    target: Callable[[Tensor], Tensor] = lambda previous: previous
    """From the previous chunk to what R should have seen."""
    own: Callable[[Tensor], Tensor] | None = None
    """From the new chunk to R's view of that chunk itself, if R has one. D then includes its error too."""


@dataclass(frozen=True)
class Pairing:
    """A corrector's settings for one generator."""

    scales: Mapping[str, float] = field(default_factory=dict)
    """The step scale s of each guidance target."""
    default: Mapping[str, Any] | None = None
    """Arguments of the guidance that has been shown to help, if any has."""
    preferred: Mapping[str, Any] | None = None
    """Arguments of the best that was tried, whether it helped or not."""


@dataclass(frozen=True)
class Corrector(ABC):
    network: Any
    pairing: Pairing = Pairing()
    kind: ClassVar[str]

    @abstractmethod
    def given(self, embedding: Tensor) -> Reverse:
        """R under a prompt [batch, length, text_dim]."""

    @staticmethod
    def of(network: nn.Module) -> "Corrector":
        return next(kind for known, kind in KINDS.items() if isinstance(network, known))(network)


@dataclass(frozen=True)
class PaperCorrector(Corrector):
    """A causal Wan that runs backwards (Eq. 7). It reads the prompt that the previous chunk was made with."""

    network: CausalWan
    kind = "paper"

    def given(self, embedding: Tensor) -> Reverse:
        network, text = self.network, self.network.read(embedding)

        def predict(x: Tensor, noise: Tensor) -> Tensor:
            past = network.remember(flip(x), 0.0, text)
            return flip(network.denoise(noise, 1000.0, 1.0, text, x.shape[1], past))

        return Reverse(predict)


@dataclass(frozen=True)
class LocalCorrector(Corrector):
    """Each picture of the new chunk predicts the last picture before that chunk. It reads the new chunk's prompt."""

    network: LocalNetwork
    kind = "local"

    def given(self, embedding: Tensor) -> Reverse:
        return Reverse(lambda x, noise: self.network(x, embedding), self.network.last_picture)

    def whole(self, embedding: Tensor, earlier: Tensor) -> Reverse:
        """R of the whole previous chunk, as in Eq. 5. `earlier` is the prompt that this chunk was made with.

        CCL needs it. Held to the last picture alone, G learns to copy that picture's error instead of averaging it out.
        """
        return Reverse(lambda x, noise: self.network.chunk_before(x, embedding, earlier))


@dataclass(frozen=True)
class TrajectoryCorrector(Corrector):
    """It reads one state from the whole new chunk, and rewinds it through that chunk and the one before.

    A state has far fewer numbers than a chunk. The past alone would leave the rest free, so D covers both chunks.
    """

    network: TrajectoryNetwork
    kind = "trajectory"

    def given(self, embedding: Tensor) -> Reverse:
        """Without the previous chunk's actions it cannot know the past, and checks only the new chunk."""
        conditions = self.network.conditions(embedding)
        return Reverse(lambda x, noise: torch.zeros_like(x), torch.zeros_like, lambda x: self.network(x, conditions))

    def whole(self, embedding: Tensor, earlier: Tensor) -> Reverse:
        """`earlier` holds the prompt and the actions of the previous chunk."""
        conditions = self.network.conditions(earlier, embedding)
        return Reverse(lambda x, noise: self.network(x, conditions)[:, : x.shape[1]], own=self.given(embedding).own)


KINDS: Mapping[type[nn.Module], type[Corrector]] = {
    CausalWan: PaperCorrector,
    LocalNetwork: LocalCorrector,
    TrajectoryNetwork: TrajectoryCorrector,
}


def flip(x: Tensor) -> Tensor:
    """The paper's F: reverse the latent frames of x [batch, frames, channels, height, width]."""
    return x.flip(1)

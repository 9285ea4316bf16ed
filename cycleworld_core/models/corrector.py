"""The reverse model R, and what is known about its use with each generator."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from cycleworld_core.models.transformer import CausalWan

Reverse = Callable[[Tensor, Tensor], Tensor]
"""R under one prompt: takes flipped context and noise ε, and gives the flipped chunk that follows it."""


@dataclass(frozen=True)
class Pairing:
    """A corrector's settings for one generator."""

    scales: Mapping[str, float] = field(default_factory=dict)
    """The step scale s of each guidance target."""
    default: Mapping[str, Any] | None = None
    """Arguments of the guidance that has been shown to help, if any has."""


@dataclass(frozen=True)
class Corrector:
    network: CausalWan
    pairing: Pairing = Pairing()
    context_timestep: float = 0.0

    def given(self, embedding: Tensor) -> Reverse:
        """R for a predecessor that was made with this prompt [batch, length, text_dim]."""
        network, text = self.network, self.network.read(embedding)

        def reverse(context: Tensor, noise: Tensor) -> Tensor:
            past = network.remember(context, self.context_timestep, text)
            return network.denoise(noise, 1000.0, 1.0, text, context.shape[1], past)

        return reverse

"""Deliberate damage to a chunk, to watch the cycle notice it."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from cycleworld_core.errors import require, require_number
from cycleworld_core.models.world import World


@dataclass(frozen=True)
class Disturbance:
    """Acts on each of the generator's clean estimates while one chunk is made."""

    kind: Literal["erase", "noise"] = "erase"
    region: tuple[float, float, float, float] = (0.0, 0.0, 1.0, 1.0)
    """Left, top, right and bottom, as shares of the picture."""
    strength: float = 1.0

    def __post_init__(self) -> None:
        require(self.kind in ("erase", "noise"), f"kind must be 'erase' or 'noise', not {self.kind!r}.")
        require_number("strength", self.strength, 0, 1 if self.kind == "erase" else 10)
        left, top, right, bottom = self.region
        require(0 <= left < right <= 1 and 0 <= top < bottom <= 1, "A region is left, top, right, bottom in 0..1.")

    def apply(self, world: World, latent: Tensor, noise: Tensor) -> Tensor:
        left, top, right, bottom = self.region
        x, y = world.codec.coordinates(world.card.size)
        inside = ((left <= x) & (x <= right) & ((top <= y) & (y <= bottom))[:, None]).to(latent)
        return latent + self.strength * inside * (noise if self.kind == "noise" else -latent)

"""Wan's noise schedule and the sampler settings of a world."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from cycleworld_core.errors import require


def shifted(u: Tensor, shift: float) -> Tensor:
    return shift * u / (1 + (shift - 1) * u)


def sigma_at(t: Tensor, shift: float) -> Tensor:
    """The noise level of the entry nearest to each timestep, in Wan's table of 1000."""
    table = shifted(torch.linspace(1, 0.001, 1000, device=t.device), shift)
    return table[(1000 * table - t[..., None]).abs().argmin(-1)]


@dataclass(frozen=True)
class Sampler:
    """The defaults are LongLive's."""

    timesteps: tuple[float, ...] = (1000.0, 937.5, 2500 / 3, 625.0)
    opening_timesteps: tuple[float, ...] | None = None
    """For a video's first chunk, which has no context to lean on and may need more steps."""
    shift: float = 5.0
    chunk_frames: int = 3
    context_frames: int = 12
    """The attention span, counting the sink and the chunk being made."""
    sink_frames: int = 3
    global_sink: bool = True
    """Whether the sink survives a late prompt switch."""
    context_timestep: float = 0.0
    fresh_context: bool = False
    """Encode the context anew before each chunk, as a network trained on short clips has seen it."""

    def __post_init__(self) -> None:
        for steps in filter(lambda steps: steps is not None, (self.timesteps, self.opening_timesteps)):
            falling = steps and list(steps) == sorted(steps, reverse=True) and 0 < steps[-1] <= steps[0] <= 1000
            require(falling, f"Timesteps must fall from at most 1000 to above 0, not {steps}.")
        chunk, context, sink = self.chunk_frames, self.context_frames, self.sink_frames
        least = max(sink, chunk) + chunk
        require(
            chunk > 0 and context % chunk == sink % chunk == 0 and context >= least,
            f"The context must be a multiple of {chunk} latent frames and at least {least}, not {context}.",
        )

    def steps(self, opening: bool = False) -> list[tuple[float, float]]:
        """Each denoising step's timestep and σ."""
        return _steps((opening and self.opening_timesteps) or self.timesteps, self.shift)


@cache
def _steps(timesteps: tuple[float, ...], shift: float) -> list[tuple[float, float]]:
    return list(zip(timesteps, sigma_at(torch.tensor(timesteps), shift).tolist(), strict=True))

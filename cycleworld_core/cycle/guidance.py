"""Cycle-guided inference (Algorithm 1 and Eq. 8)."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from cycleworld_core.errors import require, require_number
from cycleworld_core.models.world import World

Target = Literal["noisy", "clean"]


@dataclass(frozen=True)
class Step:
    """One denoising step, as a guidance method sees it."""

    number: int
    """Counted from 1."""
    denoise: Callable[[Tensor], Tensor]
    """G: from the noisy latent z to the clean estimate."""
    discrepancy: Callable[[Tensor], Tensor]
    """D of a clean estimate, per batch row. Its ε is fixed for this step."""
    scales: Mapping[str, float] = field(default_factory=dict)
    """The world's step scale s for each target."""
    dropped: list[Tensor] = field(default_factory=list)
    """A method appends, for each update, which batch rows it had to drop."""


Guide = Callable[[Tensor, Step], Tensor]
"""Any guidance method: takes z and the step, and returns the step's clean estimate."""


@dataclass(frozen=True)
class Guidance:
    eta: float = 10.0
    k: int = 1
    window: tuple[int, int] | None = None
    """The first and last guided denoising step, counted from 1. None guides them all."""
    target: Target = "noisy"
    """Descend on z through G, as the paper does, or on G's clean estimate."""
    scale: float | None = None
    """s, in place of the one measured for the world."""

    def __post_init__(self) -> None:
        require_number("eta", self.eta, 0, 10_000)
        require_number("k", self.k, 0, 100, whole=True)
        require(self.target in ("noisy", "clean"), f"target must be 'noisy' or 'clean', not {self.target!r}.")
        if self.scale is not None:
            require_number("scale", self.scale, 0, 10**12)
        if self.window is not None:
            require(len(self.window) == 2, f"window must be a first and a last step, not {self.window!r}.")
            object.__setattr__(self, "window", tuple(self.window))
            require_number("The window's first step", self.window[0], 1, 1000, whole=True)
            require_number("The window's last step", self.window[1], self.window[0], 1000, whole=True)

    def __call__(self, z: Tensor, step: Step) -> Tensor:
        first, last = self.window or (step.number, step.number)
        if not (first <= step.number <= last and self.eta):
            return step.denoise(z)
        if self.target == "clean":
            return self._descend(step.denoise(z), step.discrepancy, step)
        return step.denoise(self._descend(z, lambda z: step.discrepancy(step.denoise(z)), step))

    def _descend(self, z: Tensor, discrepancy: Callable[[Tensor], Tensor], step: Step) -> Tensor:
        """K times: z ← z − η·s·∇D(z)."""
        require(self.scale is not None or self.target in step.scales, "No step scale is known: pass scale=.")
        s = step.scales[self.target] if self.scale is None else self.scale
        for _ in range(self.k):
            with torch.enable_grad():
                z = z.detach().requires_grad_()
                (gradient,) = torch.autograd.grad(discrepancy(z).sum(), z)
            moved = z.detach() - self.eta * s * gradient
            finite = moved.flatten(1).square().sum(1).isfinite()
            step.dropped.append(~finite)
            z = torch.where(finite.view(-1, *[1] * (z.ndim - 1)), moved, z.detach())
        return z


def default_guidance(world: World) -> Guidance | None:
    """The guidance that has been shown to help in this world, or None."""
    default = world.corrector.pairing.default if world.corrector else None
    return None if default is None else Guidance(**default)


def check_guidance(world: World, guidance: Guide | None) -> None:
    if isinstance(guidance, Guidance):
        world.need_corrector()
        steps = len(world.card.sampler.timesteps)
        last = guidance.window[1] if guidance.window else steps
        require(last <= steps, f"The window ends at step {last}, but this world has {steps} denoising steps.")
    require(guidance is None or callable(guidance), f"guidance must be None or a Guidance, not {guidance!r}.")

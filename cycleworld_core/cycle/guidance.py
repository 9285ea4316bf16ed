"""Cycle-guided inference (Algorithm 1 and Eq. 8)."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from cycleworld_core.cycle.descent import Discrepancy, minimise, rows, safe_share, value_and_gradient
from cycleworld_core.errors import Refusal, require, require_number

Target = Literal["noisy", "clean"]
PAPER_ETA = 10.0


def _no_noise(*purpose: object) -> Tensor:
    raise Refusal("This Step was made without `noise=`.")


@dataclass(frozen=True)
class Step:
    """One denoising step, as a guidance method sees it."""

    number: int
    """Counted from 1."""
    denoise: Callable[[Tensor], Tensor]
    """G: from the noisy latent z to the clean estimate."""
    discrepancy: Discrepancy
    """D of a clean estimate, per batch row. Its ε is fixed for this step."""
    scales: Mapping[str, float] = field(default_factory=dict)
    """The world's step scale s for each target."""
    dropped: list[Tensor] = field(default_factory=list)
    """A method appends, for each update, which batch rows were not finite."""
    t: float | None = None
    """The timestep, from 1000 down."""
    sigma: float | None = None
    """z = (1 − σ)·clean + σ·noise."""
    previous: Tensor | None = None
    """The latent of the chunk before."""
    noise: Callable[..., Tensor] = _no_noise
    """Gaussian noise like z, keyed by seed, chunk, step and any arguments, so that a branch repeats it."""
    costly: bool = False
    """Whether D takes passes of a full-size transformer."""


Guide = Callable[[Tensor, Step], Tensor]
"""Any guidance method: takes z and the step, and returns the step's clean estimate."""


@dataclass(frozen=True)
class Guidance:
    eta: float = PAPER_ETA
    k: int = 1
    window: tuple[int, int] | None = None
    """The first and last guided denoising step, counted from 1. None guides them all."""
    target: Target = "noisy"
    """Descend on z through G, as the paper does, or on G's clean estimate."""
    scale: float | None = None
    """s, in place of the one measured for the world."""
    backtrack: bool | None = None
    """Shorten or drop an update that overshoots. None does, except up to η = 10 where D is costly."""
    conjugate: bool = False
    """Seek the minimum of D by K conjugate gradients, in place of Eq. 8. η = 10 or more then goes all the way there."""

    def __post_init__(self) -> None:
        require_number("eta", self.eta, 0, 10_000)
        require_number("k", self.k, 0, 100, whole=True)
        require(self.target in ("noisy", "clean"), f"target must be 'noisy' or 'clean', not {self.target!r}.")
        require(self.backtrack in (None, True, False), f"backtrack must be True or False, not {self.backtrack!r}.")
        require(self.conjugate in (True, False), f"conjugate must be True or False, not {self.conjugate!r}.")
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
            return self._descend(step.denoise(z), step.discrepancy, step)[0]
        latest = z

        def through_g(z: Tensor) -> Tensor:
            nonlocal latest
            return step.discrepancy(latest := step.denoise(z))

        z, tried = self._descend(z, through_g, step)
        return latest if tried else step.denoise(z)

    def _descend(self, z: Tensor, discrepancy: Discrepancy, step: Step) -> tuple[Tensor, bool]:
        """K times: z ← z − η·s·∇D(z). Also tells whether the last call of D was at the z that it gives."""
        z, tried = z.detach(), False
        if self.conjugate:
            return z.lerp(minimise(discrepancy, z, self.k, step.dropped), min(1, self.eta / PAPER_ETA)), False
        require(self.scale is not None or self.target in step.scales, "No step scale is known: pass scale=.")
        s = step.scales[self.target] if self.scale is None else self.scale
        backtrack = (self.eta > PAPER_ETA or not step.costly) if self.backtrack is None else self.backtrack
        for _ in range(self.k):
            d, gradient = value_and_gradient(discrepancy, z)
            update = self.eta * s * gradient
            finite = (z - update).flatten(1).square().sum(1).isfinite()
            step.dropped.append(~finite)
            update = torch.where(rows(finite, z), update, 0)
            if backtrack:
                share = safe_share(discrepancy, z, d, gradient, update)
                update, tried = update * rows(share, z), bool(share.all())
            z = z - update
        return z, tried

"""Gradient steps on D, with each batch row on its own."""

from collections.abc import Callable

import torch
from torch import Tensor

Discrepancy = Callable[[Tensor], Tensor]
TRIES = 4
OVERSHOOT = 1.05  # A step may pass the minimum along its direction by this factor.


def value_and_gradient(discrepancy: Discrepancy, z: Tensor) -> tuple[Tensor, Tensor]:
    """D [batch] and ∇D, whatever the caller's grad mode."""
    with torch.inference_mode(False), torch.enable_grad():
        z = z.detach().clone().requires_grad_()
        d = discrepancy(z)
        (gradient,) = torch.autograd.grad(d.sum(), z)
    return d.detach(), gradient


@torch.no_grad()
def safe_share(discrepancy: Discrepancy, z: Tensor, d: Tensor, gradient: Tensor, update: Tensor) -> Tensor:
    """How much of z ← z − update to take: all of it, unless that raises D or passes its minimum.

    A step that is too long is cut to the vertex of the parabola through D, its slope and its value after the step.
    If D still rises after a few cuts, the share is 0. Passing the minimum lowers D too, but amplifies whatever G
    had damped, chunk after chunk.
    """
    slope, share = dot(gradient, update), torch.ones_like(d)
    for remaining in reversed(range(TRIES)):
        after = discrepancy(z - rows(share, z) * update)
        bend = after - d + share * slope
        too_long = ~(2 * bend <= OVERSHOOT * share * slope)
        if not remaining or not too_long.any():
            break
        vertex = (share * slope / (2 * bend)).nan_to_num(0).clamp(1e-3, 1)
        share = torch.where(too_long, share * vertex, share)
    return torch.where(after <= d, share, 0)


def line_search(discrepancy: Discrepancy, z: Tensor, d: Tensor, gradient: Tensor, direction: Tensor) -> Tensor:
    """Per batch row, the τ for which z − τ·direction has the least D, or 0 if no step lowers it.

    If D is the square of a linear map, a step of 2·D over the slope is at or past its minimum. The first try is a
    tenth longer, and so is cut back to it. The probes are large, so rounding in bfloat16 does not matter.
    """
    longest = (dot(z, z) / dot(direction, direction)).sqrt()
    step = torch.minimum(2.2 * d / dot(gradient, direction), longest).nan_to_num(0, 0).clamp(min=0)
    return step * safe_share(discrepancy, z, d, gradient, rows(step, z) * direction)


def minimise(discrepancy: Discrepancy, z: Tensor, updates: int, dropped: list[Tensor]) -> Tensor:
    """Conjugate gradients (Polak and Ribière). Where R stretches some directions, plain steps would zigzag."""
    direction = before = torch.zeros_like(z)
    for _ in range(updates):
        d, gradient = value_and_gradient(discrepancy, z)
        dropped.append(broken := ~dot(gradient, gradient).isfinite())
        gradient = torch.where(rows(broken, z), 0, gradient)
        kept = (dot(gradient, gradient - before) / dot(before, before)).nan_to_num(0, 0).clamp(min=0)
        direction, before = gradient + rows(kept, z) * direction, gradient
        z = z - rows(line_search(discrepancy, z, d, gradient, direction), z) * direction
    return z


def dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).flatten(1).sum(1)


def rows(values: Tensor, like: Tensor) -> Tensor:
    """One value per batch row, shaped to broadcast."""
    return values.view(-1, *[1] * (like.ndim - 1))

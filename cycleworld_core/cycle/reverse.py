"""Reverse prediction and the cycle discrepancy (Eq. 7). Guidance, the training loss and the plot all use it."""

from torch import Tensor

from cycleworld_core.models.corrector import Reverse


def predecessor(reverse: Reverse, x: Tensor, noise: Tensor) -> Tensor:
    """What came before the chunk x, as R sees it."""
    return reverse.predict(x, noise)


def cycle_discrepancy(reverse: Reverse, x: Tensor, previous: Tensor, noise: Tensor, skip: int = 0) -> Tensor:
    """D, one float32 per batch row: the mean squared difference between the past and R's prediction of it.

    Where R has a view of x itself, that view's error is added.
    The first `skip` frames are left out. No gradient reaches `previous`.
    """
    error = reverse.target(previous.detach()).float() - predecessor(reverse, x, noise).float()
    d = error[:, skip:].square().flatten(1).mean(1)
    return d + (reverse.own(x) - x).square().flatten(1).mean(1) if reverse.own else d

"""Wan's rotary positions, computed for the frames at hand: there is no table to run out of."""

from functools import lru_cache

import torch
from torch import Tensor

Rotation = tuple[Tensor, Tensor]  # cosines and signed sines, each [tokens, 1, head_dim]


@lru_cache(maxsize=8)
def rotation(head_dim: int, start: int, grid: tuple[int, int, int], device: torch.device) -> Rotation:
    """Angles of a (frames, rows, columns) grid of tokens whose first frame has the index `start`."""
    spatial = 2 * (head_dim // 6)
    # float64 keeps the angles exact however long the video grows.
    index = torch.cartesian_prod(*(torch.arange(n, dtype=torch.float64) for n in grid))
    index[:, 0] += start
    runs = [
        index[:, axis, None] * 10000 ** (-torch.arange(0, n, 2, dtype=torch.float64) / n)
        for axis, n in enumerate((head_dim - 2 * spatial, spatial, spatial))
    ]
    angle = torch.cat(runs, -1)[:, None]
    cos = torch.stack([angle.cos(), angle.cos()], -1).flatten(-2)
    sin = torch.stack([-angle.sin(), angle.sin()], -1).flatten(-2)
    return cos.float().to(device), sin.float().to(device)


def rotate(x: Tensor, by: Rotation) -> Tensor:
    """Turn each adjacent pair of channels of x [batch, tokens, heads, head_dim]."""
    cos, sin = by
    swapped = x.unflatten(-1, (-1, 2)).flip(-1).flatten(-2)
    return torch.addcmul(x * cos, swapped, sin).type_as(x)

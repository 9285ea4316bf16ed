"""Wan's rotary positions, computed for the frames at hand: there is no table to run out of."""

from functools import lru_cache

import torch
from torch import Tensor

Rotation = Tensor  # cosines and sines: [tokens, 1, head_dim / 2, 2]


def rotation(head_dim: int, start: int, grid: tuple[int, int, int], device: torch.device) -> Rotation:
    """Angles of a (frames, rows, columns) grid of tokens whose first frame has the index `start`."""
    return (_rotation if torch.compiler.is_compiling() else cached_rotation)(head_dim, start, grid, device)


def _rotation(head_dim: int, start: int, grid: tuple[int, int, int], device: torch.device) -> Rotation:
    spatial, turns = 2 * (head_dim // 6), _turns if torch.compiler.is_compiling() else cached_turns
    axes = ((head_dim - 2 * spatial, start), (spatial, 0), (spatial, 0))
    runs = [turns(axis, n, first, grid, device) for axis, (n, first) in enumerate(axes)]
    return torch.cat(runs, -2).view(-1, 1, head_dim // 2, 2)


def _turns(axis: int, n: int, first: int, grid: tuple[int, int, int], device: torch.device) -> Tensor:
    """For the n channels of one axis. float64 keeps the angles exact however long the video grows."""
    position = torch.arange(first, first + grid[axis], dtype=torch.float64)
    angle = position[:, None] * 10000 ** (-torch.arange(0, n, 2, dtype=torch.float64) / n)
    turn = torch.stack([angle.cos(), angle.sin()], -1).float().to(device, non_blocking=device.type == "cuda")
    along = [size if i == axis else 1 for i, size in enumerate(grid)]
    return turn.view(*along, n // 2, 2).expand(*grid, -1, 2)


# Made outside inference mode, so that guidance can use what another caller left here.
cached_rotation = lru_cache(maxsize=8)(torch.inference_mode(False)(_rotation))
cached_turns = lru_cache(maxsize=8)(_turns)  # Rows and columns are the same in every chunk.


def forget_rotations() -> None:
    cached_rotation.cache_clear()
    cached_turns.cache_clear()


def rotate(x: Tensor, by: Rotation) -> Tensor:
    """Turn each adjacent pair of channels of x [batch, tokens, heads, head_dim], read as a complex number."""
    pairs = x.float().view(*x.shape[:-1], -1, 2)
    if torch.compiler.is_compiling():  # The compiler has no complex numbers.
        (a, b), (cos, sin) = pairs.unbind(-1), by.unbind(-1)
        turned = torch.stack([a * cos - b * sin, a * sin + b * cos], -1)
    else:
        turned = torch.view_as_real(torch.view_as_complex(pairs) * torch.view_as_complex(by))
    return turned.view_as(x) if x.dtype == turned.dtype else turned.view_as(x).to(x.dtype)

"""Wan's rotary positions, computed for the frames at hand: there is no table to run out of."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

Rotation = Tensor  # cosines and sines: [tokens, 1, 1, head_dim / 2, 2]


@torch.compiler.assume_constant_result
def rotation(head_dim: int, start: int, grid: tuple[int, int, int], device: torch.device) -> Rotation:
    """Angles of a (frames, rows, columns) grid of tokens whose first frame has the index `start`."""
    return cached_rotation(head_dim, start, grid, device)


@lru_cache(maxsize=8)
def cached_rotation(head_dim: int, start: int, grid: tuple[int, int, int], device: torch.device) -> Rotation:
    spatial = 2 * (head_dim // 6)
    # float64 keeps the angles exact however long the video grows.
    positions = np.ix_(*(first + np.arange(n) for first, n in zip((start, 0, 0), grid, strict=True)))
    runs = []
    for position, n in zip(positions, (head_dim - 2 * spatial, spatial, spatial), strict=True):
        turn = np.exp(1j * position[..., None] * 10000 ** (-np.arange(0, n, 2) / n)).astype(np.complex64)
        runs.append(np.broadcast_to(turn, (*grid, n // 2)))
    with torch.inference_mode(False):  # Guidance may need it later.
        return torch.from_numpy(
            np.ascontiguousarray(np.concatenate(runs, -1)).view(np.float32).reshape(-1, 1, 1, head_dim // 2, 2)
        ).to(device)


def rotate(x: Tensor, by: Rotation) -> Tensor:
    """Turn each adjacent pair of channels of x [batch, tokens, 2, heads, head_dim], read as a complex number."""
    pairs = x.float().unflatten(-1, (-1, 2))
    if torch.compiler.is_compiling():  # The compiler has no complex numbers.
        (a, b), (cos, sin) = pairs.unbind(-1), by.unbind(-1)
        turned = torch.stack([a * cos - b * sin, a * sin + b * cos], -1)
    else:
        turned = torch.view_as_real(torch.view_as_complex(pairs) * torch.view_as_complex(by))
    return turned.flatten(-2).to(x.dtype)

"""What a camera and the codec see of the balls.

All functions take positions [..., colours, 2] and presence [..., colours].
"""

import torch
from torch import Tensor

from cycleworld_core.domains.balls.simulator import BACKGROUND, COLOURS, RADIUS

EDGE = 1 / 256  # width of a ball's soft rim
LIGHT = -0.35 * RADIUS  # the brightest point lies up and left of the centre
BLUR = 0.13  # standard deviation of a ball's spot in its map
PEAK = 5.5  # gives the maps a root mean square near 1


def _offsets(position: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Pixel centres relative to each ball: x as [..., 1, size] and y as [..., size, 1]."""
    offset = (torch.arange(size) + 0.5) / size - position[..., None]
    return offset[..., 0, None, :], offset[..., 1, :, None]


def render(position: Tensor, present: Tensor, size: int) -> Tensor:
    """Pictures [..., 3, size, size] in [0, 1]."""
    x, y = _offsets(position, size)
    cover = (0.5 + (RADIUS - (x**2 + y**2).sqrt()) / EDGE).clamp(0, 1) * present[..., None, None]
    cover = cover / cover.sum(-3, keepdim=True).clamp(min=1)
    balls = torch.einsum("...kyx,kc->...cyx", cover * shading(position, size), torch.tensor(list(COLOURS.values())))
    return balls + (1 - cover.sum(-3, keepdim=True)) * torch.tensor(BACKGROUND)[:, None, None]


def shading(position: Tensor, size: int) -> Tensor:
    """How bright each ball is, wherever it covers the picture: [..., colours, size, size]."""
    x, y = _offsets(position, size)
    return 1 - 0.24 * ((x - LIGHT) ** 2 + (y - LIGHT) ** 2) / RADIUS**2


def colour_maps(position: Tensor, present: Tensor, size: int) -> Tensor:
    """One coarse, blurred map per colour, [..., colours, size, size]: the code that the codec is taught."""
    x, y = (torch.exp(-0.5 * (offset / BLUR) ** 2) for offset in _offsets(position, size))
    return x * (y * (PEAK * present[..., None, None]))

"""How far a video's map is from its first one, moved as the prompts say. Maps are [videos, FIELDS, SIDE, SIDE]."""

import math

import torch
from torch import Tensor

from cycleworld_core.domains.islands.codec import READ_SIDE, enlargement, paint, read
from cycleworld_core.domains.islands.simulator import frequencies

COARSE = 3  # Waves up to this many across the map turn by less than half a circle in a chunk.


def read_back(maps: Tensor) -> Tensor:
    """The maps as their decoded pictures show them."""
    return torch.stack([read(picture.movedim(-1, 0) / 255) for picture in paint(maps, (READ_SIDE, READ_SIDE))])


def map_error(maps: Tensor, truth: Tensor) -> Tensor:
    return (maps - truth).square().mean((-3, -2, -1))


def wrong_coast(maps: Tensor, truth: Tensor) -> Tensor:
    """The share of the picture that is land where it should be sea, or the reverse."""
    basis = enlargement(READ_SIDE, maps.device)
    land, true_land = (basis @ each[:, 0] @ basis.T > 0 for each in (maps, truth))
    return (land != true_land).float().mean((1, 2))


def likeness(maps: Tensor, first: Tensor) -> Tensor:
    """The correlation of the heights at the best shift, so that a camera that is merely off course loses nothing."""
    a, b = (each[:, 0] - each[:, 0].mean((1, 2), keepdim=True) for each in (maps, first))
    basis = enlargement(8 * a.shape[-1], a.device)
    products = basis @ torch.fft.irfft2(torch.fft.rfft2(a) * torch.fft.rfft2(b).conj()) @ basis.T
    return products.amax((1, 2)) / (a.norm(dim=(1, 2)) * b.norm(dim=(1, 2)))


def camera_move(before: Tensor, after: Tensor) -> Tensor:
    """[videos, 2]: the shift that best explains how the phases of the coarse waves have turned."""
    cross = (torch.fft.rfft2(after) * torch.fft.rfft2(before).conj()).sum(1)
    waves = torch.stack(torch.broadcast_tensors(*frequencies(cross.device)), -1)
    coarse = waves.norm(dim=-1) <= COARSE
    k, cross = 2 * math.pi * waves[coarse], cross[:, coarse]
    weighted = (cross.abs() + 1e-9)[:, None] * k.T
    return torch.linalg.solve(weighted @ k, weighted @ cross.angle()[..., None])[..., 0]

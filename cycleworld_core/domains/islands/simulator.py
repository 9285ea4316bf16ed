"""Random maps on a torus, and a camera's flight over them. Lengths are map widths; x points east and y south.

A map is two smooth fields on a grid, [..., 2, SIDE, SIDE]: height above the sea, and moisture. Each varies by about 1.
"""

import math
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

SIDE, FIELDS = 32, 2
FINEST = 12.1  # waves across the map
SPEED = 0.11  # per second
FPS, CHUNK = 16, 12  # pictures
HEADINGS = {"north": (0.0, -1.0), "south": (0.0, 1.0), "east": (1.0, 0.0), "west": (-1.0, 0.0), "hover": (0.0, 0.0)}


@dataclass(frozen=True)
class Scenery:
    height: float
    moisture: float
    grain: float
    """Waves across the map, above which the height's spectrum falls off."""


SCENERIES = {
    "islands": Scenery(-0.5, 0.3, 3.2),
    "continents": Scenery(0.0, 0.0, 1.4),
    "lakes": Scenery(0.6, 0.7, 3.2),
    "desert": Scenery(0.4, -1.0, 1.8),
}
MOISTURE_GRAIN = 2.0


@cache
def frequencies(device: torch.device) -> tuple[Tensor, Tensor]:
    """Waves across the map, eastwards and southwards, for each entry of a field's real Fourier transform."""
    with torch.inference_mode(False):
        return torch.fft.rfftfreq(SIDE, 1 / SIDE).to(device), torch.fft.fftfreq(SIDE, 1 / SIDE).to(device)[:, None]


@cache
def _recipes(device: torch.device) -> tuple[Tensor, Tensor]:
    """For each scenery and field: its mean, and the filter that turns white noise into it."""
    waves = torch.hypot(*frequencies(torch.device("cpu")))
    grains = torch.tensor([(s.grain, MOISTURE_GRAIN) for s in SCENERIES.values()])[..., None, None]
    spectrum = ((waves > 0) & (waves <= FINEST)) / (1 + (waves / grains) ** 2) ** 0.75
    deviation = torch.fft.irfft2(spectrum).square().sum((-2, -1), keepdim=True).sqrt()
    means = torch.tensor([(s.height, s.moisture) for s in SCENERIES.values()])[..., None, None]
    return means.to(device), (spectrum / deviation).to(device)


def make_maps(scenery: Tensor, noise: Tensor) -> Tensor:
    """From indices into SCENERIES [maps] and white noise [maps, FIELDS, SIDE, SIDE]."""
    means, filters = _recipes(noise.device)
    return means[scenery] + torch.fft.irfft2(torch.fft.rfft2(noise) * filters[scenery])


def smoothed(fields: Tensor) -> Tensor:
    """Without detail finer than any map has."""
    return torch.fft.irfft2(torch.fft.rfft2(fields) * (torch.hypot(*frequencies(fields.device)) <= FINEST))


def movable(fields: Tensor) -> Tensor:
    """Without the waves that alternate from cell to cell, which the grid cannot shift by part of a cell."""
    east, south = frequencies(fields.device)
    return torch.fft.irfft2(torch.fft.rfft2(fields) * (torch.maximum(east, south.abs()) < SIDE / 2))


def flight(headings: Tensor) -> Tensor:
    """The camera's position in each picture [maps, pictures, 2], from each chunk's heading [maps, chunks, 2]."""
    return (headings * (SPEED / FPS)).repeat_interleave(CHUNK, 1).cumsum(1)


def seen_from(maps: Tensor, positions: Tensor) -> Tensor:
    """Each map [maps, FIELDS, SIDE, SIDE] from its positions [maps, pictures, 2]. The shift is exact."""
    east, south = frequencies(maps.device)
    x, y = (positions % 1).to(maps)[..., None, None, None].unbind(2)
    angle = 2 * math.pi * (east * x + south * y)
    return torch.fft.irfft2(torch.fft.rfft2(maps)[:, None] * torch.complex(angle.cos(), angle.sin()))

"""The codec of `islands`: a fixed way to paint a map's fields, and to read them back from the picture.

A latent frame holds four pictures, each as its two fields. Nothing is learned, and no picture depends on another.
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from cycleworld_core.domains.islands import palette
from cycleworld_core.domains.islands.simulator import FIELDS, SIDE
from cycleworld_core.domains.islands.sketch import map_from_sketch
from cycleworld_core.models.codec import Size, VideoCodec

PICTURES = 4  # per latent frame
RELIEF = 1 / 28  # turns the height's gradient, per map width, into the palette's slope
READ_SIDE = 128  # Pictures are read at this size.
CACHED_PIXELS = 384 * 384  # are painted at a time on a CPU, since more would not fit its cache
OURS = 0.1  # A picture that the fields read from it repaint this closely is one of this world's own.
PLAIN = 3 / 255


def to_latents(maps: Tensor) -> Tensor:
    """[batch, pictures, FIELDS, SIDE, SIDE] to latents."""
    return rearrange(maps, "b (f p) c y x -> b f (p c) y x", p=PICTURES)


def to_maps(latents: Tensor) -> Tensor:
    return rearrange(latents, "b f (p c) y x -> b (f p) c y x", p=PICTURES)


@dataclass(frozen=True)
class MapCodecConfig:
    pass


class MapCodec(VideoCodec):
    size_step = 2
    separable_pictures = PICTURES
    periodic = True

    def __init__(self, config: MapCodecConfig) -> None:
        super().__init__()
        self.config = config

    def latent_shape(self, size: Size) -> tuple[int, int, int]:
        return PICTURES * FIELDS, SIDE, SIDE

    def encode(self, pictures: Tensor) -> Tensor:
        return to_latents(
            torch.stack([read(picture, refits=2) for picture in pictures.flatten(0, 1)]).unflatten(
                0, pictures.shape[:2]
            )
        )

    def encode_start(self, pictures: Tensor) -> Tensor:
        """One of this world's own pictures is read back. Any other is a sketch, and its last picture is held."""
        size, last = (pictures.shape[-1], pictures.shape[-2]), pictures[:, -1]
        repainted = paint(torch.stack([read(picture) for picture in last]), size).movedim(-1, -3) / 255
        ground = last.flatten(2).median(2).values[..., None, None]
        plain = ((last - ground).abs().amax(1) < PLAIN).float().mean() > 0.25  # No map has that much of one colour.
        if (repainted - last).abs().mean() < OURS and not plain:
            return self.encode(pictures)
        maps = torch.stack([map_from_sketch(picture.cpu()) for picture in last]).to(pictures.device)
        return to_latents(maps[:, None].expand(-1, pictures.shape[1], -1, -1, -1))

    def decode(self, latents: Tensor, size: Size, state: dict[str, Any]) -> Tensor:
        return self.frames(latents, size, state).movedim(-1, -3) / 255

    def frames(self, latents: Tensor, size: Size, state: dict[str, Any]) -> Tensor:
        return paint(to_maps(latents).flatten(0, 1), size).unflatten(0, (len(latents), -1))


def paint(maps: Tensor, size: Size) -> Tensor:
    """Maps [n, FIELDS, SIDE, SIDE] to uint8 pictures [n, height, width, 3], lit from the north-west."""
    maps, device = maps.float(), maps.device
    across, down, gradient = enlargement(size[0], device).T, enlargement(size[1], device), _derivative(device)
    slope = RELIEF * (gradient @ maps[:, :1] + maps[:, :1] @ gradient.T)
    levels, reach = maps.new_tensor([palette.LEVELS, palette.REACH])[..., None, None]
    places = (torch.cat([maps, slope], 1) / reach + 1) * (levels / 2)  # in the palette, still on the coarse grid
    out = maps.new_empty(len(maps), size[1], size[0], 3, dtype=torch.uint8)
    together = max(1, CACHED_PIXELS // math.prod(size)) if device.type == "cpu" else len(maps)
    for pictures, coarse in zip(out.split(together), places.split(together), strict=True):
        fine = (down @ (coarse @ across)).unbind(1)
        height, moisture, light = (x.clamp_(0, n - 1).floor_() for x, n in zip(fine, palette.LEVELS, strict=True))
        index = light.add_(moisture.add_(height, alpha=palette.LEVELS[1]), alpha=palette.LEVELS[2]).int().flatten()
        rgba = _packed(device).index_select(0, index).view(torch.uint8).view(*pictures.shape[:3], 4)
        for channel in range(3):
            pictures[..., channel] = rgba[..., channel]
    return out


def read(picture: Tensor, refits: int = 0) -> Tensor:
    """The map in a picture [3, height, width]: a least-squares fit, each pixel weighted by what it tells.

    refits: times to fit again without the pixels that disagree, as a compressed video's do along the coasts.
    """
    picture = F.interpolate(picture[None], (READ_SIDE, READ_SIDE), mode="nearest-exact")[0]
    cell = (picture.clamp(0, 1) * 255).round().long() // palette.CELL
    mean, weight = (table[:, *cell] for table in palette.readings(picture.device))
    basis = enlargement(READ_SIDE, picture.device)
    fields = _fit(basis, mean, weight)
    for _ in range(refits):
        fields = _fit(basis, mean, 1 / (1 / weight + (mean - basis @ fields @ basis.T).square()))
    return fields


def _fit(basis: Tensor, values: Tensor, weight: Tensor) -> Tensor:
    pairs = (basis[:, :, None] * basis[:, None]).flatten(1)
    normal = rearrange(pairs.T @ weight @ pairs, "c (y v) (x u) -> c (y x) (v u)", y=SIDE, x=SIDE)
    weighted = (basis.T @ (weight * values) @ basis).view(FIELDS, -1, 1)
    return torch.cholesky_solve(weighted, torch.linalg.cholesky(normal)).view(FIELDS, SIDE, SIDE)


@lru_cache(maxsize=8)
def enlargement(pixels: int, device: torch.device) -> Tensor:
    """Interpolation along one axis by the Fourier series, as a [pixels, SIDE] matrix. It has no seam."""
    offset = (np.arange(pixels)[:, None] + 0.5) / pixels - (np.arange(SIDE) + 0.5) / SIDE
    return _matrix(np.cos(2 * np.pi * offset[..., None] * np.fft.fftfreq(SIDE, 1 / SIDE)).mean(-1), device)


@lru_cache
def _derivative(device: torch.device) -> Tensor:
    waves = 2j * np.pi * np.fft.fftfreq(SIDE, 1 / SIDE)[:, None]
    return _matrix(np.fft.ifft(waves * np.fft.fft(np.eye(SIDE), axis=0), axis=0).real, device)


@lru_cache
def _packed(device: torch.device) -> Tensor:
    """The palette with one int32 per colour, which is fetched several times faster than three bytes."""
    return torch.from_numpy(np.pad(palette.colours().reshape(-1, 3), ((0, 0), (0, 1))).view(np.int32).ravel()).to(
        device
    )


def _matrix(values: np.ndarray, device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=torch.float32, device=device)

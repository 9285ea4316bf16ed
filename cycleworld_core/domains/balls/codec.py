"""The small autoencoder of the `balls` world.

A latent frame holds four pictures, one per channel. Each is a 2x2 mosaic of coarse maps, one per colour,
so a transformer token is one colour over four pictures and all colours share the same weights. Pictures
are coded on their own: nothing about a chunk's past can leak to the corrector.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from scipy.interpolate import CubicSpline
from torch import Tensor, nn

from cycleworld_core.domains.balls.simulator import BACKGROUND, COLOURS
from cycleworld_core.models.codec import Size, VideoCodec

PICTURES = 4  # per latent frame
LAYERS = 4  # maps per picture
MAP = 6  # side of a map
FIELD = 4 * MAP  # side of the smooth fields that the decoder predicts
SHARPNESS = 80 / 6  # turns an outline's zero crossing into an edge
CACHED_PIXELS = 256 * 256  # are painted at a time, since more would not fit the CPU's cache


def to_latents(maps: Tensor) -> Tensor:
    """[batch, pictures, layers, MAP, MAP] to latents."""
    return rearrange(maps, "b (f c) (i j) y x -> b f c (i y) (j x)", c=PICTURES, i=2)


def to_maps(latents: Tensor) -> Tensor:
    return rearrange(latents, "b f c (i y) (j x) -> b (f c) (i j) y x", i=2, j=2)


@dataclass(frozen=True)
class BallCodecConfig:
    width: int = 384


class BallCodec(VideoCodec):
    size_step = 2
    separable_pictures = PICTURES

    def __init__(self, config: BallCodecConfig) -> None:
        super().__init__()
        self.config = config
        width = config.width
        self.separate = nn.Sequential(nn.Conv2d(3, 16, 1), nn.GELU(), nn.Conv2d(16, LAYERS, 1))
        self.encoder = _mlp(FIELD**2, width, MAP**2)
        self.decoder = _mlp(MAP**2, width, 2 * FIELD**2)

    def latent_shape(self, size: Size) -> tuple[int, int, int]:
        return PICTURES, 2 * MAP, 2 * MAP

    def coordinates(self, size: Size) -> tuple[Tensor, Tensor]:
        cells = ((torch.arange(MAP) + 0.5) / MAP).repeat(2)
        return cells, cells

    def encode(self, pictures: Tensor) -> Tensor:
        coarse = F.adaptive_avg_pool2d(pictures.flatten(0, 1).cpu(), FIELD)  # MPS pools only by whole factors.
        layers = self.separate(coarse.to(pictures.device))
        return to_latents(self.encoder(layers.flatten(-2)).view(*pictures.shape[:2], LAYERS, MAP, MAP))

    def fields(self, latents: Tensor) -> Tensor:
        """Each layer's outline and brightness: [batch, pictures, layers, 2, FIELD, FIELD]."""
        return self.decoder(to_maps(latents).flatten(-2)).unflatten(-1, (2, FIELD, FIELD)).float()

    def decode(self, latents: Tensor, size: Size, state: dict[str, Any]) -> Tensor:
        return self._paint(self.fields(latents), size)

    def frames(self, latents: Tensor, size: Size, state: dict[str, Any]) -> Tensor:
        fields = self.fields(latents)
        out = fields.new_empty(*fields.shape[:2], *size[::-1], 3, dtype=torch.uint8)
        together = max(1, CACHED_PIXELS // (size[0] * size[1]))
        for pictures, field in zip(*(x.flatten(0, 1).split(together) for x in (out, fields)), strict=True):
            torch.stack(self._paint(field, size, 255, 0.5).clamp_(0, 255).byte().unbind(1), -1, out=pictures)
        return out

    def _paint(self, fields: Tensor, size: Size, gain: float = 1, offset: float = 0) -> Tensor:
        """Fields [..., layers, 2, FIELD, FIELD] to gain·pictures + offset, [..., 3, height, width]."""
        across, down, palette, background = _canvas(size, fields.device)
        outline, brightness = fields.unbind(-3)
        cover, light = (down @ (x @ across) for x in (SHARPNESS * outline + 0.5, brightness))
        layers = cover.clamp_(0, 1).mul_(light).flatten(-2)
        return (gain * palette @ layers).add_(gain * background + offset).unflatten(-1, size[::-1])


def _mlp(inputs: int, width: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, width), nn.GELU(), nn.Linear(width, width), nn.GELU(), nn.Linear(width, outputs)
    )


@lru_cache(maxsize=4)
def _canvas(size: Size, device: torch.device) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    across, down = (_enlargement(n).to(device) for n in size)
    background, colours = (torch.tensor(x, device=device).T for x in ([BACKGROUND], list(COLOURS.values())))
    return across, down.T.contiguous(), colours - background, background


def _enlargement(pixels: int) -> Tensor:
    """Cubic interpolation along one axis, as a [FIELD, pixels] matrix. It extrapolates up to the walls."""
    cells, points = ((np.arange(n) + 0.5) / n for n in (FIELD, pixels))
    return torch.tensor(CubicSpline(cells, np.eye(FIELD))(points).T.copy()).float()

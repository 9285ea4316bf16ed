"""Codecs for users' own data. Both are fitted in closed form, and code each four pictures on their own."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from einops import rearrange
from torch import Tensor

from cycleworld_core.models.codec import Codec, Size, VideoCodec

BLOCK = {"t": 4, "p": 8, "q": 8}  # pictures, rows and columns of one latent cell


@dataclass(frozen=True)
class PatchCodecConfig:
    channels: int = 16


class PatchCodec(VideoCodec):
    """The principal components of small blocks of video."""

    size_step = 0
    mean: Tensor
    basis: Tensor
    scale: Tensor

    def __init__(self, config: PatchCodecConfig) -> None:
        super().__init__()
        self.config, numbers = config, 3 * 4 * 8 * 8
        self.register_buffer("mean", torch.zeros(numbers))
        self.register_buffer("basis", torch.zeros(numbers, config.channels))
        self.register_buffer("scale", torch.ones(config.channels))

    def fit(self, clips: Iterable[Tensor]) -> None:
        count, total, products = 0, torch.zeros(()).double(), torch.zeros(()).double()
        for clip in clips:
            x = _blocks(clip).flatten(0, -2)
            count, total, products = count + len(x), total + x.sum(0).double(), products + (x.T @ x).double()
        mean = total / count
        variance, basis = torch.linalg.eigh(products / count - mean.outer(mean))
        deviation = variance.flip(0)[: self.config.channels].clamp(min=1e-8).sqrt()
        # Half whitened: faint components stay fainter, so the generator attends first to what shows.
        scale = deviation.sqrt() * deviation.mean().sqrt()
        self.mean, self.basis, self.scale = mean.float(), basis.flip(1)[:, : len(scale)].float(), scale.float()

    def latent_shape(self, size: Size) -> tuple[int, int, int]:
        return self.config.channels, size[1] // 8, size[0] // 8

    def encode(self, pictures: Tensor) -> Tensor:
        return ((_blocks(pictures) - self.mean) @ self.basis / self.scale).movedim(-1, 2)

    def decode(self, latents: Tensor, size: Size, state: dict[str, Any]) -> Tensor:
        blocks = (latents.movedim(2, -1) * self.scale) @ self.basis.T + self.mean
        return rearrange(blocks, "b f h w (t c p q) -> b (f t) c (h p) (w q)", **BLOCK)


def _blocks(pictures: Tensor) -> Tensor:
    return rearrange(pictures, "b (f t) c (h p) (w q) -> b f h w (t c p q)", **BLOCK)


@dataclass(frozen=True)
class StateCodecConfig:
    mean: tuple[float, ...]
    deviation: tuple[float, ...]


class StateCodec(Codec):
    """Standardises states [batch, time, features], in float64 so that large offsets lose no digits."""

    size_step = 0
    separable_pictures = 4

    def __init__(self, config: StateCodecConfig) -> None:
        super().__init__()
        self.config = config

    def latent_shape(self, size: Size) -> tuple[int, int, int]:
        return self.pictures_per_frame * len(self.config.mean), 1, 1

    def encode(self, pictures: Tensor) -> Tensor:
        mean, deviation = torch.tensor([self.config.mean, self.config.deviation], dtype=torch.float64)
        standard = (pictures.cpu() - mean) / deviation.where(deviation > 0, 1)
        return rearrange(standard.float(), "b (f t) c -> b f (t c) 1 1", t=self.pictures_per_frame)

    def decode(self, latents: Tensor, size: Size, state: dict[str, Any]) -> Tensor:
        mean, deviation = torch.tensor([self.config.mean, self.config.deviation], dtype=torch.float64)
        return rearrange(latents.cpu(), "b f (t c) 1 1 -> b (f t) c", t=self.pictures_per_frame) * deviation + mean

    frames = decode

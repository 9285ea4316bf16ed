"""Codecs for users' own data. All are fitted in closed form, and code each four pictures on their own."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from einops import rearrange
from torch import Tensor

from cycleworld_core.errors import require
from cycleworld_core.models.codec import Codec, Size, VideoCodec

BLOCK = {"t": 4, "p": 8, "q": 8}  # pictures, rows and columns of one latent cell
SAMPLE_PICTURES, SAMPLE_NUMBERS = 8192, 2**26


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
        scale = _half_whitening(variance.flip(0)[: self.config.channels])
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


def _half_whitening(variance: Tensor) -> Tensor:
    """What to divide each component by. Faint ones stay fainter, so the generator attends first to what shows."""
    deviation = variance.clamp(min=1e-8).sqrt()
    return deviation.sqrt() * deviation.mean().sqrt()


@dataclass(frozen=True)
class PictureCodecConfig:
    components: int
    size: Size


class PictureCodec(VideoCodec):
    """The principal components of whole pictures: a compact state, where a fixed camera sees few things move."""

    size_step = 0
    separable_pictures = 4
    mean: Tensor
    basis: Tensor
    scale: Tensor

    def __init__(self, config: PictureCodecConfig) -> None:
        super().__init__()
        self.config, numbers = config, 3 * config.size[0] * config.size[1]
        self.register_buffer("mean", torch.zeros(numbers))
        self.register_buffer("basis", torch.zeros(numbers, config.components))
        self.register_buffer("scale", torch.ones(config.components))

    def fit(self, clips: Iterable[Tensor]) -> None:
        """On every second, fourth or further picture, so that memory is bounded."""
        sample, stride, components = list[Tensor](), 1, self.config.components
        most = max(2 * components, min(SAMPLE_PICTURES, SAMPLE_NUMBERS // len(self.mean)))
        for n, picture in enumerate(picture for clip in clips for picture in clip.flatten(0, 1)):
            if n % stride == 0:
                sample.append(picture.flatten().clone())
            if len(sample) > most:
                sample, stride = sample[::2], 2 * stride
        require(
            components < min(len(sample), len(self.mean)),
            f"{len(sample)} pictures of this size have fewer than {components} components. Choose a smaller codec.",
        )
        x = torch.stack(sample)
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            _, singular, basis = torch.pca_lowrank(x, min(2 * components, *x.shape), niter=4)
        self.mean, self.basis = x.mean(0), basis[:, :components].contiguous()
        self.scale = _half_whitening(singular[:components].square() / len(x))

    def latent_shape(self, size: Size) -> tuple[int, int, int]:
        return self.pictures_per_frame * self.config.components, 1, 1

    def encode(self, pictures: Tensor) -> Tensor:
        components = (pictures.flatten(2) - self.mean) @ self.basis / self.scale
        return rearrange(components, "b (f t) c -> b f (t c) 1 1", t=self.pictures_per_frame)

    def decode(self, latents: Tensor, size: Size, state: dict[str, Any]) -> Tensor:
        components = rearrange(latents, "b f (t c) 1 1 -> b (f t) c", t=self.pictures_per_frame)
        return ((components * self.scale) @ self.basis.T + self.mean).unflatten(2, (3, size[1], size[0]))


@dataclass(frozen=True)
class StateCodecConfig:
    mean: tuple[float, ...]
    deviation: tuple[float, ...]
    names: tuple[str, ...] = ()
    """Of the features, if they came from a table with a header."""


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

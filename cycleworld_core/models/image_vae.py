"""A diffusers AutoencoderKL as a codec. It codes each picture alone, and a latent frame stacks four."""

from dataclasses import dataclass, field
from typing import Any

import torch
from diffusers import AutoencoderKL
from einops import rearrange
from torch import Tensor

from cycleworld_core.models.codec import Size, VideoCodec

AT_ONCE = 4  # pictures, which bounds the memory


@dataclass(frozen=True)
class ImageVaeConfig:
    vae: dict[str, Any] = field(default_factory=dict)
    """The configuration of diffusers' AutoencoderKL."""


class ImageVae(VideoCodec):
    size_step = 0
    separable_pictures = 4

    def __init__(self, config: ImageVaeConfig) -> None:
        super().__init__()
        self.config = config
        self.vae: Any = AutoencoderKL.from_config(config.vae)
        self.shift, self.scale = self.vae.config.shift_factor or 0.0, self.vae.config.scaling_factor

    def latent_shape(self, size: Size) -> tuple[int, int, int]:
        cell = 2 ** (len(self.vae.config.block_out_channels) - 1)
        return self.pictures_per_frame * self.vae.config.latent_channels, size[1] // cell, size[0] // cell

    def encode(self, pictures: Tensor) -> Tensor:
        groups = (2 * pictures - 1).flatten(0, 1).to(self.vae.dtype).split(AT_ONCE)
        latents = (torch.cat([self.vae.encode(x).latent_dist.mode() for x in groups]) - self.shift) * self.scale
        return rearrange(latents.float(), "(b f t) c h w -> b f (t c) h w", b=len(pictures), t=self.pictures_per_frame)

    def decode(self, latents: Tensor, size: Size, state: dict[str, Any]) -> Tensor:
        each = rearrange(latents, "b f (t c) h w -> (b f t) c h w", t=self.pictures_per_frame)
        groups = (each / self.scale + self.shift).to(self.vae.dtype).split(AT_ONCE)
        pictures = torch.cat([self.vae.decode(x).sample for x in groups]).float().clamp(-1, 1)
        return (pictures.unflatten(0, (len(latents), -1)) + 1) / 2

"""The full Wan VAE, decoding as a stream."""

from dataclasses import dataclass, field
from typing import Any

import torch
from diffusers import AutoencoderKLWan
from torch import Tensor

from cycleworld_core.models.codec import Size, VideoCodec


@dataclass(frozen=True)
class WanVaeConfig:
    vae: dict[str, Any] = field(default_factory=dict)
    """The configuration of diffusers' AutoencoderKLWan."""


class WanVae(VideoCodec):
    lone_first_picture = remembers = True

    def __init__(self, config: WanVaeConfig) -> None:
        super().__init__()
        self.config = config
        self.vae: Any = AutoencoderKLWan.from_config(config.vae)

    def latent_shape(self, size: Size) -> tuple[int, int, int]:
        return self.vae.config.z_dim, size[1] // 8, size[0] // 8

    def encode(self, pictures: Tensor) -> Tensor:
        latents = self.vae.encode((2 * pictures - 1).transpose(1, 2).to(self.vae.dtype)).latent_dist.mode()
        mean, deviation = self._statistics(pictures)
        return (latents.transpose(1, 2) - mean) / deviation

    def decode(self, latents: Tensor, size: Size, state: dict[str, Any]) -> Tensor:
        """diffusers' own `decode` forgets its cache at every call, so this drives its decoder directly."""
        vae, (mean, deviation) = self.vae, self._statistics(latents)
        pictures = []
        for frame in vae.post_quant_conv((latents * deviation + mean).transpose(1, 2).to(vae.dtype)).split(1, 2):
            first = "cache" not in state
            cache = state.setdefault("cache", [None] * vae._cached_conv_counts["decoder"])
            pictures.append(vae.decoder(frame, feat_cache=cache, feat_idx=[0], first_chunk=first))
        return (torch.cat(pictures, 2).transpose(1, 2).float().clamp(-1, 1) + 1) / 2

    def _statistics(self, like: Tensor) -> tuple[Tensor, ...]:
        return like.new_tensor([self.vae.config.latents_mean, self.vae.config.latents_std])[..., None, None].unbind()

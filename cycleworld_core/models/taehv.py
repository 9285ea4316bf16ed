"""TAEHV, Ollin Boer Bohan's tiny autoencoder for Wan2.1 latents, with its parameter names.

Layers act on single frames [batch · frames, channels, height, width].
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from cycleworld_core.models.codec import Size, VideoCodec


def _conv(inputs: int, outputs: int, stride: int = 1, bias: bool = True) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, stride, 1, bias=bias)


class Memory(nn.Module):
    """A residual block that also sees its input of the frame before."""

    def __init__(self, n: int) -> None:
        super().__init__()
        self.conv = nn.Sequential(_conv(2 * n, n), nn.ReLU(True), _conv(n, n), nn.ReLU(True), _conv(n, n))

    def forward(self, x: Tensor, before: Tensor) -> Tensor:
        return self.conv(torch.cat([x, before], 1)).add_(x).relu_()


class Grow(nn.Module):
    """Turns each frame into several, and doubles their size.

    TAEHV enlarges first. A 1x1 convolution gives the same either way, and before enlarging it is a quarter of the work.
    """

    def __init__(self, n: int, frames: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(n, n * frames, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        frames = rearrange(self.conv(x), "t (n c) h w -> (t n) h w c", c=x.shape[1])
        return F.interpolate(frames.permute(0, 3, 1, 2), scale_factor=2)


class Pool(nn.Module):
    def __init__(self, n: int, frames: int) -> None:
        super().__init__()
        self.conv, self.frames = nn.Conv2d(n * frames, n, 1, bias=False), frames

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(rearrange(x, "(t n) c h w -> t (n c) h w", n=self.frames))


@dataclass(frozen=True)
class TaehvConfig:
    channels: int = 16


class Taehv(VideoCodec):
    lone_first_picture = remembers = True

    def __init__(self, config: TaehvConfig) -> None:
        super().__init__()
        self.config = config
        self.encoder = nn.Sequential(_conv(3, 64), nn.ReLU(True))
        for frames in (2, 2, 1):
            self.encoder.extend([Pool(64, frames), _conv(64, 64, 2, bias=False), *(Memory(64) for _ in range(3))])
        self.encoder.append(_conv(64, config.channels))
        # Identity stands for layers without weights that are computed elsewhere, and keeps the published numbering.
        self.decoder = nn.Sequential(nn.Identity(), _conv(config.channels, 256), nn.ReLU(True))
        for n, after, frames in ((256, 128, 1), (128, 64, 2), (64, 64, 2)):
            self.decoder.extend([Memory(n) for _ in range(3)])
            self.decoder.extend([nn.Identity(), Grow(n, frames), _conv(n, after, bias=False)])
        self.decoder.extend([nn.ReLU(True), _conv(64, 3)])

    def trimmed(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """Published files may hold Grow weights with spare rows. The last ones count."""
        rows = {f"{n}.conv.weight": m.conv.out_channels for n, m in self.named_modules() if isinstance(m, Grow)}
        return {key: x[-rows.get(key, 0) :] for key, x in state.items()}

    def latent_shape(self, size: Size) -> tuple[int, int, int]:
        return self.config.channels, size[1] // 8, size[0] // 8

    def encode(self, pictures: Tensor) -> Tensor:
        padding = pictures[:, -1:].expand(-1, -pictures.shape[1] % 4, -1, -1, -1)
        return self._run(self.encoder, torch.cat([pictures, padding], 1), {}).float()

    def decode(self, latents: Tensor, size: Size, state: dict[str, Any]) -> Tensor:
        skip = 0 if state else 3
        return self._run(self.decoder, 3 * torch.tanh(latents / 3), state)[:, skip:].clamp(0, 1)

    def _run(self, layers: nn.Sequential, x: Tensor, state: dict[str, Any]) -> Tensor:
        batch, x = len(x), x.flatten(0, 1).to(next(self.parameters()).dtype)
        for name, layer in layers.named_children():
            x = x.contiguous(memory_format=torch.channels_last)  # the layout that convolutions are fastest in
            if isinstance(layer, Memory):
                frames = rearrange(x, "(b t) c h w -> b t h w c", b=batch)
                last = state[name] if name in state else torch.zeros_like(frames[:, :1])
                state[name] = frames[:, -1:].clone()
                x = layer(x, rearrange(torch.cat([last, frames[:, :-1]], 1), "b t h w c -> (b t) c h w"))
            else:
                x = layer(x)
        return x.unflatten(0, (batch, -1))

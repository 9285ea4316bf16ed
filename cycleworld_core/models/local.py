"""The local corrector's network: one small step back in time, taken as often as each picture needs."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from einops import rearrange, repeat
from torch import Tensor, nn


@dataclass(frozen=True)
class LocalConfig:
    channels: int
    """Of a latent frame."""
    pictures: int = 1
    """How many pictures a frame's channels split into. 1 where the codec mixes them, as Wan's does."""
    text_dim: int = 0
    """Leading columns of the embedding that it reads as the prompt."""
    action_dim: int = 0
    """Columns for the action of each picture. Those of a whole chunk end the embedding."""
    width: int = 64
    depth: int = 2
    """Residual layers of the ConvNet. With 0 there is none."""
    kernel: int = 3
    periodic: tuple[int, int] | None = None
    """Height and width of latents that wrap round at their edges. They also get a convolution over the whole frame."""


class LocalNetwork(nn.Module):
    """Untrained, it is the identity. It treats each picture alone, and so ignores no direction of the chunk."""

    def __init__(self, config: LocalConfig) -> None:
        super().__init__()
        self.config = c = config
        channels, conditions = c.channels // c.pictures, 1 + c.text_dim + c.action_dim
        if c.periodic:
            height, width = c.periodic
            self.phase = nn.Parameter(torch.zeros(conditions, channels, height, width // 2 + 1))
        if c.depth:

            def conv(inputs: int, outputs: int) -> nn.Conv2d:
                mode = "circular" if c.periodic else "zeros"
                return nn.Conv2d(inputs, outputs, c.kernel, padding=c.kernel // 2, padding_mode=mode)  # type: ignore[arg-type]

            self.first, self.last = conv(channels, c.width), conv(c.width, channels)
            self.layers = nn.ModuleList(conv(c.width, c.width) for _ in range(c.depth))
            self.modulation = nn.Linear(conditions, 2 * c.depth * c.width)
            for p in self.last.parameters():
                nn.init.zeros_(p)

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        """Each picture of x [batch, frames, channels, height, width], taken back to just before the first."""
        c = self.config
        pictures = rearrange(x.float(), "b f (p c) h w -> b (f p) c h w", p=c.pictures)
        conditions = self._conditions(embedding.to(pictures), pictures.shape[1])
        if c.periodic:
            pictures = self._transport(pictures, conditions)
        if c.depth:
            rewound = pictures[:, :0]
            for i in reversed(range(pictures.shape[1])):  # Picture i joins the later ones, and all step back.
                rewound = self._step(torch.cat([pictures[:, i : i + 1], rewound], 1), conditions[:, i])
            pictures = rewound
        return rearrange(pictures, "b (f p) c h w -> b f (p c) h w", p=c.pictures)

    def last_picture(self, chunk: Tensor) -> Tensor:
        """A chunk's last picture in the place of each of its pictures."""
        frames, p = chunk.shape[1], self.config.pictures
        return repeat(chunk[:, -1, -self.config.channels // p :], "b c h w -> b f (p c) h w", f=frames, p=p)

    def _conditions(self, embedding: Tensor, pictures: int) -> Tensor:
        """[batch, pictures, a constant, the prompt and the action that led to that picture]."""
        c, summed = self.config, embedding.sum(1)
        prompt = F.pad(summed[:, : c.text_dim], (1, 0), value=1.0)
        actions = summed[:, summed.shape[1] - pictures * c.action_dim :].unflatten(1, (pictures, c.action_dim))
        return torch.cat([prompt[:, None].expand(-1, pictures, -1), actions], -1)

    def _transport(self, pictures: Tensor, conditions: Tensor) -> Tensor:
        """A circular convolution that turns the phase of each frequency by a learned angle per step.

        It preserves lengths. That matters, since the cycle amplifies whatever R shrinks.
        """
        with torch.autocast(pictures.device.type, enabled=False):
            angle = (conditions.cumsum(1) @ self.phase.flatten(1).float()).unflatten(-1, self.phase.shape[1:])
            turned = torch.fft.rfft2(pictures) * torch.complex(angle.cos(), angle.sin())
            return torch.fft.irfft2(turned, pictures.shape[-2:])

    def _step(self, pictures: Tensor, condition: Tensor) -> Tensor:
        """One step back of the residual ConvNet."""
        weight = self.first.weight
        modulation = self.modulation(condition.to(weight.dtype)).repeat_interleave(pictures.shape[1], 0)
        shifts, gains = modulation.view(len(modulation), 2, self.config.depth, -1, 1, 1).unbind(1)
        h = self.first(pictures.flatten(0, 1).to(weight.dtype))
        for layer, shift, gain in zip(self.layers, shifts.unbind(1), gains.unbind(1), strict=True):
            h = h + layer(F.silu(h * (1 + gain) + shift))
        return pictures + self.last(h).view_as(pictures)

"""The local corrector's network: one small step back in time, taken as often as each picture needs."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from einops import rearrange, reduce, repeat
from torch import Tensor, nn


@dataclass(frozen=True)
class LocalConfig:
    channels: int
    """Of a latent frame."""
    pictures: int = 1
    """How many pictures a frame's channels split into. 1 where the codec mixes them, as Wan's does.

    Where one picture does not show the motion, two count as one here, and are taken back together.
    """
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
    patch: int = 1
    """The ConvNet takes a square of this many cells a side as one place."""


def step_conditions(embedding: Tensor, steps: int, text_dim: int, action_dim: int) -> Tensor:
    """[batch, steps of a chunk, a constant, the prompt and the actions of that step]."""
    summed = embedding.sum(1)
    prompt = F.pad(summed[:, :text_dim], (1, 0), value=1.0)
    actions = summed[:, summed.shape[1] - steps * action_dim :].unflatten(1, (steps, action_dim))
    return torch.cat([prompt[:, None].expand(-1, steps, -1), actions], -1)


class Neighbours(nn.Linear):
    """A convolution of [batch, pictures, height, width, channels]. Its weight is a matrix, so Muon can train it."""

    def __init__(self, inputs: int, outputs: int, config: LocalConfig) -> None:
        super().__init__(inputs * config.kernel**2, outputs)
        self.kernel, self.periodic = config.kernel, config.periodic

    def forward(self, x: Tensor) -> Tensor:
        if self.kernel == 1:
            return super().forward(x)
        planes = rearrange(x, "b p h w c -> (b p) c h w")
        padded = F.pad(planes, [self.kernel // 2] * 4, "circular" if self.periodic else "constant")
        y = F.conv2d(padded, self.weight.unflatten(1, (-1, self.kernel, self.kernel)), self.bias)
        return rearrange(y, "(b p) c h w -> b p h w c", b=len(x))


class Gated(nn.Module):
    """Motion is made of products, such as a speed times a slope. The gate is bounded, so repeated steps stay finite."""

    def __init__(self, config: LocalConfig) -> None:
        super().__init__()
        self.gate, self.value = nn.Linear(config.width, config.width), Neighbours(config.width, config.width, config)

    def forward(self, h: Tensor) -> Tensor:
        return self.gate(h).tanh() * self.value(h)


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
            per_place = channels * c.patch**2
            self.first, self.last = Neighbours(per_place, c.width, c), Neighbours(c.width, per_place, c)
            self.condition = nn.Linear(conditions, c.width)
            self.blocks = nn.ModuleList(Gated(c) for _ in range(c.depth))
            for p in self.last.parameters():
                nn.init.zeros_(p)

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        """Each picture of x [batch, frames, channels, height, width], taken back to just before the first."""
        c = self.config
        pictures = rearrange(x.float(), "b f (p c) h w -> b (f p) c h w", p=c.pictures)
        conditions = self.conditions(embedding.to(pictures), pictures.shape[1])
        if c.periodic:
            pictures = self._transport(pictures, conditions.cumsum(1))
        if c.depth:
            rewound = pictures[:, :0]
            for i in reversed(range(pictures.shape[1])):  # Picture i joins the later ones, and all step back.
                rewound = self.step(torch.cat([pictures[:, i : i + 1], rewound], 1), conditions[:, i])
            pictures = rewound
        return rearrange(pictures, "b (f p) c h w -> b f (p c) h w", p=c.pictures)

    def chunk_before(self, x: Tensor, embedding: Tensor, earlier: Tensor) -> Tensor:
        """The whole chunk before x, which was made under the embedding `earlier`.

        It ends with the mean of what x's pictures predict, and steps back from there.
        """
        c, count = self.config, x.shape[1] * self.config.pictures
        last = reduce(self(x, embedding), "b f (p c) h w -> b 1 c h w", "mean", p=c.pictures)
        pictures, conditions = last.expand(-1, count, -1, -1, -1), self.conditions(earlier.to(last), count)
        if c.periodic:
            pictures = self._transport(pictures, conditions.sum(1, keepdim=True) - conditions.cumsum(1))
        if c.depth:
            for i in reversed(range(1, count)):
                pictures = torch.cat([self.step(pictures[:, :i], conditions[:, i]), pictures[:, i:]], 1)
        return rearrange(pictures, "b (f p) c h w -> b f (p c) h w", p=c.pictures)

    def step(self, pictures: Tensor, condition: Tensor) -> Tensor:
        """One step back for pictures [batch, pictures, channels, height, width], under one condition per row."""
        weight, patch = self.first.weight, self.config.patch
        h = self.first(F.pixel_unshuffle(pictures, patch).movedim(2, -1).to(weight.dtype))
        h = h + self.condition(condition.to(weight.dtype))[:, None, None, None]
        for block in self.blocks:
            h = h + block(h)
        return pictures + F.pixel_shuffle(self.last(h).movedim(-1, 2), patch)

    def last_picture(self, chunk: Tensor) -> Tensor:
        """A chunk's last picture in the place of each of its pictures."""
        frames, p = chunk.shape[1], self.config.pictures
        return repeat(chunk[:, -1, -self.config.channels // p :], "b c h w -> b f (p c) h w", f=frames, p=p)

    def conditions(self, embedding: Tensor, pictures: int) -> Tensor:
        return step_conditions(embedding, pictures, self.config.text_dim, self.config.action_dim)

    def _transport(self, pictures: Tensor, summed: Tensor) -> Tensor:
        """A circular convolution that turns the phase of each frequency by a learned angle per step.

        It preserves lengths. That matters, since the cycle amplifies whatever R shrinks.
        summed: for each picture, the sum of the conditions of its steps.
        """
        # These columns hold each wave and its conjugate. Unless the two turn opposite ways, the wave shrinks.
        own = slice(None, None, pictures.shape[-1] // 2) if pictures.shape[-1] % 2 == 0 else slice(1)
        phase, edges = self.phase.clone(), self.phase[..., own]
        phase[..., own] = (edges - edges.flip(-2).roll(1, -2)) / 2
        with torch.autocast(pictures.device.type, enabled=False):
            angle = (summed @ phase.flatten(1).float()).unflatten(-1, phase.shape[1:])
            turned = torch.fft.rfft2(pictures) * torch.complex(angle.cos(), angle.sin())
            return torch.fft.irfft2(turned, pictures.shape[-2:])

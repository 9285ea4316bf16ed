"""What the stages ask of training data. All draws come from torch's global generator, which the loop seeds."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from cycleworld_core.errors import require
from cycleworld_core.models.world import World


@dataclass(frozen=True)
class Clips:
    latents: Tensor  # [batch, chunks, chunk_frames, channels, height, width]
    text: Tensor  # [batch, chunks, length, text_dim]: the prompt that each chunk was made with
    noise: Tensor | None = None
    """Like `latents`: white noise of which an opening is a known function. It is then learned as one jump from it."""

    def flipped(self) -> "Clips":
        """The latent frames in reverse order."""
        return Clips(self.latents.flip(1, 2), self.text.flip(1))

    def to(self, device: str) -> "Clips":
        """A copy to a GPU does not wait for the work that is queued there."""
        queued = device.startswith("cuda")
        return Clips(*(x.to(device, non_blocking=queued) for x in vars(self).values() if x is not None))


class Source(Protocol):
    """Its tensors may be on the CPU or on the job's device. In a world with actions, `text` ends in their columns."""

    def clips(self, step: int, batch: int, chunks: int, steady: bool = False) -> Clips:
        """Consecutive chunks of a video. `steady` clips lie under one prompt, an opening's or not."""

    def openings(self, step: int, batch: int) -> Clips:
        """Single chunks that a video could begin with."""


class ActionSource(Source, Protocol):
    def actions(self, batch: int, chunks: int) -> Tensor:
        """[batch, chunks, pictures, size]: actions for rollouts of any length, as users would give them."""


def require_actions(world: World, source: Source | None) -> None:
    """A world that takes actions needs an `ActionSource`."""
    require(
        hasattr(source, "actions") or not world.card.actions,
        "Rollouts in this world need actions, and it has no training data to draw them from.",
    )


@dataclass(frozen=True)
class LatentDataset:
    """A fixed set of encoded videos, each with its prompt."""

    latents: Sequence[Tensor]  # each [frames, channels, height, width]
    texts: Sequence[Tensor]
    """Each [length, text_dim]; or [chunks, length, text_dim], if the stride is a chunk."""
    chunk_frames: int = 3
    stride: int = 1
    """Clips start at multiples of this many frames."""

    @cached_property
    def lengths(self) -> Tensor:
        return torch.tensor([len(x) for x in self.latents])

    def clips(self, step: int, batch: int, chunks: int, steady: bool = False) -> Clips:
        frames = chunks * self.chunk_frames
        starts = ((self.lengths - frames) // self.stride + 1).clamp(min=0)
        videos = torch.multinomial(starts.float(), batch, replacement=True).tolist()
        firsts = (self.stride * (torch.rand(batch) * starts[videos]).long()).tolist()
        latents = torch.stack([self.latents[v][f : f + frames] for v, f in zip(videos, firsts, strict=True)])
        texts = [self._text(v, f // self.chunk_frames, chunks) for v, f in zip(videos, firsts, strict=True)]
        text = pad_sequence([each.transpose(0, 1) for each in texts], batch_first=True).transpose(1, 2)
        return Clips(latents.float().unflatten(1, (chunks, -1)), text.float())

    def _text(self, video: int, first: int, chunks: int) -> Tensor:
        text = self.texts[video]
        return text[first : first + chunks] if text.ndim == 3 else text.expand(chunks, -1, -1)

    def openings(self, step: int, batch: int) -> Clips:
        return self.clips(step, batch, 1)

"""What the stages ask of training data. All draws come from torch's global generator, which the loop seeds."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor


@dataclass(frozen=True)
class Clips:
    latents: Tensor  # [batch, chunks, chunk_frames, channels, height, width]
    text: Tensor  # [batch, chunks, length, text_dim]: the prompt that each chunk was made with

    def flipped(self) -> "Clips":
        """The latent frames in reverse order."""
        return Clips(self.latents.flip(1, 2), self.text.flip(1))


class Source(Protocol):
    def clips(self, step: int, batch: int, chunks: int) -> Clips:
        """Consecutive chunks from anywhere in a video."""

    def openings(self, step: int, batch: int, chunks: int) -> Clips:
        """The first chunks of videos, each under one prompt."""

"""What every codec offers. Pictures are [batch, pictures, 3, height, width] in [0, 1]."""

from abc import ABC, abstractmethod
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from cycleworld_core.errors import require

MAX_SIDE = 2048
Size = tuple[int, int]  # width, height


class Codec(nn.Module, ABC):
    config: Any
    pictures_per_frame = 4
    separable_pictures = 1
    """A latent frame's channels split into this many equal groups, each of which codes one moment on its own."""
    periodic = False
    """Whether its latents wrap round at their edges."""
    lone_first_picture = False
    """Whether a video's first latent frame holds one picture only, as in Wan's codecs."""
    remembers = False
    """Whether decoding a chunk depends on the chunks before it."""
    size_step = 16
    """Widths and heights are multiples of this. 0 if the world has one size only."""

    @abstractmethod
    def latent_shape(self, size: Size) -> tuple[int, int, int]:
        """Channels, height and width of a latent frame."""

    @abstractmethod
    def encode(self, pictures: Tensor) -> Tensor:
        """A whole clip to latents [batch, frames, channels, height, width]."""

    @abstractmethod
    def decode(self, latents: Tensor, size: Size, state: dict[str, Any]) -> Tensor:
        """The next latents of a stream. `state` starts empty and carries whatever the codec remembers."""

    @abstractmethod
    def frames(self, latents: Tensor, size: Size, state: dict[str, Any]) -> Tensor:
        """`decode`, in the form that users get."""

    def encode_start(self, pictures: Tensor) -> Tensor:
        """`encode` for what a user brings, which may look nothing like the world."""
        return self.encode(pictures)

    def checked(self, size: Size, native: Size) -> Size:
        step = self.size_step
        require(step or tuple(size) == native, f"This world makes one size only, {native[0]}x{native[1]}.")
        whole = len(size) == 2 and all(isinstance(side, Real) and abs(side) < 10**9 for side in size)
        require(whole, f"A size is a width and a height in pixels, not {size}.")
        if step:
            nearest = [min(max(16, round(side / step) * step), MAX_SIDE) for side in size]
            require(
                list(size) == nearest,
                f"Width and height must be multiples of {step} from 16 to {MAX_SIDE}, not {size[0]}x{size[1]}. "
                f"The nearest size is {nearest[0]}x{nearest[1]}.",
            )
        return int(size[0]), int(size[1])

    def coordinates(self, size: Size) -> tuple[Tensor, Tensor]:
        """Where each latent column and row lies in the picture, from 0 to 1."""
        _, height, width = self.latent_shape(size)
        return (torch.arange(width) + 0.5) / width, (torch.arange(height) + 0.5) / height

    def picture_count(self, frames: int) -> int:
        """How many pictures a video's first `frames` latent frames hold."""
        missing = self.pictures_per_frame - 1 if self.lone_first_picture else 0
        return max(0, frames * self.pictures_per_frame - missing)


class VideoCodec(Codec):
    def frames(self, latents: Tensor, size: Size, state: dict[str, Any]) -> Tensor:
        """uint8 [batch, pictures, height, width, 3]."""
        return to_uint8(self.decode(latents, size, state))


def to_uint8(pictures: Tensor) -> Tensor:
    """[..., 3, height, width] in [0, 1] to [..., height, width, 3]."""
    return pictures.float().mul(255).add_(0.5).clamp_(0, 255).to(torch.uint8).movedim(-3, -1).contiguous()

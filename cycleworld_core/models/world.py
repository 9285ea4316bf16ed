"""Everything needed to make video."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import torch

from cycleworld_core import registry
from cycleworld_core.domain import Domain
from cycleworld_core.errors import Refusal, require_number
from cycleworld_core.models.actions import ActionSpace
from cycleworld_core.models.codec import Codec, Size, VideoCodec
from cycleworld_core.models.corrector import Corrector
from cycleworld_core.models.schedule import Sampler
from cycleworld_core.models.text import TextEncoder
from cycleworld_core.models.transformer import CausalWan


@dataclass(frozen=True)
class Card:
    """A world's description and settings."""

    name: str
    licence: str
    """Of the world and of all that it derives from."""
    description: str = ""
    size: Size = (832, 480)
    fps: float = 16.0
    sampler: Sampler = Sampler()
    examples: tuple[str, ...] = ()
    """Prompts that make a good video when played in order."""
    needs_gpu: bool = False
    """Whether it runs on CUDA unless another device is named."""
    space: str = ""
    """Names the codec and text encoder together. Worlds in one space can share a corrector."""
    domain: str = "general"
    precision: Literal["float32", "bfloat16"] = "float32"
    """Of its networks on a GPU. A CPU always takes float32."""
    actions: ActionSpace | None = None

    def __post_init__(self) -> None:
        require_number("fps", self.fps, 0.001, 10**6)
        for side in self.size:
            require_number("Each side of the size", side, 1, 10**6, whole=True)


@dataclass(frozen=True, eq=False, repr=False)
class World:
    card: Card
    text_encoder: TextEncoder
    generator: CausalWan
    codec: Codec
    corrector: Corrector | None = None
    variant: str | None = None
    hashes: Mapping[str, str] = field(default_factory=dict)
    """SHA-256 of each part's weight file."""
    variants: tuple[str, ...] = ()
    """All that are stored with it, the default first."""
    folder: Path | None = None
    """Where it was loaded from."""
    data: Path | None = None
    """Data to take as the truth, in a domain that has no simulator."""

    @property
    def domain(self) -> Domain:
        return registry.domain(self.card.domain)

    @property
    def device(self) -> torch.device:
        return self.generator.proj_out.weight.device

    @property
    def precision(self) -> str:
        return str(self.generator.proj_out.weight.dtype).removeprefix("torch.")

    @property
    def has_pictures(self) -> bool:
        """False for a world of arrays."""
        return isinstance(self.codec, VideoCodec)

    @property
    def chunk_shape(self) -> tuple[int, int, int, int]:
        return self.card.sampler.chunk_frames, *self.codec.latent_shape(self.card.size)

    @property
    def chunk_pictures(self) -> int:
        return self.card.sampler.chunk_frames * self.codec.pictures_per_frame

    @property
    def chunk_seconds(self) -> float:
        return self.chunk_pictures / self.card.fps

    def resized(self, size: Size) -> "World":
        """The same networks, making pictures of this width and height."""
        return replace(self, card=replace(self.card, size=self.codec.checked(size, self.card.size)))

    def typical_actions(self, chunks: int = 1) -> torch.Tensor | None:
        """For a video whose actions do not matter, in a world that takes them."""
        space = self.card.actions
        return space.typical.expand(chunks * self.chunk_pictures, -1) if space else None

    def need_corrector(self) -> Corrector:
        if self.corrector is None:
            raise Refusal(
                f"The world {self.card.name} has no corrector, and the cycle needs one. Fit one with "
                "`cycleworld train corrector --world WORLD --out DIR`, then pass --corrector DIR/corrector."
            )
        return self.corrector

    def __repr__(self) -> str:
        return f"World({self.card.name!r}, size={self.card.size}, device={str(self.device)!r})"

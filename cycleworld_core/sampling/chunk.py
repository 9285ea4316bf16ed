"""What one step of a rollout gives."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from cycleworld_core.cycle.guidance import Guide
from cycleworld_core.models.world import World
from cycleworld_core.sampling.disturbance import Disturbance
from cycleworld_core.sampling.prompts import Condition


@dataclass(frozen=True, eq=False)
class Chunk:
    """With a list of seeds, `frames` gains a leading batch axis and `discrepancy` is a list."""

    index: int
    start_seconds: float
    latent: Tensor = field(repr=False)
    """[batch, frames, channels, height, width], on the CPU."""
    prompts: tuple[Any, ...] = ()
    """One per batch row, as {text: weight} or an embedding. Empty if the chunk was given rather than generated."""
    guidance: Guide | None = None
    disturbance: Disturbance | None = None
    discrepancy: Any = None
    dropped: int = 0
    """Guidance updates that were left out because they were not finite."""
    compute_seconds: float = 0.0
    frames: NDArray[Any] = field(default_factory=lambda: np.empty(0), repr=False)
    """uint8 [pictures, height, width, 3]; in an array world, the states. Empty in a rollout's history."""
    actions: Tensor | None = field(default=None, repr=False)
    """[batch, pictures, size]: the action that led to each picture, in a world that takes them."""

    @property
    def text(self) -> str:
        """The first row's prompt, for display."""
        blend = self.prompts[0] if self.prompts else {"(given)": 1.0}
        if isinstance(blend, Tensor):
            return "(embedding)"
        return " + ".join(text if weight == 1 else f"{weight:.0%} {text}" for text, weight in blend.items())

    def embedding(self, world: World) -> Tensor:
        """Its prompts and actions, as a chunk after the opening reads them."""
        encoder = world.text_encoder
        return Condition.of(encoder, self.prompts, False, self.actions).embedding(encoder, world.card.actions)

    def _repr_html_(self) -> str | None:
        if self.frames.ndim < 4:
            return None
        pictures = np.concatenate(self.frames, -2) if self.frames.ndim == 5 else self.frames
        first, *rest = map(Image.fromarray, pictures)
        first.save(file := io.BytesIO(), "WEBP", save_all=True, append_images=rest, duration=62, quality=90)
        measure = f", discrepancy {np.mean(self.discrepancy):.4f}" if self.discrepancy is not None else ""
        source = f"data:image/webp;base64,{base64.b64encode(file.getvalue()).decode()}"
        return f'<figure><img src="{source}"><figcaption>Chunk {self.index}{measure}</figcaption></figure>'


def prompts_by_video(chunks: Sequence[Chunk]) -> list[tuple[Any, ...]]:
    """For each batch row, the prompt of every chunk. Given chunks count as made under the first prompt."""
    first = next(chunk.prompts for chunk in chunks if chunk.prompts)
    return list(zip(*(chunk.prompts or first for chunk in chunks), strict=True))

"""What every text encoder offers."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Reading:
    """How a prompt was understood. Prompts with the same `text` have the same embedding."""

    text: str
    ignored: tuple[str, ...] = ()


class TextEncoder(nn.Module, ABC):
    config: Any
    device = torch.device("cpu")
    """Where a large encoder runs. Embeddings always come back on the CPU."""
    reads_anything = False
    """Whether it takes any prompt, so that none needs checking."""

    def read(self, prompt: str, opening: bool) -> Reading:
        """Check a prompt, cheaply. `opening` says that it is for a video's first chunk."""
        return Reading(" ".join(prompt.split()))

    @abstractmethod
    def embed(self, text: str) -> Tensor:
        """The rows [length, text_dim] for the text of a reading, without padding."""

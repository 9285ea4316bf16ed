"""What every text encoder offers."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from cycleworld_core.models.stored import StoredPrompt


@dataclass(frozen=True)
class Reading:
    """How a prompt was understood. Prompts with the same `text` have the same embedding.

    `text` is itself a prompt, which reads as itself.
    """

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

    def check_switch(self, prompt: str) -> None:
        """Refuse a prompt that can open a video, and go on in it, but that cannot take over from another."""

    def encode_ahead(self, prompts: Iterable[str]) -> None:
        """Start on prompts that will be needed soon. Only a slow encoder has a use for it."""

    def recall(self, prompt: str) -> str:
        """What to read: the prompt, or if it comes from a stored run, the reading that it had there."""
        if not isinstance(prompt, StoredPrompt):
            return prompt
        return self.reading_in_format_1(str(prompt)) if prompt.reading is None else prompt.reading

    def reading_in_format_1(self, prompt: str) -> str:
        """Runs of that format hold no readings. Override this if prompts were read otherwise when they were made."""
        return prompt

    @abstractmethod
    def embed(self, text: str) -> Tensor:
        """The rows [length, text_dim] for the text of a reading, without padding."""

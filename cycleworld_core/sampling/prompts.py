"""Prompts: a text, a blend of texts with weights, or an embedding."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from cycleworld_core.errors import require
from cycleworld_core.models.actions import ActionSpace
from cycleworld_core.models.text import TextEncoder
from cycleworld_core.sampling.blend import Blend, as_blend

Prompt = str | Mapping[str, float] | Tensor


def as_rows(prompt: Prompt | Sequence[Prompt], batch: int) -> tuple[Blend | Tensor, ...]:
    """One checked prompt per batch row."""
    several = isinstance(prompt, list | tuple) or (isinstance(prompt, Tensor) and prompt.ndim == 3)
    rows = list(prompt) if several else [prompt]
    require(len(rows) in (1, batch), f"{len(rows)} prompts were given for {batch} seeds. Give one, or one per seed.")
    for row in rows:
        require(not isinstance(row, Tensor) or row.ndim == 2, "An embedding must have the shape [length, width].")
    checked = [row.detach().cpu() if isinstance(row, Tensor) else as_blend(row) for row in rows]  # type: ignore[arg-type]
    return tuple(checked * (batch // len(rows)))


@dataclass(frozen=True, eq=False)
class Condition:
    """Prompts as the text encoder read them, and any actions. A change of condition is a switch."""

    rows: Sequence[Blend | Tensor]
    actions: Tensor | None = None

    @classmethod
    def of(
        cls, encoder: TextEncoder, rows: Sequence[Blend | Tensor], opening: bool, actions: Tensor | None = None
    ) -> "Condition":
        def read(blend: Blend) -> Blend:
            merged: Blend = {}
            for prompt, weight in blend.items():
                text = encoder.read(encoder.recall(prompt), opening).text
                merged[text] = merged.get(text, 0) + weight
            return merged

        return cls([row if isinstance(row, Tensor) else read(row) for row in rows], actions)

    def changed(self, other: "Condition") -> list[bool]:
        """Which batch rows differ. With other actions, all count as changed."""
        if self.actions is not None and not (other.actions is not None and torch.equal(self.actions, other.actions)):
            return [True] * len(self.rows)
        return [
            type(a) is not type(b) or not (torch.equal(a, b) if isinstance(a, Tensor) else a == b)  # type: ignore[arg-type]
            for a, b in zip(self.rows, other.rows, strict=True)
        ]

    def embedding(self, encoder: TextEncoder, space: ActionSpace | None = None) -> Tensor:
        """[batch, length, text_dim]. Blends are linear, and shorter texts are padded with zeros as in Wan."""

        def mix(blend: Blend) -> Tensor:
            return pad_sequence([weight * encoder.embed(text).float() for text, weight in blend.items()]).sum(1)

        text = pad_sequence([row.float() if isinstance(row, Tensor) else mix(row) for row in self.rows], True)
        return space.embed(text, self.actions) if space and self.actions is not None else text

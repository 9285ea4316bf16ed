"""What a pass attends to besides itself. Keys and values are [batch, tokens, heads, head_dim]."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

KV = tuple[Tensor, Tensor]


class Past(Protocol):
    def join(self, layer: int, k: Tensor, v: Tensor) -> KV:
        """All the keys and values that the current tokens see in this layer, their own among them."""


@dataclass(frozen=True)
class Prefix:
    """The keys and values of one earlier pass. Gradients flow back into them."""

    layers: Sequence[KV]

    def join(self, layer: int, k: Tensor, v: Tensor) -> KV:
        keys, values = self.layers[layer]
        return torch.cat([keys, k], 1), torch.cat([values, v], 1)


class RollingCache:
    """A preallocated window of frames: the sink, which stays, then a ring.

    Keys are stored rotated and attention has no mask, so the ring's order does not matter and nothing is
    ever moved. The current pass works in the slot at the cursor, whose old frames have just left the
    window. What it wrote there counts only once `advance` is called.
    """

    def __init__(self, buffers: Sequence[KV], frame_tokens: int, sink_frames: int) -> None:
        self.buffers = buffers
        self.frame_tokens = frame_tokens
        self.sink = sink_frames * frame_tokens
        self.capacity = buffers[0][0].shape[1]
        self.cursor = self.filled = 0

    def join(self, layer: int, k: Tensor, v: Tensor) -> KV:
        keys, values = self.buffers[layer]
        return self._place(keys, k), self._place(values, v)

    def _place(self, buffer: Tensor, new: Tensor) -> Tensor:
        end = self.cursor + new.shape[1]
        if torch.is_grad_enabled():
            # Autograd keeps what attention read, so a later pass must not be able to overwrite it.
            return torch.cat([buffer[:, : self.cursor], new, buffer[:, end : self.filled]], 1)
        buffer[:, self.cursor : end] = new
        return buffer[:, : max(end, self.filled)]

    def advance(self, frames: int) -> None:
        """Keep the frames that the last pass wrote."""
        self.cursor += frames * self.frame_tokens
        self.filled = max(self.filled, self.cursor)
        if self.cursor == self.capacity:
            self.cursor = self.sink

    def clear(self, keep_sink: bool = False) -> None:
        self.cursor = self.filled = self.sink if keep_sink else 0

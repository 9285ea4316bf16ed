"""What a pass attends to besides itself. Keys and values are [batch, tokens, heads, head_dim]."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

KV = tuple[Tensor, Tensor]


class Past(Protocol):
    def join(self, layer: int, k: Tensor, v: Tensor) -> KV:
        """All the keys and values that the current tokens see in this layer, their own among them."""

    def extended(self, layers: Sequence[KV], frames: int) -> "Past":
        """The past with the current frames in it. `layers` is what `join` returned."""


class Prefix(NamedTuple):
    """The keys and values of earlier passes. Gradients flow back into them."""

    layers: Sequence[KV] = ()

    def join(self, layer: int, k: Tensor, v: Tensor) -> KV:
        if not self.layers:
            return k, v
        keys, values = self.layers[layer]
        return torch.cat([keys, k], 1), torch.cat([values, v], 1)

    def extended(self, layers: Sequence[KV], frames: int) -> "Prefix":
        return Prefix(layers)


class RollingCache:
    """A preallocated window of frames: the sink, which stays, then a ring.

    Keys are stored rotated and attention has no mask, so the ring's order does not matter and nothing is
    ever moved. The current pass works in the slot at the cursor, whose old frames have just left the
    window. What it wrote there counts only once `extended` is called.
    """

    def __init__(self, buffers: Sequence[KV], frame_tokens: int, sink_frames: int) -> None:
        self.buffers = buffers
        self.frame_tokens = frame_tokens
        self.sink = sink_frames * frame_tokens
        self.capacity = buffers[0][0].shape[1]
        self.cursor = self.filled = 0
        self.times: dict[float, Any] = {}
        """Embedded timesteps. Like the keys, they hold only for the weights that they were made with."""

    def join(self, layer: int, k: Tensor, v: Tensor) -> KV:
        keys, values = self.buffers[layer]
        return self._place(keys, k), self._place(values, v)

    def _place(self, buffer: Tensor, new: Tensor) -> Tensor:
        end = self.cursor + new.shape[1]
        if torch.is_grad_enabled():
            # Autograd keeps what attention read, so a later pass must not be able to overwrite it.
            return self._around(buffer, end, new)
        buffer[:, self.cursor : end] = new
        return buffer[:, : max(end, self.filled)]

    def snapshot(self, frames: int) -> Prefix:
        """A copy of what the next `frames` see, for a backward pass that runs after the cache has moved on."""
        end = self.cursor + frames * self.frame_tokens
        return Prefix([(self._around(k, end), self._around(v, end)) for k, v in self.buffers])

    def _around(self, buffer: Tensor, end: int, *middle: Tensor) -> Tensor:
        return torch.cat([buffer[:, : self.cursor], *middle, buffer[:, end : self.filled]], 1)

    def extended(self, layers: Sequence[KV], frames: int) -> "RollingCache":
        self.cursor += frames * self.frame_tokens
        self.filled = max(self.filled, self.cursor)
        if self.cursor == self.capacity:
            self.cursor = self.sink
        return self

    def clear(self, keep_sink: bool = False) -> None:
        self.cursor = self.filled = self.sink if keep_sink else 0

    def rows(self, rows: list[int]) -> list[Tensor]:
        """A copy of some batch rows, oldest frames first."""
        order = self._order()
        return [buffer[rows][:, order] for layer in self.buffers for buffer in layer]

    def restore_rows(self, rows: list[int], saved: Sequence[Tensor]) -> None:
        """Put back what `rows` gave, wherever the cursor now is."""
        index, order = torch.tensor(rows)[:, None], self._order()
        for buffer, kept in zip((buffer for layer in self.buffers for buffer in layer), saved, strict=True):
            buffer[index, order] = kept

    def _order(self) -> Tensor:
        sink = min(self.sink, self.filled)
        return torch.cat([torch.arange(*span) for span in ((0, sink), (self.cursor, self.filled), (sink, self.cursor))])

"""CUDA graphs: record a pass's kernels once, and launch them all at once from then on."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from threading import Lock
from typing import Any

import torch
from torch import Tensor

Pass = Callable[[Sequence[Tensor]], Tensor]
PATIENCE = 4  # Recording costs more than a chunk's passes save, so only what comes up again is recorded.
_RECORDING = Lock()  # A process can record only one graph at a time.
_stream = cache(torch.cuda.Stream)


class Graphs:
    """A graph repeats its kernels on the same addresses, so inputs are copied in and the result is copied out."""

    def __init__(self) -> None:
        self.inputs: dict[Hashable, list[Tensor]] = {}
        self.replays: dict[Hashable, Callable[[], Tensor]] = {}
        self.uses = Counter[Hashable]()
        self.pool: Any = None

    def run(self, key: Hashable, function: Pass, inputs: Sequence[Tensor]) -> Tensor:
        """`key` names all that the function depends on, besides its inputs and tensors that stay in place."""
        self.uses[key] += 1
        if self.uses[key] <= PATIENCE:
            return function(inputs)
        layout = tuple((x.shape, x.dtype) for x in inputs)
        if layout not in self.inputs:
            self.inputs[layout] = [torch.empty_like(x) for x in inputs]
        torch._foreach_copy_(self.inputs[layout], list(inputs))
        if (key, layout) not in self.replays:
            self.replays[key, layout] = self.record(function, self.inputs[layout])
        return self.replays[key, layout]().clone()

    def record(self, function: Pass, inputs: Sequence[Tensor]) -> Callable[[], Tensor]:
        with _RECORDING, torch.cuda.device(inputs[0].device):
            graph, stream = torch.cuda.CUDAGraph(), _stream(inputs[0].device)
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                function(inputs)  # Compiling and planning cannot be recorded, so they happen here.
            with torch.cuda.graph(graph, self.pool, stream, capture_error_mode="thread_local"):
                output = function(inputs)
        self.pool = graph.pool()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay

"""Work and memory at full size, counted on fake tensors, which have shapes but no data."""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry
from tqdm.auto import tqdm

from cycleworld_core.evaluation.profiling.modes import MODES
from cycleworld_core.models.rotary import forget_rotations
from cycleworld_core.models.transformer import TransformerConfig
from cycleworld_core.sampling.chunk import Chunk
from cycleworld_core.sampling.prompts import as_rows
from cycleworld_core.sampling.rollout import Rollout
from cycleworld_core.worlds.acceleration import GIB
from cycleworld_core.worlds.published import card_like


class Memory(TorchDispatchMode):
    """The most bytes that tensors held at once. An allocator's overhead and kernels' workspace come on top."""

    def __init__(self) -> None:
        super().__init__()
        self.live: set[int] = set()
        self.now = self.peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for storage in (x.untyped_storage() for x in tree_leaves(result) if isinstance(x, torch.Tensor)):
            if id(storage) not in self.live:
                self.live.add(id(storage))
                self.now += storage.nbytes()
                weakref.finalize(storage, self._free, id(storage), storage.nbytes())
        self.peak = max(self.peak, self.now)
        return result

    def _free(self, key: int, size: int) -> None:
        self.live.discard(key)
        self.now -= size


class Work(TorchDispatchMode):
    """Floating-point operations, by the formulas of PyTorch's counter. It has none for the CPU's attention.

    The counter itself raises when `autograd.grad` is taken with respect to a module's input, as guidance does.
    """

    flop = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op = func.overloadpacket
        if op is torch.ops.aten._local_scalar_dense and args[0].dtype == torch.bool:
            return True  # The worst case: every step is too long, so backtracking takes all its tries.
        if torch.is_inference_mode_enabled() and op is not torch.ops.prim.device:  # `linear` then arrives whole
            with self:
                if (result := func.decompose(*args, **(kwargs or {}))) is not NotImplemented:
                    return result
        result = func(*args, **(kwargs or {}))
        if op is torch.ops.aten._scaled_dot_product_flash_attention_for_cpu:
            self.flop += 4 * args[0].numel() * args[1].shape[-2]
        elif op is torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward:  # 2.5 forward passes
            self.flop += 10 * args[1].numel() * args[2].shape[-2]
        elif op in flop_registry:
            self.flop += flop_registry[op](*args, **(kwargs or {}), out_val=result)
        return result


@contextmanager
def faked() -> Iterator[Memory]:
    card_like("longlive").sampler.steps()  # needs real numbers, and remembers them
    forget_rotations()
    try:
        with FakeTensorMode(allow_non_fake_inputs=True), Memory() as memory:
            yield memory
    finally:
        forget_rotations()


def count_mode(name: str, config: TransformerConfig = TransformerConfig()) -> dict[str, float]:
    """One LongLive chunk at 832x480 with a full context. The peak also covers a switch, D and decoding."""
    mode = MODES[name]
    with faked() as memory, torch.no_grad():
        world = mode.world("longlive", torch.device("cpu"), torch.bfloat16, config)
        first, second = world.card.examples
        rollout, sampler = Rollout(world), world.card.sampler
        chunk = Chunk(0, 0.0, torch.empty(1, *world.chunk_shape), as_rows(first, 1))
        for index in range(sampler.context_frames // sampler.chunk_frames):
            rollout.prepare(first)
            rollout.commit(replace(chunk, index=index))
        rollout.reverse(chunk.prompts)  # Text is read once per prompt, not per chunk.
        with Work() as work:
            chunk = rollout.denoise(first, mode.guidance)
        with Work() as monitoring:
            rollout.measure(chunk.prompts, "monitor")(chunk.latent)
        with Work() as decoding:
            world.codec.frames(chunk.latent, world.card.size, {})
        rollout.commit(replace(chunk, dropped=0))
        rollout.prepare(second)
    chunk_flop = work.flop + (monitoring.flop if mode.monitor else 0)
    return {
        "tflop_per_chunk": round(chunk_flop / 1e12, 3),
        "tflop_discrepancy": round(monitoring.flop / 1e12, 3),
        "tflop_decoding": round(decoding.flop / 1e12, 3),
        "peak_gib": round(memory.peak / GIB, 2),
    }


def count_modes(names: Iterable[str] = MODES) -> dict[str, dict[str, float]]:
    return {name: count_mode(name) for name in tqdm(names, leave=False, unit="mode")}

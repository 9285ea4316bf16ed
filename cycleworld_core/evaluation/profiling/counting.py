"""Work and memory at full size, counted on fake tensors, which have shapes but no data."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry
from tqdm.auto import tqdm

from cycleworld_core.cycle.guidance import Guidance
from cycleworld_core.models.rotary import cached_rotation
from cycleworld_core.models.transformer import TransformerConfig
from cycleworld_core.sampling.rollout import Rollout
from cycleworld_core.worlds.acceleration import GIB, networks
from cycleworld_core.worlds.blank import blank_world
from cycleworld_core.worlds.published import card_like

MODES = {  # guidance, a light corrector, recomputed activations
    "unguided": (None, True, False),
    "fast": (Guidance(target="clean"), True, False),
    "paper": (Guidance(), False, False),
    "paper-24gb": (Guidance(), False, True),
}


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
    """Floating-point operations, by PyTorch's formulas. It has none for the CPU's attention."""

    flop = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, op = func(*args, **(kwargs or {})), func.overloadpacket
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
    cached_rotation.cache_clear()
    try:
        with FakeTensorMode(allow_non_fake_inputs=True), Memory() as memory:
            yield memory
    finally:
        cached_rotation.cache_clear()


def count_mode(mode: str, config: TransformerConfig = TransformerConfig()) -> dict[str, float]:
    """One LongLive chunk at 832x480 with a full context. The peak also covers a switch, D and decoding."""
    guidance, light, recompute = MODES[mode]
    with faked() as memory, torch.no_grad():
        world = blank_world("longlive", torch.device("cpu"), torch.bfloat16, light, config)
        for network in networks(world):
            network.recompute = recompute
        first, second = world.card.examples
        rollout, chunk = Rollout(world), Rollout(world).denoise(first, last_step=1)
        for index in range(5):
            rollout.prepare(first)
            rollout.commit(replace(chunk, index=index))
        rollout.reverse(chunk.prompts)  # Text is read once per prompt, not per chunk.
        with Work() as work:
            chunk = rollout.denoise(first, guidance)
        with Work() as monitoring:
            rollout.measure(chunk.prompts, "monitor")(chunk.latent)
        with Work() as decoding:
            world.codec.frames(chunk.latent, world.card.size, {})
        rollout.commit(replace(chunk, dropped=0))
        rollout.prepare(second)
    counters = {"tflop_per_chunk": work, "tflop_discrepancy": monitoring, "tflop_decoding": decoding}
    return {
        **{name: round(c.flop / 1e12, 3) for name, c in counters.items()},
        "peak_gib": round(memory.peak / GIB, 2),
    }


def count_modes() -> dict[str, dict[str, float]]:
    return {mode: count_mode(mode) for mode in tqdm(MODES, leave=False, unit="mode")}

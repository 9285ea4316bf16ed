"""Fitting a loaded world to its hardware."""

import logging
from collections.abc import Callable
from types import MethodType

import torch

from cycleworld_core.models.block import CausalBlock
from cycleworld_core.models.transformer import CausalWan
from cycleworld_core.models.world import World

GIB = 2**30
ROOM_FOR_TEXT_ENCODER = 70 * GIB
# The paper's guidance gets 50 GiB for a chunk of 832x480, which is 4,680 tokens in 30 blocks of width 1,536.
ROOM_PER_ACTIVATION = 50 * GIB / (4680 * 30 * 1536)
VARIANTS = 256  # of a compiled function: for each batch and length of pass, with and without gradients, for G and R
log = logging.getLogger(__name__)


def networks(world: World) -> list[CausalWan]:
    """The world's transformers: G, and R if it is one."""
    corrector = world.corrector.network if world.corrector else None
    return [world.generator, corrector] if isinstance(corrector, CausalWan) else [world.generator]


def accelerate(world: World, compile: bool = False) -> None:
    if world.device.type == "cuda":
        free, _ = torch.cuda.mem_get_info(world.device)
        if free > ROOM_FOR_TEXT_ENCODER:
            world.text_encoder.device = world.device
        for network in networks(world):
            c = network.config
            network.recompute_above = free / (ROOM_PER_ACTIVATION * c.dim * c.num_layers)
    if compile and can_compile(world.device):
        for network in networks(world):
            compile_blocks(network)


def compile_blocks(network: CausalWan, backend: str = "inductor") -> None:
    """Compile the two halves of a block, once for all blocks. PyTorch keeps the result on disk."""
    for half in (CausalBlock.project, CausalBlock.finish):
        compiled = _allowing_variants(torch.compile(half, fullgraph=True, dynamic=False, backend=backend))
        for block in network.blocks:
            setattr(block, half.__name__, MethodType(compiled, block))
    network.compiled = True


def _allowing_variants(compiled: Callable[..., object]) -> Callable[..., object]:
    """PyTorch keeps its limit per thread, so it is raised in whichever thread calls."""

    def call(*arguments: object) -> object:
        torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, VARIANTS)
        return compiled(*arguments)

    return call


def can_compile(device: torch.device) -> bool:
    try:
        torch.compile(lambda x: x + 1)(torch.zeros(1, device=device))
    except Exception as error:  # Each back end fails in its own way.
        log.warning("Running without compilation, which is not available here: %s", str(error).partition("\n")[0])
        return False
    return True

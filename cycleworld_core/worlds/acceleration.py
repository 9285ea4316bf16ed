"""Fitting a loaded world to its hardware."""

import logging
import math
import warnings
from functools import partial
from types import MethodType

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from cycleworld_core.models.block import CausalBlock, attend
from cycleworld_core.models.transformer import CausalWan
from cycleworld_core.models.world import World

GIB = 2**30
ROOM_FOR_TEXT_ENCODER = 70 * GIB
ROOM_FOR_ACTIVATIONS = 50 * GIB  # of the paper's guidance at 832x480
FUSED_ATTENTION = (SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION)
log = logging.getLogger(__name__)


def networks(world: World) -> list[CausalWan]:
    """The world's transformers: G, and R if it is one."""
    corrector = world.corrector.network if world.corrector else None
    return [world.generator, corrector] if isinstance(corrector, CausalWan) else [world.generator]


def accelerate(world: World, compile: bool = False) -> None:
    if world.device.type == "cuda" and world.card.needs_gpu:
        free, _ = torch.cuda.mem_get_info(world.device)
        if free > ROOM_FOR_TEXT_ENCODER:
            world.text_encoder.device = world.device
        width, height = world.card.size
        for network in networks(world):
            network.recompute = free < ROOM_FOR_ACTIVATIONS * width * height / (832 * 480)
    for network in networks(world):
        network.fuse()
    if compile and can_compile(world.device):
        for network in networks(world):
            compile_blocks(network)
    if compile and world.device.type == "cuda":
        world.generator.graphed = True
        choose_attention(world)


def choose_attention(world: World) -> list[SDPBackend]:
    """Time each back end on a full context, and have the blocks try the fastest first."""
    from torch.utils.benchmark import Timer

    g, (frames, _, height, width) = world.generator, world.chunk_shape
    q, k = (
        torch.ones(1, n * height * width // g.config.patch**2, g.config.num_heads, g.head_dim).to(g.proj_out.weight)
        for n in (frames, world.card.sampler.context_frames)
    )

    def seconds(backend: SDPBackend) -> float:
        try:
            with sdpa_kernel(backend), warnings.catch_warnings(action="ignore"):
                return Timer("attend(q, k, k)", globals={"attend": attend, "q": q, "k": k}).timeit(10).mean
        except RuntimeError:  # It does not support this device, type or size.
            return math.inf

    order = [*sorted(FUSED_ATTENTION, key=seconds), SDPBackend.MATH]
    for block in (block for network in networks(world) for block in network.blocks):
        block.kernels = partial(sdpa_kernel, order, set_priority=True)
    return order


def compile_blocks(network: CausalWan, backend: str = "inductor") -> None:
    """Compile the two halves of a block, once for all blocks. PyTorch keeps the result on disk."""
    # One graph per length of pass, with and without gradients, for G and for R.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 64)
    for half in (CausalBlock.project, CausalBlock.finish):
        compiled = torch.compile(half, fullgraph=True, dynamic=False, backend=backend)
        for block in network.blocks:
            setattr(block, half.__name__, MethodType(compiled, block))
    network.compiled = True


def can_compile(device: torch.device) -> bool:
    try:
        torch.compile(lambda x: x + 1)(torch.zeros(1, device=device))
    except Exception as error:  # Each back end fails in its own way.
        log.warning("Running without compilation, which is not available here: %s", str(error).partition("\n")[0])
        return False
    return True

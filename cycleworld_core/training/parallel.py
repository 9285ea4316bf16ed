"""Several processes under torchrun. Each draws its own batches; FSDP2 shards the networks."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor, distribute_tensor

from cycleworld_core.models.transformer import CausalWan


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def processes() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


@contextmanager
def process_group(device: torch.device) -> Iterator[torch.device]:
    """Join torchrun's group, if there is one, and yield this process's device."""
    if "WORLD_SIZE" not in os.environ or dist.is_initialized():
        yield device
        return
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    # The others wait while the first process saves, samples or measures.
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timedelta(hours=2))
    try:
        yield device
    finally:
        dist.destroy_process_group()


def together() -> None:
    if processes() > 1:
        dist.barrier()


def gathered(item: Any) -> list[Any]:
    """Every process's item."""
    items = [item] * processes()
    if processes() > 1:
        dist.all_gather_object(items, item)
    return items


def shard(network: CausalWan, device: torch.device, regather: bool = False) -> None:
    """Weights stay gathered through the many passes of a rollout, unless `regather` asks to save that memory."""
    mesh = init_device_mesh(device.type, (processes(),))
    modules = [*((block, ("keys", "text_keys")) for block in network.blocks), (network, ("remember", "read"))]
    for module, methods in modules:
        fully_shard(module, mesh=mesh, reshard_after_forward=regather)
        for method in methods:
            register_fsdp_forward_method(module, method)


def average_unsharded(gradients: Sequence[Tensor]) -> None:
    """FSDP averages the gradients of what it shards. This does it for the rest."""
    for gradient in gradients if processes() > 1 else ():
        if not isinstance(gradient, DTensor):
            dist.all_reduce(gradient.div_(processes()))


def whole(x: Tensor) -> Tensor:
    return (x.full_tensor() if isinstance(x, DTensor) else x).detach().cpu()


def shard_like(x: Tensor, model: Tensor) -> Tensor:
    if isinstance(model, DTensor) and x.shape == model.shape:
        return distribute_tensor(x.to(model.device), model.device_mesh, model.placements)
    return x.to(model.device)

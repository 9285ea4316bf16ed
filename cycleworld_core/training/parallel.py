"""Several processes under torchrun. Each draws its own batches; FSDP2 shards the networks."""

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor, distribute_tensor

from cycleworld_core.models.transformer import CausalWan
from cycleworld_core.processes import processes, rank


def shard(network: CausalWan, device: torch.device, regather: bool, cast: Callable[[nn.Parameter], None]) -> None:
    """Weights stay gathered through the many passes of a rollout, unless `regather` asks to save that memory.

    Each is `cast` just before it is sharded, so no process ever holds a whole copy.
    """
    mesh = init_device_mesh(device.type, (processes(),))

    def shard_group(module: nn.Module, others: set[nn.Parameter], methods: Sequence[str]) -> None:
        for p in module.parameters():
            if p not in others:
                cast(p)
        fully_shard(module, mesh=mesh, reshard_after_forward=regather, ignored_params=others)
        for method in methods:
            register_fsdp_forward_method(module, method)

    # The network itself reads every block's modulation table and part of the last block, so those belong to it.
    blocks = network.blocks[:-1]
    own = {p for block in blocks for p in block.parameters() if p is not block.scale_shift_table}
    shard_group(network, own, ("remember", "read"))
    for block in blocks:
        shard_group(block, {block.scale_shift_table}, ("text_keys",))


def average_unsharded(gradients: Sequence[Tensor]) -> None:
    """FSDP averages the gradients of what it shards. This does it for the rest."""
    for gradient in gradients if processes() > 1 else ():
        if not isinstance(gradient, DTensor):
            dist.all_reduce(gradient.div_(processes()))


def unsharded(x: Tensor) -> Tensor:
    return (x.full_tensor() if isinstance(x, DTensor) else x).detach()


def whole(x: Tensor) -> Tensor:
    """On the CPU of the first process, which writes it. The others take part, and keep nothing."""
    x = unsharded(x)
    return x.cpu() if rank() == 0 else torch.empty(0)


def shard_like(x: Tensor, model: Tensor) -> Tensor:
    if isinstance(model, DTensor) and x.shape == model.shape:
        return distribute_tensor(x.to(model.device), model.device_mesh, model.placements)
    return x.to(model.device)

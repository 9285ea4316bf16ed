"""Several processes under torchrun. Each draws its own batches; FSDP2 shards the networks."""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def whole(x: Tensor) -> Tensor:
    return (x.full_tensor() if isinstance(x, DTensor) else x).detach().cpu()


def shard_like(x: Tensor, model: Tensor) -> Tensor:
    if isinstance(model, DTensor) and x.shape == model.shape:
        return distribute_tensor(x.to(model.device), model.device_mesh, model.placements)
    return x.to(model.device)

"""Muon (Jordan et al., 2024): each matrix steps along its orthogonalised momentum."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from cycleworld_core.training.parallel import shard_like, unsharded

MOMENTUM = 0.95
QUINTIC = (3.4445, -4.7750, 2.0315)  # Five rounds of it take every singular value to near 1.


class Muon(torch.optim.Optimizer):
    """As torch's, with steps scaled to AdamW's size, but matrices of one shape go together.

    It also keeps to float32 on a CPU, where bfloat16 can be ten times slower.
    """

    def __init__(self, matrices: Sequence[Tensor], lr: float, weight_decay: float) -> None:
        super().__init__(matrices, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        by_shape = defaultdict(list)
        for p in group["params"]:
            if p.grad is not None:
                by_shape[p.shape].append(p)
        for shape, matrices in by_shape.items():
            updates = orthogonalised(torch.stack([self._nesterov(p) for p in matrices]))
            torch._foreach_mul_(matrices, 1 - group["lr"] * group["weight_decay"])
            for p, update in zip(matrices, updates, strict=True):
                p.sub_(shard_like(update, p), alpha=group["lr"] * 0.2 * max(shape) ** 0.5)

    def _nesterov(self, p: Tensor) -> Tensor:
        assert p.grad is not None
        if not self.state[p]:
            self.state[p]["momentum_buffer"] = torch.zeros_like(p)
        momentum = self.state[p]["momentum_buffer"].lerp_(p.grad, 1 - MOMENTUM)
        return unsharded(p.grad.lerp(momentum, MOMENTUM))


def orthogonalised(matrices: Tensor) -> Tensor:
    """The Newton-Schulz iteration on [batch, rows, columns]."""
    tall, (a, b, c) = matrices.shape[1] > matrices.shape[2], QUINTIC
    x = matrices.mT if tall else matrices
    x = (x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)).to(torch.bfloat16 if x.is_cuda else torch.float32)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.mT if tall else x).float().contiguous()

"""Weights in bfloat16 that keep a small update."""

import torch
from torch import Tensor


def rounded(x: Tensor, dtype: torch.dtype, seed: int = 0) -> Tensor:
    """x in `dtype`. To bfloat16 it is rounded up or down at random, with the odds that make it right on average.

    Neighbours in bfloat16 lie 0.4 to 0.8% apart. Taking the nearest would undo any update of less than half of that,
    and a LoRA's mostly are. A number that bfloat16 holds exactly is never changed.
    """
    if dtype != torch.bfloat16 or x.dtype != torch.float32:
        return x.to(dtype)
    # bfloat16 is the upper half of a float32. A random lower half carries into it as often as is due.
    carry = torch.randint(2**16, x.shape, dtype=torch.int32, generator=torch.Generator().manual_seed(seed))
    return ((x.view(torch.int32) + carry.to(x.device)) & -(2**16)).view(torch.float32).to(dtype)

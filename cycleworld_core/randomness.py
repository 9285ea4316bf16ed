"""Every random draw is keyed by what it is for, so no draw depends on which others were made."""

import hashlib
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


def seed_for(*key: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=7).digest())


def keyed_noise(shape: Sequence[int], *key: object) -> Tensor:
    """Drawn on the CPU, so that it is the same for every device."""
    state = np.random.default_rng(seed_for(*key))
    return torch.from_numpy(state.standard_normal(shape, np.float32))

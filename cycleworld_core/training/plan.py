"""The plan of a small world: the size of its network, and its sampler."""

from dataclasses import dataclass
from typing import Annotated

import torch

from cycleworld_core.errors import require
from cycleworld_core.models.schedule import Sampler, shifted
from cycleworld_core.models.transformer import TransformerConfig
from cycleworld_core.training.settings import Range, Settings

SMALL_SAMPLER = Sampler(
    opening_timesteps=tuple(round(t, 1) for t in (1000 * shifted(torch.linspace(1, 0.1, 12), 5.0)).tolist()),
    context_frames=6,
    sink_frames=0,
    fresh_context=True,
)
"""For a generator that is trained on pairs of chunks: it sees the chunk before, and takes 12 steps for an opening."""


@dataclass(frozen=True)
class Network(Settings):
    dim: Annotated[int, Range(6, 8192)] = 128
    num_heads: Annotated[int, Range(1, 128)] = 4
    ffn_dim: Annotated[int, Range(1, 32768)] = 512
    num_layers: Annotated[int, Range(1, 128)] = 5

    def config(self, channels: int, patch: int, tokens: int, text_dim: int, text_len: int) -> TransformerConfig:
        require(
            self.dim % (2 * self.num_heads) == 0 and self.dim >= 6 * self.num_heads,
            "Each head's share of the network's dim must be even, and at least 6.",
        )
        sizes = {"channels": channels, "patch": patch, "text_dim": text_dim, "text_len": text_len}
        return TransformerConfig(**vars(self), **sizes, freq_dim=64, predicts="clean", learned_positions=tokens)

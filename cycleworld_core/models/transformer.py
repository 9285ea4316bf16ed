"""The causal Wan transformer, built on diffusers' modules and keeping their parameter names.

Latents are [batch, frames, channels, height, width]. Timesteps are one number or [batch], from 0 (clean) to 1000.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from diffusers.models.transformers.transformer_wan import WanTimeTextImageEmbedding
from einops import rearrange
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from cycleworld_core.errors import require, require_number
from cycleworld_core.models.block import CausalBlock, Modulation, modulate
from cycleworld_core.models.cache import KV, Past, Prefix, RollingCache
from cycleworld_core.models.rotary import Rotation, rotation

Time = Tensor | float
SMALL = 1_000_000  # numbers in a pass's activations


@dataclass(frozen=True)
class TransformerConfig:
    """The defaults are Wan2.1 1.3B."""

    dim: int = 1536
    num_heads: int = 12
    ffn_dim: int = 8960
    num_layers: int = 30
    channels: int = 16
    patch: int = 2
    text_dim: int = 4096
    text_len: int = 512
    freq_dim: int = 256
    eps: float = 1e-6
    predicts: Literal["flow", "clean"] = "flow"
    """A narrow network has no room to carry the noise to its output, so it predicts the clean latent."""
    learned_positions: int = 0
    """Tokens per frame that get a learned embedding. Rotary positions alone cannot tell which token is which."""

    def __post_init__(self) -> None:
        sizes = ("dim", "num_heads", "ffn_dim", "num_layers", "channels", "patch", "text_dim", "text_len", "freq_dim")
        for name in sizes:
            require_number(name, getattr(self, name), 1, 10**6, whole=True)
        require_number("learned_positions", self.learned_positions, 0, 10**6, whole=True)
        require(
            self.dim % (2 * self.num_heads) == 0,
            f"dim must be a multiple of twice num_heads, and {self.dim} is not one of {2 * self.num_heads}.",
        )

    @property
    def full_size(self) -> bool:
        """Whether a pass is work for a GPU. Training and calibration then take smaller batches."""
        return self.num_layers * self.dim**2 > 10_000_000

    def light(self) -> "TransformerConfig":
        """For a light corrector: a third of the width and of the depth, where there is that much to spare."""
        head, heads = self.dim // self.num_heads, max(self.num_heads // 3, min(self.num_heads, 4))
        layers = max(self.num_layers // 3, min(self.num_layers, 3))
        return replace(
            self, dim=heads * head, num_heads=heads, ffn_dim=4 * heads * head, num_layers=layers, predicts="clean"
        )


class Text(NamedTuple):
    """A prompt as one network's cross-attention reads it."""

    layers: Sequence[KV]
    bias: Tensor | None


class Embedded(NamedTuple):
    """A timestep as the network reads it."""

    head: Modulation
    blocks: Sequence[Modulation]


class CausalWan(nn.Module):
    """It keeps nothing that is derived from its weights, so they can be trained, loaded or adapted at any time."""

    recompute = False
    """Save memory in backward passes by computing each block's activations again."""
    recompute_above = math.inf
    """A pass over more tokens than this, in all batch rows together, does so too."""
    compiled = False

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.config = c = config
        patch = (1, c.patch, c.patch)
        self.patch_embedding = nn.Conv3d(c.channels, c.dim, patch, patch)
        self.condition_embedder = WanTimeTextImageEmbedding(c.dim, c.freq_dim, 6 * c.dim, c.text_dim)
        self.blocks: Sequence[CausalBlock] = nn.ModuleList(  # type: ignore[assignment]
            CausalBlock(c.dim, c.ffn_dim, c.num_heads, c.eps) for _ in range(c.num_layers)
        )
        self.proj_out = nn.Linear(c.dim, c.channels * c.patch**2)
        self.scale_shift_table = nn.Parameter(torch.randn(1, 2, c.dim) / c.dim**0.5)
        if c.learned_positions:
            self.positions = nn.Parameter(torch.randn(c.learned_positions, c.dim) / 2)
        with torch.no_grad():  # Training from scratch starts with half-open gates and a quiet output.
            self.condition_embedder.time_proj.weight.zero_()
            self.proj_out.weight.mul_(0.1)
            for block in self.blocks:
                block.scale_shift_table[:, 2::3] += 0.5

    def forward(self, x: Tensor, t: Time, text: Text, start: int = 0, past: Past | None = None) -> Tensor:
        """The network's raw output for frames that begin at index `start`. With no past it is Wan itself."""
        (h, angles), time = self._embed(x, start), self._time(t, past)
        h = self._blocks(h, time.blocks, angles, text, past or Prefix())
        shift, gain = time.head
        out = self.proj_out(modulate(h, shift, gain, self.config.eps)).to(x.dtype)
        p = self.config.patch
        return rearrange(out, "b (f h w) (p q c) -> b f c (h p) (w q)", f=x.shape[1], h=x.shape[3] // p, p=p, q=p)

    def denoise(
        self, x: Tensor, t: Time, sigma: Tensor | float, text: Text, start: int = 0, past: Past | None = None
    ) -> Tensor:
        """The estimate of the clean latent, for x = (1 − σ)·clean + σ·noise."""
        out = self(x, t, text, start, past)
        return out if self.config.predicts == "clean" else x - sigma * out

    def remember(self, x: Tensor, t: Time, text: Text, start: int = 0, past: Past | None = None) -> Past:
        """The context pass: `past` with x's keys and values added. It stops once the last block's are known."""
        with outside_inference_mode():
            (h, angles), time, past = self._embed(x, start), self._time(t, past), past or Prefix()
            seen: list[KV] = []
            h = self._blocks(h, time.blocks[:-1], angles, text, past, seen)
            _, k, v = self.blocks[-1].project(h, time.blocks[-1][:2], angles)
            return past.extended([*seen, past.join(len(self.blocks) - 1, k, v)], x.shape[1])

    def read(self, embedding: Tensor) -> Text:
        """Turn text-encoder rows [batch, length, text_dim] into each block's keys and values.

        Wan pads with zero rows to `text_len` and attends to all of them. Equal rows act exactly like one
        whose score is raised by the logarithm of their number, so only one is kept.
        """
        c, (length, width) = self.config, embedding.shape[1:]
        require(
            length <= c.text_len and width == c.text_dim,
            f"An embedding must have at most {c.text_len} rows of {c.text_dim} numbers, not {length} of {width}.",
        )
        with outside_inference_mode():
            embedding, bias = embedding.to(self.proj_out.weight), None
            if self.compiled:  # One shape serves every prompt.
                embedding = F.pad(embedding, (0, 0, 0, c.text_len - length))
            elif length < c.text_len:
                bias = F.pad(embedding.new_zeros(1, length), (0, 1), value=math.log(c.text_len - length))
                embedding = F.pad(embedding, (0, 0, 0, 1))
            text = self.condition_embedder.text_embedder(embedding)
            return Text([block.text_keys(text) for block in self.blocks], bias)

    def new_cache(self, batch: int, size: Sequence[int], context_frames: int, sink_frames: int) -> RollingCache:
        """An empty cache for latents of this (height, width)."""
        c = self.config
        tokens = math.prod(size) // c.patch**2
        shape, weight = (batch, context_frames * tokens, c.num_heads, self.head_dim), self.proj_out.weight
        zeros = partial(torch.zeros, shape, dtype=weight.dtype, device=weight.device)
        with outside_inference_mode():
            return RollingCache([(zeros(), zeros()) for _ in self.blocks], tokens, sink_frames)

    @property
    def head_dim(self) -> int:
        return self.config.dim // self.config.num_heads

    def _blocks(
        self,
        h: Tensor,
        modulations: Sequence[Modulation],
        angles: Rotation,
        text: Text,
        past: Past,
        seen: list[KV] | None = None,
    ) -> Tensor:
        """Run as many blocks as there are modulations. Each adds the keys and values that it saw to `seen`."""
        gradient = torch.is_grad_enabled()
        recompute = gradient and (self.recompute or h.shape[0] * h.shape[1] > self.recompute_above)
        # Autograd's bookkeeping is a tenth of a small pass. Only a cache can do without it: it copies the keys.
        bare = isinstance(past, RollingCache) and h.numel() < SMALL and not (gradient or self.training or self.compiled)
        with torch.inference_mode() if bare else nullcontext():
            for i, (block, modulation) in enumerate(zip(self.blocks, modulations, strict=False)):
                arguments = (h, modulation, angles, text.layers[i], text.bias, partial(past.join, i))
                if recompute:
                    h, kv = checkpoint(block, *arguments, use_reentrant=False, preserve_rng_state=False)
                else:
                    h, kv = block(*arguments)
                if seen is not None:
                    seen.append(kv)
        return h

    def _embed(self, x: Tensor, start: int) -> tuple[Tensor, Rotation]:
        c, weight = self.config, self.patch_embedding.weight
        # A convolution whose stride is its kernel is a linear layer on patches, and faster as one.
        patches = rearrange(x.to(weight.dtype), "b f c (h p) (w q) -> b f (h w) (c p q)", p=c.patch, q=c.patch)
        h = F.linear(patches, weight.flatten(1), self.patch_embedding.bias)
        if c.learned_positions:
            h = h + self.positions
        grid = (x.shape[1], x.shape[3] // c.patch, x.shape[4] // c.patch)
        return h.flatten(1, 2), rotation(self.head_dim, start, grid, x.device)

    def _time(self, t: Time, past: Past | None) -> Embedded:
        if isinstance(t, Tensor) or not isinstance(past, RollingCache) or self.training or torch.is_grad_enabled():
            return self._embed_time(t)
        if t not in past.times:
            past.times[t] = self._embed_time(t)
        return past.times[t]

    def _embed_time(self, t: Time) -> Embedded:
        embedder, weight = self.condition_embedder, self.proj_out.weight
        times = t if isinstance(t, Tensor) else torch.full((1,), t, dtype=torch.float32, device=weight.device)
        e = embedder.time_embedder(embedder.timesteps_proj(times).to(weight.dtype))
        gains = torch.arange(6, device=weight.device) % 3 == 1  # Wan's scales, plus 1
        time = embedder.time_proj(F.silu(e)).unflatten(1, (6, -1)) + gains[:, None]
        head = self.scale_shift_table + e[:, None] + gains[:2, None]

        def split(table: Tensor) -> Modulation:
            return table.chunk(table.shape[1], 1) if isinstance(t, Tensor) else table[0].unbind()

        return Embedded(split(head), [split(block.scale_shift_table + time) for block in self.blocks])


@contextmanager
def _ordinary_tensors() -> Iterator[None]:
    with torch.inference_mode(False), torch.no_grad():
        yield


def outside_inference_mode() -> AbstractContextManager[None]:
    """Guidance differentiates through texts and pasts, which it could not do if they were made in that mode."""
    inside = not torch.compiler.is_compiling() and torch.is_inference_mode_enabled()
    return _ordinary_tensors() if inside else nullcontext()

"""One Wan block whose self-attention reads a cache and whose text keys are computed once per prompt."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Self

import torch
import torch.nn.functional as F
from diffusers.models.transformers.transformer_wan import WanTransformerBlock
from torch import Tensor

from cycleworld_core.models.cache import KV
from cycleworld_core.models.rotary import Rotation, rotate

Join = Callable[[Tensor, Tensor], KV]


def modulate(h: Tensor, shift: Tensor, gain: Tensor, eps: float) -> Tensor:
    return torch.addcmul(shift, F.layer_norm(h, h.shape[-1:], eps=eps), gain)


def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor:
    """[batch, tokens, heads, head_dim] in, [batch, tokens, dim] out."""
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    return F.scaled_dot_product_attention(q, k, v, attn_mask=bias).transpose(1, 2).flatten(2)


class CausalBlock(WanTransformerBlock):
    """`project` and `finish` never see the cache, so once compiled they stay valid as it fills and rolls."""

    def __init__(self, dim: int, ffn_dim: int, heads: int, eps: float) -> None:
        super().__init__(dim, ffn_dim, heads, cross_attn_norm=True, eps=eps)
        self.eps, self.heads = eps, (heads, dim // heads)
        self.fused: tuple[Tensor, Tensor, Tensor] | None = None
        self.kernels: Callable[[], AbstractContextManager[object]] = nullcontext
        """Chooses the back end of self-attention."""

    def forward(
        self, h: Tensor, time: Tensor, rotation: Rotation, text: KV, text_bias: Tensor | None, join: Join
    ) -> tuple[Tensor, KV]:
        """The next h [batch, tokens, dim], and all the keys and values that it saw. time: [batch, 6, dim]."""
        modulation = (self.scale_shift_table + time).chunk(6, 1)
        q, k, v = self.project(h, modulation[:2], rotation)
        k, v = join(k, v)
        with self.kernels():
            attended = attend(q, k, v)
        return self.finish(h, attended, modulation[2:], text, text_bias), (k, v)

    def keys(self, h: Tensor, time: Tensor, rotation: Rotation) -> KV:
        return self.project(h, (self.scale_shift_table + time).chunk(6, 1)[:2], rotation)[1:]

    def text_keys(self, text: Tensor) -> KV:
        cross = self.attn2
        return self._normed(cross.to_k(text), cross.norm_k.weight), cross.to_v(text).unflatten(-1, self.heads)

    def project(self, h: Tensor, modulation: Sequence[Tensor], rotation: Rotation) -> tuple[Tensor, Tensor, Tensor]:
        """Self-attention's queries, keys and values."""
        (shift, gain), own = modulation, self.attn1
        x = modulate(h, shift, gain, self.eps)
        if self.fused and not self.training:
            weight, bias, norms = self.fused
            qkv = F.linear(x, weight, bias).unflatten(-1, (3, -1))
        else:
            qkv = torch.stack([own.to_q(x), own.to_k(x), own.to_v(x)], 2)
            norms = torch.stack([own.norm_q.weight, own.norm_k.weight])
        q, k = rotate(self._normed(qkv[:, :, :2], norms), rotation).unbind(2)
        return q, k, qkv[:, :, 2].unflatten(-1, self.heads)

    def finish(
        self, h: Tensor, attended: Tensor, modulation: Sequence[Tensor], text: KV, text_bias: Tensor | None
    ) -> Tensor:
        """All that follows self-attention."""
        (gate1, shift, gain, gate2), cross, norm = modulation, self.attn2, self.norm2
        h = torch.addcmul(h, gate1, self.attn1.to_out[0](attended))
        x = F.layer_norm(h, h.shape[-1:], norm.weight.to(h.dtype), norm.bias.to(h.dtype), self.eps)
        h = h + cross.to_out[0](attend(self._normed(cross.to_q(x), cross.norm_q.weight), *text, text_bias))
        up, _, down = self.ffn.net
        return torch.addcmul(h, gate2, down(up(modulate(h, shift, gain, self.eps))))

    @torch.no_grad()
    def fuse(self) -> None:
        """For frozen weights: one matrix product gives q, k and v. The three layers become views of it."""
        own = self.attn1
        layers = (own.to_q, own.to_k, own.to_v)
        self.fused = (
            _gathered([layer.weight for layer in layers]).flatten(0, 1),
            _gathered([layer.bias for layer in layers]).flatten(),
            _gathered([own.norm_q.weight, own.norm_k.weight]),
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """A move to another device or type replaces the weights that `fused` shares."""
        self.fused = None
        return super()._apply(fn, recurse)

    def _normed(self, x: Tensor, weight: Tensor) -> Tensor:
        """RMS normalisation over all of dim, and then the split into heads."""
        return (F.rms_norm(x, x.shape[-1:], eps=self.eps) * weight.to(x.dtype)).unflatten(-1, self.heads)


def _gathered(parameters: Sequence[Tensor]) -> Tensor:
    stack = torch.stack(list(parameters))
    for parameter, view in zip(parameters, stack, strict=True):
        parameter.data = view
    return stack

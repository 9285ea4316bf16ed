"""One Wan block whose self-attention reads a cache and whose text keys are computed once per prompt."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from diffusers.models.transformers.transformer_wan import WanTransformerBlock
from torch import Tensor

from cycleworld_core.models.cache import KV
from cycleworld_core.models.rotary import Rotation, rotate

Join = Callable[[Tensor, Tensor], KV]
Modulation = Sequence[Tensor]
"""A shift, gain and gate for attention, then for the feed-forward. Each is [batch, 1, dim], or [dim] for all rows."""


def modulate(h: Tensor, shift: Tensor, gain: Tensor, eps: float) -> Tensor:
    """Normalise, scale and shift. Vectors [dim] serve the whole batch, and then one kernel does it all."""
    if shift.ndim == 1:
        return F.layer_norm(h, shift.shape, gain, shift, eps)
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

    def forward(
        self, h: Tensor, modulation: Modulation, rotation: Rotation, text: KV, text_bias: Tensor | None, join: Join
    ) -> tuple[Tensor, KV]:
        """The next h [batch, tokens, dim], and all the keys and values that it saw."""
        q, k, v = self.project(h, modulation[:2], rotation)
        k, v = join(k, v)
        return self.finish(h, attend(q, k, v), modulation[2:], text, text_bias), (k, v)

    def text_keys(self, text: Tensor) -> KV:
        cross = self.attn2
        return self._normed(cross.to_k(text), cross.norm_k.weight), cross.to_v(text).unflatten(-1, self.heads)

    def project(self, h: Tensor, modulation: Modulation, rotation: Rotation) -> tuple[Tensor, Tensor, Tensor]:
        """Self-attention's queries, keys and values."""
        (shift, gain), own = modulation, self.attn1
        x = modulate(h, shift, gain, self.eps)
        q = rotate(self._normed(own.to_q(x), own.norm_q.weight), rotation)
        k = rotate(self._normed(own.to_k(x), own.norm_k.weight), rotation)
        return q, k, own.to_v(x).view_as(k)

    def finish(self, h: Tensor, attended: Tensor, modulation: Modulation, text: KV, text_bias: Tensor | None) -> Tensor:
        """All that follows self-attention."""
        (gate1, shift, gain, gate2), cross, norm = modulation, self.attn2, self.norm2
        h = torch.addcmul(h, gate1, self.attn1.to_out[0](attended))
        if (
            text[1].shape[1] == 1 and not self.training
        ):  # A lone row of text gets all the attention, whatever the query.
            read = text[1].flatten(2)
        else:
            x = modulate(h, cast(norm.bias, h), cast(norm.weight, h), self.eps)
            read = attend(self._normed(cross.to_q(x), cross.norm_q.weight), *text, text_bias)
        h = h + cross.to_out[0](read)
        up, _, down = self.ffn.net
        return torch.addcmul(h, gate2, down(up(modulate(h, shift, gain, self.eps))))

    def _normed(self, x: Tensor, weight: Tensor) -> Tensor:
        """RMS normalisation over all of dim, and then the split into heads."""
        return torch.rms_norm(x, weight.shape, cast(weight, x), self.eps).view(*x.shape[:2], *self.heads)


def cast(x: Tensor, like: Tensor) -> Tensor:
    """Under autocast, weights and activations differ in type."""
    return x if x.dtype == like.dtype else x.to(like.dtype)

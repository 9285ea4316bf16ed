"""One Wan block whose self-attention reads a cache and whose text keys are computed once per prompt."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from diffusers.models.transformers.transformer_wan import WanTransformerBlock
from torch import Tensor, nn

from cycleworld_core.models.cache import KV
from cycleworld_core.models.rotary import Rotation, rotate

Join = Callable[[Tensor, Tensor], KV]


def modulate(h: Tensor, shift: Tensor, scale: Tensor, eps: float) -> Tensor:
    return torch.addcmul(shift, F.layer_norm(h, h.shape[-1:], eps=eps), 1 + scale)


def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor:
    """[batch, tokens, heads, head_dim] in, [batch, tokens, dim] out."""
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    return F.scaled_dot_product_attention(q, k, v, attn_mask=bias).transpose(1, 2).flatten(2)


class CausalBlock(WanTransformerBlock):
    """`project` and `finish` never see the cache, so once compiled they stay valid as it fills and rolls."""

    def forward(
        self, h: Tensor, time: Tensor, rotation: Rotation, text: KV, text_bias: Tensor | None, join: Join
    ) -> tuple[Tensor, KV]:
        """The next h [batch, tokens, dim], and all the keys and values that it saw. time: [batch, 6, dim]."""
        q, k, v = self.project(h, time, rotation)
        k, v = join(k, v)
        return self.finish(h, attend(q, k, v), time, text, text_bias), (k, v)

    def keys(self, h: Tensor, time: Tensor, rotation: Rotation) -> KV:
        return self.project(h, time, rotation)[1:]

    def project(self, h: Tensor, time: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor, Tensor]:
        """Self-attention's queries, keys and values."""
        own = self.attn1
        shift, scale = (self.scale_shift_table + time)[:, :2].chunk(2, 1)
        x = modulate(h, shift, scale, self.norm1.eps)
        q, k = self._heads(own.to_q(x), own.norm_q), self._heads(own.to_k(x), own.norm_k)
        return rotate(q, rotation), rotate(k, rotation), self._heads(own.to_v(x))

    def finish(self, h: Tensor, attended: Tensor, time: Tensor, text: KV, text_bias: Tensor | None) -> Tensor:
        """All that follows self-attention."""
        own, cross = self.attn1, self.attn2
        _, _, gate1, shift, scale, gate2 = (self.scale_shift_table + time).chunk(6, 1)
        h = torch.addcmul(h, gate1, own.to_out[0](attended))
        q = self._heads(cross.to_q(self.norm2(h)), cross.norm_q)
        h = h + cross.to_out[0](attend(q, *text, text_bias))
        return torch.addcmul(h, gate2, self.ffn(modulate(h, shift, scale, self.norm3.eps)))

    def text_keys(self, text: Tensor) -> KV:
        cross = self.attn2
        return self._heads(cross.to_k(text), cross.norm_k), self._heads(cross.to_v(text))

    def _heads(self, x: Tensor, norm: nn.RMSNorm | None = None) -> Tensor:
        if norm is not None:
            x = F.rms_norm(x, x.shape[-1:], norm.weight.to(x.dtype), norm.eps)
        return x.unflatten(-1, (self.attn1.heads, -1))

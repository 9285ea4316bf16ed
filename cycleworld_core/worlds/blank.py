"""Full-size worlds with random weights, for timing and counting without a download."""

import torch
from torch import Tensor

from cycleworld_core.errors import require
from cycleworld_core.models.corrector import Pairing, PaperCorrector
from cycleworld_core.models.taehv import Taehv, TaehvConfig
from cycleworld_core.models.text import TextEncoder
from cycleworld_core.models.transformer import CausalWan, TransformerConfig
from cycleworld_core.models.world import Card, World
from cycleworld_core.randomness import keyed_noise
from cycleworld_core.worlds.published import EXAMPLES, SAMPLERS

TOKENS = 128  # a long, rewritten prompt


class RandomText(TextEncoder):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width

    def embed(self, text: str) -> Tensor:
        return keyed_noise((TOKENS, self.width), text)


def blank_world(
    name: str,
    device: torch.device,
    dtype: torch.dtype,
    light: bool = False,
    config: TransformerConfig = TransformerConfig(),
) -> World:
    """`light` chooses the corrector: the light one, or one as large as the generator."""
    require(name in SAMPLERS, f"Random weights stand in for one of {', '.join(SAMPLERS)}, not {name!r}.")
    default = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        with device:
            g, r = CausalWan(config), CausalWan(config.light() if light else config)
            codec = Taehv(TaehvConfig())
    finally:
        torch.set_default_dtype(default)
    for part in (g, r, codec):
        part.eval().requires_grad_(False)
    card = Card(
        name, "none: random weights", sampler=SAMPLERS[name], examples=EXAMPLES, needs_gpu=True, precision="bfloat16"
    )
    return World(card, RandomText(config.text_dim), g, codec, PaperCorrector(r, Pairing({"noisy": 1.0, "clean": 1.0})))

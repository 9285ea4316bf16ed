"""Full-size worlds with random weights, for timing and counting without a download."""

from dataclasses import replace

import torch
from torch import Tensor

from cycleworld_core.models.corrector import LocalCorrector, Pairing, PaperCorrector
from cycleworld_core.models.local import LocalConfig, LocalNetwork
from cycleworld_core.models.taehv import Taehv, TaehvConfig
from cycleworld_core.models.text import TextEncoder
from cycleworld_core.models.transformer import CausalWan, TransformerConfig
from cycleworld_core.models.world import World
from cycleworld_core.randomness import keyed_noise
from cycleworld_core.worlds.published import card_like

TOKENS = 128  # a long, rewritten prompt
PAIRING = Pairing({"noisy": 1.0, "clean": 1.0})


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
    card = replace(card_like(name), licence="none: random weights")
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
    return World(card, RandomText(config.text_dim), g, codec, PaperCorrector(r, PAIRING))


def with_local_corrector(world: World) -> World:
    with world.device:
        network = LocalNetwork(LocalConfig(world.generator.config.channels)).eval().requires_grad_(False)
    return replace(world, corrector=LocalCorrector(network, PAIRING))

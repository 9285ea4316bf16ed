"""The ways to run a full-size world that are counted and timed."""

from dataclasses import dataclass
from typing import Literal

import torch

from cycleworld_core.cycle.guidance import Guidance
from cycleworld_core.models.transformer import TransformerConfig
from cycleworld_core.models.world import World
from cycleworld_core.worlds.acceleration import networks
from cycleworld_core.worlds.blank import blank_world, with_local_corrector


@dataclass(frozen=True)
class Mode:
    guidance: Guidance | None
    corrector: Literal["local", "light", "full"]
    recompute: bool = False
    monitor: bool = False
    """Whether a chunk's cost includes the plotted discrepancy."""

    def world(
        self, name: str, device: torch.device, dtype: torch.dtype, config: TransformerConfig = TransformerConfig()
    ) -> World:
        """A published world with random weights and this mode's corrector."""
        world = blank_world(name, device, dtype, self.corrector != "full", config)
        if self.corrector == "local":
            world = with_local_corrector(world)
        for network in networks(world):
            network.recompute = self.recompute
        return world


MODES = {
    "unguided": Mode(None, "light"),
    "local": Mode(Guidance(target="clean"), "local", monitor=True),
    "fast": Mode(Guidance(target="clean"), "light"),
    "paper": Mode(Guidance(), "full"),
    "paper-24gb": Mode(Guidance(), "full", recompute=True),
}

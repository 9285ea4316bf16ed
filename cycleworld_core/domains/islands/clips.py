"""Endless training clips for `islands`, simulated as they are needed."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from cycleworld_core.domains.islands.codec import to_latents
from cycleworld_core.domains.islands.simulator import FIELDS, HEADINGS, SCENERIES, SIDE, flight, make_maps, seen_from
from cycleworld_core.training.data.clips import Clips

SWITCHES, BLENDS, UNNAMED = 0.25, 0.25, 0.2  # shares of chunks, of prompts, and of openings without a scenery


@dataclass(frozen=True)
class FlightClips:
    device: str = "cpu"
    """Where they are simulated."""

    def clips(self, step: int, batch: int, chunks: int, steady: bool = False) -> Clips:
        switches = torch.rand(batch, chunks, device=self.device) < (0 if steady else SWITCHES)
        prompt = (switches.cumsum(1) - switches[:, :1].long())[..., None].expand(-1, -1, 2)
        headings = self._headings(batch, chunks).gather(1, prompt)
        scenery = torch.randint(len(SCENERIES), (batch,), device=self.device)
        return Clips(self._latents(scenery, headings), F.pad(headings, (0, len(SCENERIES)))[:, :, None])

    def openings(self, step: int, batch: int) -> Clips:
        headings, scenery = self._headings(batch, 1), torch.randint(len(SCENERIES), (batch,), device=self.device)
        named = F.one_hot(scenery, len(SCENERIES)) * (torch.rand(batch, 1, device=self.device) > UNNAMED)
        return Clips(self._latents(scenery, headings), torch.cat([headings, named[:, None]], -1)[:, :, None])

    def _headings(self, *shape: int) -> Tensor:
        first, second = torch.tensor(list(HEADINGS.values()))[torch.randint(len(HEADINGS), (2, *shape))]
        share = torch.rand(*shape, 1) * (torch.rand(*shape, 1) < BLENDS)
        return torch.lerp(first, second, share).to(self.device)

    def _latents(self, scenery: Tensor, headings: Tensor) -> Tensor:
        maps = make_maps(scenery, torch.randn(len(scenery), FIELDS, SIDE, SIDE, device=self.device))
        return to_latents(seen_from(maps, flight(headings))).unflatten(1, (headings.shape[1], -1))

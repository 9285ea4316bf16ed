"""Endless training clips for `islands`, simulated as they are needed."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from cycleworld_core.domains.islands.codec import to_latents
from cycleworld_core.domains.islands.simulator import (
    CHUNK,
    FIELDS,
    HEADINGS,
    SCENERIES,
    SIDE,
    flight,
    make_maps,
    movable,
    seen_from,
)
from cycleworld_core.training.data.clips import Clips

SWITCHES, BLENDS, UNNAMED = 0.25, 0.25, 0.2  # shares of chunks, of prompts, and of openings without a scenery


@dataclass(frozen=True)
class FlightClips:
    device: str = "cpu"
    """Where they are simulated."""
    detail: float = 0.0
    """Standard deviation of white noise in each map, so that a corrector also learns to move what G should not make."""

    def clips(self, step: int, batch: int, chunks: int, steady: bool = False) -> Clips:
        switches = torch.rand(batch, chunks, device=self.device) < (0 if steady else SWITCHES)
        prompt = (switches.cumsum(1) - switches[:, :1].long())[..., None].expand(-1, -1, 2)
        headings = self._headings(batch, chunks).gather(1, prompt)
        scenery = torch.randint(len(SCENERIES), (batch,), device=self.device)
        maps = make_maps(scenery, self._noise(batch))
        if self.detail:
            maps = maps + self.detail * movable(self._noise(batch))
        latents = to_latents(seen_from(maps, flight(headings))).unflatten(1, (chunks, -1))
        return Clips(latents, F.pad(headings, (0, len(SCENERIES)))[:, :, None])

    def openings(self, step: int, batch: int) -> Clips:
        """The last picture's noise makes the map, so G can learn an opening as a function of its noise.

        Where the prompt names no scenery, the noise of the first pictures chooses one.
        """
        headings, noise = self._headings(batch, 1), self._noise(batch, CHUNK)
        named = torch.rand(batch, device=self.device) > UNNAMED
        by_noise = noise[:, : len(SCENERIES), 0].mean((2, 3)).argmax(1)
        scenery = torch.where(named, torch.randint_like(by_noise, len(SCENERIES)), by_noise)
        path = flight(headings)
        pictures = seen_from(make_maps(scenery, noise[:, -1]), path - path[:, -1:])
        text = torch.cat([headings, (F.one_hot(scenery, len(SCENERIES)) * named[:, None])[:, None]], -1)
        return Clips(to_latents(pictures)[:, None], text[:, :, None], to_latents(noise)[:, None])

    def _headings(self, *shape: int) -> Tensor:
        first, second = torch.tensor(list(HEADINGS.values()))[torch.randint(len(HEADINGS), (2, *shape))]
        share = torch.rand(*shape, 1) * (torch.rand(*shape, 1) < BLENDS)
        return torch.lerp(first, second, share).to(self.device)

    def _noise(self, *shape: int) -> Tensor:
        return torch.randn(*shape, FIELDS, SIDE, SIDE, device=self.device)

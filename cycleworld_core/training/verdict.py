"""Whether a new corrector is good enough for CGI to be on by default."""

import logging

import torch

from cycleworld_core.cycle.guidance import Guidance
from cycleworld_core.cycle.reverse import cycle_discrepancy
from cycleworld_core.evaluation.trials import Protocol, has_physics, run_trials
from cycleworld_core.models.world import World
from cycleworld_core.sampling.rollout import Rollout
from cycleworld_core.training.data import Clips, Source

MARGIN, ROUNDS = 0.8, 16
TUNING = Protocol(seconds=20, first_seed=0)
log = logging.getLogger(__name__)


@torch.no_grad()
def verdict(world: World, guidance: Guidance, held_out: Source, batch: int, truth: bool) -> Guidance | None:
    """R must predict unseen predecessors 20% better than repeating the nearest frame does.

    Where the clips are the `truth`, and not G's own output, guidance must also bring the next chunk closer to it.
    Where a simulator can score the videos, it must lower their physics error.
    """
    torch.manual_seed(0)
    batches = [held_out.clips(0, batch, 2) for _ in range(ROUNDS)]
    own, naive = torch.stack([_backward_errors(world, clips) for clips in batches]).mean(0).tolist()
    log.warning("Held-out error: %.4g for the corrector, %.4g for repeating the nearest frame.", own, naive)
    helps = own <= MARGIN * naive
    if truth:
        plain, guided = (sum(_forward_error(world, clips, g) for clips in batches) / ROUNDS for g in (None, guidance))
        log.warning("Held-out error of the next chunk: %.4g with CGI, %.4g without.", guided, plain)
        helps = helps and guided < plain
    elif helps and has_physics(world):
        off, on = (run_trials(world, TUNING, g).scores()["physics_error"] for g in (None, guidance))
        change = on.estimate(off)
        log.warning("CGI changes the physics error by %s.", format(change, ".2g"))
        helps = change.high is not None and change.high < 0
    log.warning("CGI will be %s by default.", "on" if helps else "off")
    return guidance if helps else None


def _backward_errors(world: World, clips: Clips) -> torch.Tensor:
    (previous, x), reverse = clips.latents.to(world.device).unbind(1), world.need_corrector().given(clips.text[:, 0])
    own = cycle_discrepancy(reverse, x, previous, torch.randn_like(x)).mean()
    return torch.stack([own, (previous - x[:, :1]).square().mean()])


def _forward_error(world: World, clips: Clips, guidance: Guidance | None) -> float:
    rollout = Rollout(world, range(len(clips.latents)), start=clips.latents[:, 0], monitor=False, decode=False)
    return (rollout.step(clips.text[:, 1], guidance).latent - clips.latents[:, 1]).square().mean().item()

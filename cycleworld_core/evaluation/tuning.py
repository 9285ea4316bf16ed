"""Choosing a corrector's step scales, and whether CGI is on by default. Only tuning seeds are used."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import TypeVar, get_args

import torch
from torch import Tensor

from cycleworld_core.cycle.guidance import Guidance, Guide, Target
from cycleworld_core.evaluation.comparison import joined, measure_scores, videos
from cycleworld_core.evaluation.statistics import Tally
from cycleworld_core.evaluation.trials import Protocol
from cycleworld_core.models.corrector import Corrector, Pairing
from cycleworld_core.models.world import World
from cycleworld_core.sampling.calibration import measure_scales
from cycleworld_core.sampling.guiding import preferred_guidance

TUNING = Protocol(seeds=32, seconds=60, first_seed=0)
SHARES = (1, 1 / 2, 1 / 4, 1 / 16, 1 / 64)  # of the step to the minimum of D
WORTH_THE_TIME = 0.1  # the share of the error that more updates must remove
LEAST_MOTION = 0.9  # that guidance must keep
T = TypeVar("T")
log = logging.getLogger(__name__)


def with_pairing(world: World, corrector: Corrector, pairing: Pairing) -> World:
    return replace(world, corrector=replace(corrector, pairing=pairing))


@torch.no_grad()
def pair(world: World, corrector: Corrector, protocol: Protocol = TUNING, target: Target | None = None) -> Pairing:
    """The corrector's settings for this world's generator. It must be on the world's device.

    Without a truth the scales are derived, and CGI stays off: its gain cannot be shown.
    target: the form of guidance to judge. By default, the one that suits the kind of corrector.
    """
    world = with_pairing(world, corrector, Pairing())
    guidance = Guidance(target=target) if target else preferred_guidance(world)
    half = world.domain.available(world, replace(protocol, seeds=2 * protocol.seeds)) // 2
    if not half:
        return Pairing(measure_scales(world), preferred=asdict(guidance))
    protocol = replace(protocol, seeds=half)
    longest = measure_scales(world, share=1)
    scales = {t: tune_scale(world, Guidance(target=t), longest[t], protocol) for t in get_args(Target)}
    world = with_pairing(world, corrector, Pairing(scales))
    if corrector.kind == "local":
        guidance = tune_updates(world, guidance, protocol)
    unseen = replace(protocol, first_seed=protocol.first_seed + protocol.seeds)
    on = helps(world, guidance, unseen)
    log.warning("CGI will be %s by default.", "on" if on else "off")
    return Pairing(scales, asdict(guidance) if on else None, asdict(guidance))


def tune_scale(world: World, guidance: Guidance, longest: float, protocol: Protocol) -> float:
    """The scale with the best primary score on long rollouts. One chunk's gain says nothing about those."""
    scales = [float(f"{longest * share:.4g}") for share in SHARES]
    return first_minimum(scales, lambda scale: cost(world, replace(guidance, scale=scale), protocol))


def tune_updates(world: World, guidance: Guidance, protocol: Protocol) -> Guidance:
    """An R that stretches some directions more than others needs many updates. They go into the last step.

    The median video decides, since the mean of a chaotic system is that of the few videos that nothing could hold.
    """
    last = len(world.card.sampler.timesteps)
    several = replace(guidance, k=8, window=(last, last))
    candidates = [guidance, several, replace(several, k=32, conjugate=True)]
    return first_minimum(candidates, lambda each: cost(world, each, protocol, median=True), margin=WORTH_THE_TIME)


def first_minimum(candidates: Sequence[T], cost_of: Callable[[T], float], margin: float = 0) -> T:
    """Try the candidates in order, until one fails to beat the one before by this share of its cost."""
    best, least = candidates[0], cost_of(candidates[0])
    for candidate in candidates[1:]:
        if (value := cost_of(candidate)) >= least - margin * abs(least):
            break
        best, least = candidate, value
    return best


def cost(world: World, guidance: Guide | None, protocol: Protocol, median: bool = False) -> float:
    """The domain's primary score, such that lower is better."""
    name, score = next(iter(world.domain.scores.items()))
    tally = measure_scores(world, protocol, guidance)[name]
    value = tally.median() if median else tally.estimate().value
    return math.inf if value is None else score.cost(value)


def helps(world: World, guidance: Guide, protocol: Protocol) -> bool:
    """Guidance must improve the primary score outside the interval, and not by slowing the video down."""
    name, score = next(iter(world.domain.scores.items()))

    def measured(guide: Guide | None) -> dict[str, Tally]:
        batches = []
        for chunks, trial in videos(world, protocol, guide):
            last = chunks[-1].latent
            true = last if trial.truth is None else trial.truth[:, -1]
            moves = {"moves": Tally.of(motion(world, last)), "should": Tally.of(motion(world, true))}
            batches.append({"score": world.domain.score(world, chunks, trial)[name], **moves})
        return joined(batches)

    off, on = measured(None), measured(guidance)
    before, change = off["score"].estimate().value, on["score"].estimate(minus=off["score"])
    enough = min(off["moves"].total.mean(), off["should"].total.mean())
    kept = on["moves"].total.mean() / enough if enough else 1.0
    log.warning(
        "CGI changes the %s from %.3g by %s, with %.0f%% of the motion.",
        *(name.replace("_", " "), before or 0, format(change, "+.2g"), 100 * kept),
    )
    if not change.trusted or before is None or change.low is None or change.high is None:
        return False
    return kept >= LEAST_MOTION and all(
        score.cost(before + end) < score.cost(before) for end in (change.low, change.high)
    )


def motion(world: World, latent: Tensor) -> Tensor:
    """The root mean square change from one picture of a chunk to the next, per video."""
    return world.domain.observed(world, latent).diff(dim=1).square().mean((1, 2)).sqrt()

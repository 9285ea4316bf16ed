"""Does the cycle help here? Error and motion against the horizon, for videos that start from a true chunk."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cycleworld_core.cycle.guidance import Guidance, Guide
from cycleworld_core.domain import Trial
from cycleworld_core.evaluation.controls import repetition
from cycleworld_core.evaluation.kept import Kept
from cycleworld_core.evaluation.report import INTERVALS, Cell, Curve, Report, world_settings
from cycleworld_core.evaluation.statistics import FEWEST, Estimate, Tally
from cycleworld_core.evaluation.trials import Protocol, play, reverse_errors
from cycleworld_core.evaluation.tuning import LEAST_MOTION, motion
from cycleworld_core.models.world import World
from cycleworld_core.sampling.guiding import preferred_guidance

ROWS = 6  # horizons in the table


@dataclass(frozen=True, repr=False)
class Drift(Report):
    def to_json(self) -> dict[str, Any]:
        arms: dict[str, dict[str, Any]] = defaultdict(dict)
        for curve in self.curves:
            prefix = "" if curve.panel == "error" else f"{curve.panel}_"
            arms[curve.name] |= {curve.panel: curve.y, f"{prefix}low": curve.low, f"{prefix}high": curve.high}
        report = {key: value for key, value in super().to_json().items() if key != "curves"}
        return {"seconds": self.curves[0].x, "arms": dict(arms), **report}


@torch.no_grad()
def measure_drift(world: World, protocol: Protocol, guidance: Guide | None = None, keep: Path | None = None) -> Drift:
    """The arms are `off`, `cgi` and the control `repetition`. By default, CGI is the form that suits the world.

    keep: a folder in which finished batches wait for the others.
    """
    world.need_corrector()
    guidance = guidance or preferred_guidance(world)
    form = guidance if isinstance(guidance, Guidance) else preferred_guidance(world)
    arms = {"off": (world, None), "cgi": (world, guidance), "repetition": repetition(world, form, protocol)}
    kept, batches = Kept(keep), defaultdict(list)
    for seeds in protocol.batches(world):
        trial = world.domain.true_trial(world, protocol, seeds)
        assert trial.truth is not None
        batches["R", "error"].append([Tally.of(reverse_errors(world, trial, seeds))])
        for name, (each, guide) in arms.items():
            part = world_settings(each, guide), protocol, seeds
            measured = kept.tallies(part, partial(_by_horizon, each, trial, seeds, guide))
            for what in ("error", "motion"):
                batches[name, what].append([measured[f"{what} {n}"] for n in range(1, trial.truth.shape[1])])
            if guide is None:
                batches["G", "error"].append([measured["first latent"]])
    kept.discard()
    tallies = {key: [Tally.join(each) for each in zip(*parts, strict=False)] for key, parts in batches.items()}

    seconds = [n * world.chunk_seconds for n in range(1, len(tallies["off", "error"]) + 1)]
    estimates = {key: [tally.estimate() for tally in each] for key, each in tallies.items()}
    shown = np.unique(np.geomspace(1, len(seconds), ROWS).round().astype(int) - 1)
    rows: dict[str, dict[str, Cell]] = {
        f"{seconds[n]:g} s": {
            f"{what}, {name}": estimates[name, what][n] for what in ("error", "motion") for name in arms
        }
        for n in shown
    }
    last = {name: tallies[name, "error"][-1] for name in arms}
    motions = {name: estimates[name, "motion"][-1] for name in arms}
    notes = [
        _outcome(seconds[-1], last, motions),
        _promise(estimates["G", "error"][0], estimates["R", "error"][0]),
        f"The error is a mean square against the truth, and a motion of 1 is the truth's. {INTERVALS}",
    ]
    curves = [Curve.of(name, what, seconds, estimates[name, what]) for what in ("error", "motion") for name in arms]
    one_chunk = {"generator": estimates["G", "error"][0].value, "corrector": estimates["R", "error"][0].value}
    settings = {**world_settings(world, guidance), **asdict(protocol), "one_chunk_error": one_chunk}
    return Drift("Drift", settings, rows, notes, curves)


def _by_horizon(world: World, trial: Trial, seeds: Sequence[int], guidance: Guide | None) -> dict[str, Tally]:
    assert trial.truth is not None
    latents, observed = [chunk.latent for chunk in play(world, trial, seeds, guidance)], world.domain.observed
    tallies = {"first latent": Tally.of((latents[1] - trial.truth[:, 1]).square())}
    for n, (latent, truth) in enumerate(zip(latents[1:], trial.truth.unbind(1)[1:], strict=True), 1):
        tallies[f"error {n}"] = Tally.of((observed(world, latent) - observed(world, truth)).square())
        tallies[f"motion {n}"] = Tally(*(motion(world, x).double().numpy() for x in (latent, truth)))
    return tallies


def _outcome(seconds: float, errors: Mapping[str, Tally], motions: Mapping[str, Estimate]) -> str:
    before, change = errors["off"].estimate().value, errors["cgi"].estimate(minus=errors["off"])
    control = errors["cgi"].estimate(minus=errors["repetition"])
    if not before or change.value is None or change.low is None or change.high is None:
        return f"At {seconds:g} s there is no error to compare."
    figures = f"At {seconds:g} s, CGI changes the error by {change.value / before:+.1%}: {change:+.3g}."
    if not change.trusted:
        return (
            f"{figures} But with fewer than {FEWEST} videos the intervals mean nothing. Give more data, or more seeds."
        )
    if change.high >= 0:
        return f"{figures} {'It does harm here.' if change.low > 0 else 'That is no clear change.'}"
    if (motions["cgi"].value or 0) < LEAST_MOTION * min(1, motions["off"].value or 0):
        return f"{figures} But it slows the motion down, which may be all that it gains."
    beats = control.high is not None and control.high < 0
    return f"{figures} {'The cycle helps here.' if beats else 'But so does repetition, which needs no corrector.'}"


def _promise(g: Estimate, r: Estimate) -> str:
    ratio = (g.value or 0) / max(r.value or 0, 1e-30)
    if ratio >= 10:
        promise = "R is far more exact than G, which promises a large gain"
    elif ratio >= 2:
        promise = "R is somewhat more exact than G, which promises a small gain"
    else:
        promise = "R is not much more exact than G, so expect little or no gain"
    return f"Over one chunk, G's squared error in the latent is {g.value:.2g} and R's is {r.value:.2g}. {promise}."

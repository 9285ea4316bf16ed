"""Physics scores of one setting, and the paper's experiments as paired comparisons of several."""

import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch
from scipy.stats import mannwhitneyu

from cycleworld_core.cycle.guidance import Guidance, Guide
from cycleworld_core.errors import require
from cycleworld_core.evaluation.physics import by_chunk, faulty_chunks, intact_pictures, physics_error
from cycleworld_core.evaluation.report import Cell, Report, world_settings
from cycleworld_core.evaluation.statistics import Estimate, Tally, resamples
from cycleworld_core.evaluation.trials import Protocol, codec_ceiling, run_trials, scored_world
from cycleworld_core.models.corrector import Corrector, Pairing, Reverse
from cycleworld_core.models.world import World
from cycleworld_core.sampling.calibration import measure_scales
from cycleworld_core.sampling.generation import generate
from cycleworld_core.sampling.timeline import Timeline
from cycleworld_core.simulators import pendulum

Arms = Mapping[str, tuple[World, Guide | None]]
Loader = Callable[..., World]
INTERVALS = "Brackets hold 95% intervals, from resampling videos."


def physics(world: World, protocol: Protocol, guidance: Guide | None = None, ceiling: bool = False) -> Report:
    if world.card.name == "pendulum":
        require(not ceiling, "The pendulum's codec loses nothing, so it has no ceiling to measure.")
        scores = {"energy_drift": energy_drift(world, protocol, guidance)}
    else:
        world = scored_world(world)
        scores = (codec_ceiling(world, protocol) if ceiling else run_trials(world, protocol, guidance)).scores()
    rows = {name: {"score": tally.estimate()} for name, tally in scores.items()}
    settings = {**world_settings(world, None if ceiling else guidance), **asdict(protocol)}
    return Report("Simulations through the codec" if ceiling else "Physics scores", settings, rows, [INTERVALS])


def energy_drift(world: World, protocol: Protocol, guidance: Guide | None) -> Tally:
    """The pendulum's change of energy from the first chunk to the last, as a share of the first."""
    drifts = []
    for seeds in protocol.batches():
        first, *_, last = generate(world, Timeline({0: world.card.examples[0]}, protocol.seconds), seeds, guidance)
        drifts += list(abs(pendulum.energy(last.frames).mean(1) / pendulum.energy(first.frames).mean(1) - 1))
    return Tally.of(drifts)


def compare(title: str, arms: Arms, protocol: Protocol) -> Report:
    """Every arm gets the same seeds and prompts. Differences are from the first."""
    tallies, rows = {}, dict[str, Mapping[str, Cell]]()
    for name, (world, guidance) in arms.items():
        began = time.perf_counter()
        tallies[name] = run_trials(world, protocol, guidance).scores()
        rows[name] = {**{key: t.estimate() for key, t in tallies[name].items()}, "seconds": time.perf_counter() - began}
    first, *others = tallies
    for name in others:
        rows[f"{name}, minus {first}"] = {key: t.estimate(tallies[first][key]) for key, t in tallies[name].items()}
    settings = {**asdict(protocol), **{name: world_settings(scored_world(w), g) for name, (w, g) in arms.items()}}
    return Report(title, settings, rows, [f"{INTERVALS} Differences are paired."])


class Repeater(Corrector):
    """A control: it takes the predecessor for a copy of the nearest frame, so its guidance can only smooth."""

    def given(self, embedding: torch.Tensor) -> Reverse:
        return lambda context, noise: context[:, -1:].expand_as(context)


def with_repeater(world: World) -> World:
    repeater = Repeater(world.need_corrector().network)
    scales = measure_scales(replace(world, corrector=repeater))
    return replace(world, corrector=replace(repeater, pairing=Pairing(scales)))


def experiment(name: str, load: Loader, protocol: Protocol) -> Report:
    """`load` takes options of `load_world`."""
    world, paper = load(), Guidance()
    world.need_corrector()
    off: Arms = {"CGI off": (world, None)}
    match name:
        case "ablation":
            worlds = {v: load(variant=v) for v in sorted(world.variants, key=lambda v: v != "baseline")}
            arms = {v + label: (w, g) for label, g in (("", None), (" + CGI", paper)) for v, w in worlds.items()}
            first, base = next(iter(worlds.items()))
            return compare("Ablation", {**arms, f"{first} + CGI by repetition": (with_repeater(base), paper)}, protocol)
        case "eta":
            return compare(
                "Step size", {**off, **{f"η = {eta}": (world, Guidance(eta)) for eta in (5, 10, 15, 30, 60)}}, protocol
            )
        case "budgets":
            budgets = {f"{k}x{4 // k}": (world, Guidance(k=k, window=(1, 4 // k))) for k in (1, 2, 4)}
            return compare("Guidance budgets", {**off, **budgets}, protocol)
        case "modes":
            return compare(
                "Targets", {**off, "noisy": (world, paper), "clean": (world, Guidance(target="clean"))}, protocol
            )
        case "approximations":
            return compare("Fewer steps", {**off, **{f"{n} steps": (load(steps=n), None) for n in (3, 2, 1)}}, protocol)
    require(name == "detection", f"There is no experiment {name!r}.")
    return detection(world, protocol)


def detection(world: World, protocol: Protocol) -> Report:
    """How well D ranks chunks that went wrong above the others, among those that follow an intact one."""
    trials = run_trials(world, protocol, monitor=True)
    tracks, expected = trials.tracks, trials.expected
    eligible = by_chunk(intact_pictures(tracks, expected.present)).all(2)[:, :-1]
    present = expected.present[:, None, :, None]
    error = physics_error(np.where(present, tracks.position, np.nan), expected)
    worst = np.where(expected.present[:, None], error.mean(2), 0).max(-1)
    kinds = {"a fault": faulty_chunks(tracks, expected.present)[:, 1:], "a ball off by a radius": worst > 1}
    rows: dict[str, Mapping[str, Cell]] = {
        kind: {"area_under_ROC": _area(trials.discrepancy, wrong, eligible), "chunks": int((wrong & eligible).sum())}
        for kind, wrong in kinds.items()
    }
    return Report(
        "Detection by the discrepancy", {**world_settings(scored_world(world)), **asdict(protocol)}, rows, [INTERVALS]
    )


def _area(score: Any, wrong: Any, eligible: Any) -> Estimate:
    def area(videos: Any) -> float:
        bad, good = (score[videos][(mask & eligible)[videos]] for mask in (wrong, ~wrong))
        return mannwhitneyu(bad, good).statistic / (len(bad) * len(good)) if len(bad) and len(good) else np.nan

    return Estimate.of(np.array([area(videos) for videos in resamples(len(score), 200)]), len(score))

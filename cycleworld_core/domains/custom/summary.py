"""The last step of training: the drift report, and one held-out episode beside its unguided and guided copies."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib import rc_context
from matplotlib.figure import Figure
from numpy.typing import NDArray
from torch import Tensor

from cycleworld_core.domains.custom.domain import ENOUGH
from cycleworld_core.domains.custom.truth import footage
from cycleworld_core.evaluation.comparison import compare
from cycleworld_core.evaluation.drift import measure_drift
from cycleworld_core.evaluation.figures import COLOURS, STYLE, strip
from cycleworld_core.evaluation.report import Report
from cycleworld_core.evaluation.trials import TEST_SEEDS, Protocol, play
from cycleworld_core.io.files import replacing
from cycleworld_core.io.text import read_text
from cycleworld_core.models.world import World
from cycleworld_core.sampling.guiding import preferred_guidance
from cycleworld_core.worlds.loading import load_world

COLUMNS, FEATURES = 6, 6  # of the strip
LINES: Sequence[dict[str, Any]] = ({"color": "#d4d4d8", "lw": 4}, *({"color": c, "lw": 1} for c in COLOURS[:2]))
log = logging.getLogger(__name__)


def summarise(world: World, tuning: Protocol, folder: Path) -> None:
    """Write `drift`, `strip.png` and, after CCL, `variants` beside the world."""
    held_out = footage(world, "report")
    chunks = held_out.horizon(tuning.seconds, ENOUGH) if held_out else 0
    if chunks < 2 or not world.corrector:
        log.warning("There is no drift report: it needs a corrector, and ten episodes or one of 48 pictures or states.")
        return
    seconds = max(1.5, chunks * world.chunk_seconds)
    protocol = replace(tuning, seeds=2 * tuning.seeds, seconds=seconds, first_seed=TEST_SEEDS)

    def drift() -> Report:
        with replacing(folder / "strip.png") as partial:
            side_by_side(world, protocol).savefig(partial, format="png", dpi=100)
        return measure_drift(world, protocol, keep=folder)

    def variants() -> Report:
        names = sorted(world.variants, key=lambda name: name != "baseline")
        arms = {name: (load_world(folder / "world", variant=name, device=world.device), None) for name in names}
        return compare(world, arms, protocol.seeds, seconds, title="Variants, unguided", keep=folder)

    if len(world.variants) > 1:
        _show(folder, "variants", variants)
    _show(folder, "drift", drift)
    log.warning("See %s and %s.", folder / "drift.png", folder / "strip.png")


def _show(folder: Path, name: str, measure: Callable[[], Report]) -> None:
    """A report that is newer than the world is not measured again."""
    path = folder / f"{name}.json"
    if not path.exists() or path.stat().st_mtime_ns < (folder / "world").stat().st_mtime_ns:
        log.warning("Measuring the %s on held-out data.", name)
        measure().save(folder, name, overwrite=True)
    log.warning("%s", read_text(folder / f"{name}.md").partition("\n\nSettings.")[0])


@torch.no_grad()
def side_by_side(world: World, protocol: Protocol) -> Figure:
    """The first held-out episode, however it comes out."""
    seeds = [protocol.first_seed]
    trial = world.domain.true_trial(world, protocol, seeds)
    assert trial.truth is not None
    videos = {"truth": _decoded(world, list(trial.truth.unbind(1)))}
    for name, guidance in {"unguided": None, "guided": preferred_guidance(world)}.items():
        videos[name] = _decoded(world, [chunk.latent for chunk in play(world, trial, seeds, guidance)])
    seconds = np.arange(len(videos["truth"])) / world.card.fps
    if world.has_pictures:
        shown = np.linspace(0, len(seconds) - 1, COLUMNS).astype(int)
        return strip({name: list(video[shown]) for name, video in videos.items()}, seconds[shown].tolist())
    names = world.codec.config.names or [f"feature {n + 1}" for n in range(world.card.size[0])]
    return _curves(videos, seconds, names[:FEATURES])


def _curves(runs: Mapping[str, NDArray[Any]], seconds: NDArray[Any], features: Sequence[str]) -> Figure:
    """A panel for each feature. The truth is a broad line under the others."""
    with rc_context(STYLE):
        figure = Figure((12, 0.8 + 1.4 * len(features)), layout="constrained")
        panels = figure.subplots(len(features), sharex=True, squeeze=False)[:, 0]
        for n, (axes, feature) in enumerate(zip(panels, features, strict=True)):
            for (name, states), line in zip(runs.items(), LINES, strict=True):
                axes.plot(seconds, states[:, n], label=name, **line)
            axes.set_ylabel(feature)
        panels[-1].set_xlabel("seconds")
        figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    return figure


def _decoded(world: World, latents: list[Tensor]) -> NDArray[Any]:
    state: dict[str, Any] = {}
    return np.concatenate([world.codec.frames(x.to(world.device), world.card.size, state)[0].cpu() for x in latents])

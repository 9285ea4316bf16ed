"""The paper's experiments, as the arms of a comparison."""

from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path

from cycleworld_core.cycle.guidance import Guidance
from cycleworld_core.errors import require
from cycleworld_core.evaluation.comparison import Arm, compare
from cycleworld_core.evaluation.controls import best_gain, repetition
from cycleworld_core.evaluation.detection import detection
from cycleworld_core.evaluation.report import Report
from cycleworld_core.evaluation.trials import Protocol
from cycleworld_core.models.world import World
from cycleworld_core.sampling.guiding import preferred_guidance
from cycleworld_core.worlds.loading import stored_correctors

Loader = Callable[..., World]
"""Takes options of `load_world`."""
Arms = dict[str, Arm]


def ablation(world: World, load: Loader, protocol: Protocol) -> Arms:
    """CCL and CGI in the paper's form, each alone and together; then our form; then the controls."""
    names = [name for name in world.variants if name in ("baseline", "ccl")] or [str(world.variant)]
    worlds = {name: load(variant=name) for name in sorted(names)}
    forms = {"": None, " + CGI": Guidance(), " + CGI, K = 4": Guidance(k=4), " + CGI, clean": Guidance(target="clean")}
    arms: Arms = {f"{name}{label}": (each, g) for label, g in forms.items() for name, each in worlds.items()}
    if "untuned" in world.variants:
        untuned = load(variant="untuned")
        arms |= {"untuned": (untuned, None), "untuned + CGI": (untuned, Guidance())}
    first, base = next(iter(worlds.items()))
    for name in list(stored_correctors(base.folder))[1:] if base.folder else ():
        other = load(variant=first, corrector=name)
        arms[f"{first} + CGI by the corrector {name}"] = other, Guidance()
        arms[f"{first} + CGI by the corrector {name}, clean"] = other, Guidance(target="clean")
    arms[f"{first} + CGI by repetition"] = repetition(base, preferred_guidance(base), protocol)
    gain = best_gain(base, protocol)
    return arms | {f"{first}, context × {gain.gain:g}": (base, gain)}


def step_sizes(world: World, load: Loader, protocol: Protocol) -> Arms:
    return {f"η = {eta}": replace(preferred_guidance(world), eta=eta) for eta in (2.5, 5, 10, 15, 30, 60)}


def updates(world: World, load: Loader, protocol: Protocol) -> Arms:
    return {f"K = {k}": Guidance(k=k) for k in (1, 2, 4)}


def windows(world: World, load: Loader, protocol: Protocol) -> Arms:
    steps = range(1, len(world.card.sampler.timesteps) + 1)
    return {**{f"step {j}": Guidance(window=(j, j)) for j in steps}, "every step": Guidance()}


def budgets(world: World, load: Loader, protocol: Protocol) -> Arms:
    return {f"{k}x{4 // k}": Guidance(k=k, window=(1, 4 // k)) for k in (1, 2, 4)}


def targets(world: World, load: Loader, protocol: Protocol) -> Arms:
    return {"noisy": Guidance(), "clean": Guidance(target="clean")}


def fewer_steps(world: World, load: Loader, protocol: Protocol) -> Arms:
    return {f"{n} steps": (load(steps=n), None) for n in range(len(world.card.sampler.timesteps) - 1, 0, -1)}


EXPERIMENTS = {
    "ablation": ("Ablation", ablation),
    "eta": ("Step size", step_sizes),
    "k": ("Updates per step, through G", updates),
    "window": ("Guided steps, through G", windows),
    "budgets": ("Guidance budgets, through G", budgets),
    "modes": ("Targets", targets),
    "approximations": ("Fewer steps", fewer_steps),
}


def experiment(name: str, load: Loader, protocol: Protocol, keep: Path | None = None) -> Report:
    world = load()
    world.need_corrector()
    if name == "detection":
        return detection(world, protocol)
    require(name in EXPERIMENTS, f"There is no experiment {name!r}. There are: {', '.join(EXPERIMENTS)}, detection.")
    title, arms_of = EXPERIMENTS[name]
    off: Arms = {} if name == "ablation" else {"CGI off": None}
    return compare(world, off | arms_of(world, load, protocol), **asdict(protocol), title=title, keep=keep)

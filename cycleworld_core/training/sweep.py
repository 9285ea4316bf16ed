"""The paper's sweep over λ: the one experiment that has to train."""

from dataclasses import asdict, replace
from pathlib import Path

from cycleworld_core.evaluation.comparison import compare
from cycleworld_core.evaluation.report import Report
from cycleworld_core.evaluation.trials import Protocol
from cycleworld_core.training.pipeline import PaperRecipe
from cycleworld_core.training.recipes import BALLS
from cycleworld_core.worlds.loading import load_world

TUNING = PaperRecipe(ccl=BALLS.ccl, sweep=(0.05, 0.2), compute=BALLS.compute)
VARIANTS = {0: "baseline", TUNING.ccl.cycle_weight: "ccl", **{x: f"ccl-{x:g}" for x in TUNING.sweep}}


def sweep_lambda(world: str, variant: str, device: str | None, protocol: Protocol, out: Path) -> Report:
    """Tune one variant of a world of balls at each λ, resumably, and score the results without guidance."""
    start = load_world(world, variant=variant, device=device)
    start.need_corrector()
    tuned = replace(TUNING, world=world, variant=variant, compute=replace(TUNING.compute, device=device)).train(out)
    arms = {f"λ = {x}": (load_world(tuned, variant=name, device=device), None) for x, name in sorted(VARIANTS.items())}
    return compare(start, arms, **asdict(protocol), title="Weight of the cycle loss")

"""The named recipes: `RECIPES["tiny"]`, or `TINY`. Vary one on the command line, or with `dataclasses.replace`."""

from dataclasses import replace
from typing import Any

from cycleworld_core import registry
from cycleworld_core.training.corrector import CorrectorRecipe
from cycleworld_core.training.folder import Compute
from cycleworld_core.training.pipeline import PaperRecipe
from cycleworld_core.training.stages.ode import OdeRegression, OdeSampling
from cycleworld_core.training.stages.self_forcing import ADAM, SelfForcing
from cycleworld_core.worlds.published import WAN

# Batches are per process: with four, CCL has the paper's batch of 4. docs/training.md gives the sources.
PAPER = PaperRecipe(
    world="longlive",
    wan_teacher="Wan-AI/Wan2.1-T2V-14B-Diffusers",
    wan_student=WAN,
    negative="A frozen, blurry, washed-out picture with compression marks, captions, and misshapen hands and faces.",
    window_chunks=7,
    ode_pairs=OdeSampling(1500, batch=1, solver_steps=50, cfg_weight=5.0),
    ode_reverse=OdeRegression(3000, batch=1, optimiser=replace(ADAM, betas=(0.9, 0.999))),
    dmd_reverse=SelfForcing(700),
    ccl=SelfForcing(
        3000,
        windows=12,
        lora_rank=256,
        cycle_weight=0.1,
        optimiser=replace(ADAM, lr=1e-5),
        critic_optimiser=replace(ADAM, lr=2e-6),
    ),
    baseline=False,
    compute=Compute(recompute=True, save_every=50),
)


RECIPES: dict[str, Any] = {**registry.recipes(), "paper": PAPER, "corrector": CorrectorRecipe()}


def __getattr__(name: str) -> Any:
    if not (name.isupper() and name.lower() in RECIPES):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return RECIPES[name.lower()]


def __dir__() -> list[str]:
    return [*globals(), *(name.upper() for name in RECIPES)]

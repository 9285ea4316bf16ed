"""Cycle-consistent learning, beside its twin at λ = 0 and a sweep over λ."""

from collections.abc import Sequence
from dataclasses import replace

from cycleworld_core.errors import require
from cycleworld_core.models.corrector import Corrector
from cycleworld_core.models.transformer import CausalWan
from cycleworld_core.models.world import World
from cycleworld_core.training.folder import TrainingFolder
from cycleworld_core.training.job import Job
from cycleworld_core.training.learner import Optimiser
from cycleworld_core.training.stages.denoising import Pairs
from cycleworld_core.training.stages.self_forcing import SelfForcing, Supervision, train_self_forcing
from cycleworld_core.worlds.parts import load_part

ANCHORED = SelfForcing(
    400,
    batch=16,
    windows=27,
    lora_rank=8,
    dmd_weight=0,
    cycle_weight=0.1,
    anchor_weight=1,
    anchor=Pairs(batch=64, openings=16),
    optimiser=Optimiser(lr=2e-4, weight_decay=0, muon=False),
)
"""For a small world, which has true clips and no teacher: the cycle loss joins the denoising loss instead of DMD."""


def ccl_arms(
    config: SelfForcing, baseline: bool = True, sweep: Sequence[float] = (), default: str = "ccl"
) -> dict[str, SelfForcing]:
    """The settings of each variant that CCL trains. Recipes call it first, so that a mistake is refused early."""
    require(config.steps or not sweep, "sweep needs ccl.steps above 0.")
    require(not (config.alternate and sweep), "A world keeps one corrector, so a sweep cannot alternate.")
    require(baseline or default != "baseline", "The default variant is baseline, which is not being trained.")
    arms = {"ccl": config}
    if baseline:
        arms["baseline"] = replace(config, cycle_weight=0, alternate=False)
    return arms | {f"ccl-{weight:g}": replace(config, cycle_weight=weight) for weight in sweep}


def train_ccl(
    folder: TrainingFolder,
    world: World,
    config: SelfForcing,
    supervision: Supervision,
    baseline: bool = True,
    sweep: Sequence[float] = (),
    default: str = "ccl",
) -> tuple[World, dict[str, CausalWan]]:
    """Tune G through the world's corrector. Gives the world with the `default` variant, and the other variants.

    They are `untuned`, `ccl`, `baseline` and a `ccl-λ` for each value of the sweep. With 0 steps there are none.
    """
    arms = ccl_arms(config, baseline, sweep, default)
    if not config.steps:
        return world, {}

    def train(job: Job, start: CausalWan, config: SelfForcing) -> CausalWan:
        # With the same draws, the arms differ in λ alone.
        return train_self_forcing(replace(job, draws="ccl"), start, world, supervision, config)

    variants = {"untuned": world.generator}
    for name, arm in arms.items():
        variants[name] = folder.stage(name, train, world.generator, arm)
        folder.sample(name, replace(world, generator=variants[name]))
    if config.alternate:
        network = load_part(folder.path / "ccl" / "corrector", type(world.need_corrector().network))
        world = replace(world, corrector=Corrector.of(network))
    return replace(world, generator=variants.pop(default), variant=default), variants

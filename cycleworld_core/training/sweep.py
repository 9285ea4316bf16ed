"""The paper's sweep over λ: the one experiment that has to train."""

from dataclasses import asdict, replace
from pathlib import Path

from cycleworld_core.errors import require
from cycleworld_core.evaluation.comparison import compare
from cycleworld_core.evaluation.report import Report
from cycleworld_core.evaluation.trials import Protocol
from cycleworld_core.models.world import World
from cycleworld_core.randomness import seed_for
from cycleworld_core.training.data.prompts import read_stories
from cycleworld_core.training.folder import open_folder
from cycleworld_core.training.recipes import RECIPES
from cycleworld_core.training.stages.ccl import ANCHORED, train_ccl
from cycleworld_core.training.stages.self_forcing import Supervision
from cycleworld_core.worlds.parts import part_hash

FACTORS = (0.5, 2)  # of the recipe's λ. With its 0.1, they give the paper's values.


def sweep_lambda(world: World, protocol: Protocol, out: Path) -> Report:
    """Tune the world's generator at each λ, resumably, and score the results without guidance.

    The CCL settings are those of the recipe that is named after the world's domain.
    """
    source, recipe = world.domain.clips(world), RECIPES.get(world.card.domain)
    require(
        source and recipe,
        f"The world {world.card.name} has no true clips to tune on. Use `cycleworld train paper --sweep` instead.",
    )
    world.need_corrector()
    assert recipe is not None
    config = replace(recipe.ccl, steps=recipe.ccl.steps or ANCHORED.steps)
    sweep = [factor * config.cycle_weight for factor in FACTORS]
    supervision = Supervision(read_stories(world, None), source, getattr(recipe, "window_chunks", 3))
    with open_folder(out, "a tuned world", replace(recipe.compute, device=str(world.device))) as folder:
        folder.note("world", dict(world.hashes))
        folder.note("teaching", {"prompts": seed_for(supervision.stories)})
        _, generators = train_ccl(folder, world, config, supervision, sweep=sweep, default="untuned")
        names = {0: "baseline", config.cycle_weight: "ccl", **{weight: f"ccl-{weight:g}" for weight in sweep}}
        arms = {}
        for weight, name in sorted(names.items()):
            generator = generators[name].to(world.generator.proj_out.weight)
            hashes = {**world.hashes, "generator": part_hash(folder.path / name / "result")}
            arms[f"λ = {weight:g}"] = replace(world, generator=generator, variant=name, hashes=hashes), None
    return compare(world, arms, **asdict(protocol), title="Weight of the cycle loss", keep=out / "finished-arms")

"""`train`."""

import os
import shlex
import subprocess
from argparse import Namespace

from cycleworld_core.io.files import read_json
from cycleworld_core.training.corrector import CorrectorRecipe
from cycleworld_core.worlds import catalogue


def train(args: Namespace) -> None:
    recipe = args.recipe
    result = recipe.train(args.out)
    if os.environ.get("RANK", "0") != "0":
        return
    if isinstance(recipe, CorrectorRecipe):
        use = {"--world": recipe.world, "--variant": recipe.variant, "--lora": recipe.lora, "--corrector": result}
    else:
        use = {"--world": result}
    if (world := catalogue.find(use["--world"])) and read_json(world / catalogue.CARD).get("actions"):
        use["--actions"] = "FILE"
    words = [str(word) for flag, value in use.items() if value for word in (flag, value)]
    join = subprocess.list2cmdline if os.name == "nt" else shlex.join
    print(f"Done. To use it: cycleworld generate {join(words)} --prompt TEXT --out DIR")

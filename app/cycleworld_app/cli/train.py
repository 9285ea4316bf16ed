"""`train`. Every field of a recipe is an option."""

import contextlib
import io
import os
import re
import shlex
import subprocess
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

import tyro

from cycleworld_app.cli.parser import Parser, size
from cycleworld_core.errors import Refusal, require
from cycleworld_core.training.corrector import CorrectorRecipe
from cycleworld_core.training.recipes import RECIPES


def train(args: Namespace) -> None:
    parser = Parser(prog=f"cycleworld train {args.recipe}", add_help=False)
    parser.add_argument("--out", type=Path)
    parser.add_argument("--device")
    parser.add_argument("--size", type=size)
    known, rest = parser.parse_known_args(args.options)
    recipe = _with_options(
        RECIPES[args.recipe], rest + (["--size", *map(str, known.size)] if known.size else []), parser.prog
    )
    require(known.out, "Name the folder to train in: --out DIR.")
    if known.device:
        recipe = replace(recipe, compute=replace(recipe.compute, device=known.device))
    result = recipe.train(known.out)
    if os.environ.get("RANK", "0") == "0":
        use = ["--world", result]
        if isinstance(recipe, CorrectorRecipe):
            given = {"--variant": recipe.variant, "--lora": recipe.lora}
            use = [
                "--world",
                recipe.world,
                *(x for item in given.items() if item[1] for x in item),
                "--corrector",
                result,
            ]
        join = subprocess.list2cmdline if os.name == "nt" else shlex.join
        print(f"Done. To use it: cycleworld generate {join([*map(str, use)])} --prompt TEXT --out DIR")


def _with_options(recipe: Any, options: list[str], prog: str) -> Any:
    summary = "Also takes --out DIR, which is required, and --device. Run the same command again to resume."
    try:
        with contextlib.redirect_stderr(said := io.StringIO()):
            return tyro.cli(type(recipe), default=recipe, args=options, prog=prog, description=summary)
    except SystemExit as error:
        if not error.code:
            raise
        words = re.sub(r"\x1b\[[\d;]*m|[─-╿]", " ", said.getvalue()).partition("For full helptext")[0].split()
        raise Refusal(f"{' '.join(words)[:300]} See `{prog} --help`.") from error

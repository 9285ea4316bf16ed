"""The command line's grammar. Each command names the function that runs it."""

import argparse
import os
import re
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NoReturn

from cycleworld_app.cli.recipe_options import add_fields, size, with_options
from cycleworld_core import __version__
from cycleworld_core.errors import Refusal
from cycleworld_core.registry import DEFAULT_WORLD, DOMAINS

RECIPES = (*(name for names in DOMAINS.values() for name in names), "paper", "corrector")
EXPERIMENTS = ("ablation", "lambda", "eta", "k", "window", "budgets", "modes", "approximations", "detection")


class Help(argparse.ArgumentDefaultsHelpFormatter):
    def _get_help_string(self, action: argparse.Action) -> str | None:
        return action.help if action.default is None or action.default is False else super()._get_help_string(action)


class Parser(argparse.ArgumentParser):
    """One that is given a `recipe` takes that recipe's fields as options. They need torch, so they come last of all."""

    def __init__(self, recipe: str | None = None, **options: Any) -> None:
        super().__init__(allow_abbrev=False, formatter_class=Help, **options)
        self.recipe, self.preset = recipe, None

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        if not self.recipe:
            return super().parse_known_args(args, namespace)
        if self.preset is None:
            from cycleworld_core.training.recipes import RECIPES

            self.preset = RECIPES[self.recipe]
            add_fields(self, self.preset)
        hyphenated = [re.sub(r"^--[^=]*", lambda flag: flag[0].replace("_", "-"), word) for word in args]
        given, unknown = super().parse_known_args(hyphenated, namespace)
        if unknown:
            flags = [flag for action in self._actions for flag in action.option_strings]
            near = "".join(f", perhaps for {flag}" for flag in get_close_matches(unknown[0], flags, 1))
            self.error(f"unrecognized argument {unknown[0]}{near}")
        given.recipe = with_options(self.preset, vars(given))
        return given, []

    def error(self, message: str) -> NoReturn:
        raise Refusal(f"{message}. See `{self.prog} --help`.")


def build_parser() -> Parser:
    parser = Parser(prog="cycleworld", description="Cycle-guided video generation.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    add = _command(commands, "app", "app:app", "start the playground", _world, _guidance)
    add("--host", help="address to listen on (default: this computer only)")
    add("--port", type=int, help="default: 7860, or the next free one")
    add("--share", action="store_true", help="also serve it at a public gradio.live link, which anyone can use")

    add = _command(commands, "generate", "generate:generate", "make videos", _timing, _world, _guidance)
    add("--prompt", action="append", metavar="TEXT", help="repeat it, once per segment")
    add("--script", type=Path, metavar="FILE", help="a file of prompts, instead of --prompt")
    add("--out", type=Path, required=True, metavar="DIR", help="the run folder")
    add("--seed", type=int, default=0, help="of the noise")
    add("--start", type=Path, metavar="FILE", help="a picture, clip or array to continue from")
    add("--overwrite", action="store_true", help="replace the run in --out; other files stay")
    add("--actions", type=Path, metavar="FILE", help="an array [time, size], for a world trained with actions")

    summary = "one seed with and without CGI, side by side: an MP4, a GIF and a strip"
    add = _command(commands, "compare", "compare:compare", summary, _timing, _world, _guidance)
    add("--prompt", action="append", metavar="TEXT", help="repeat it, once per segment (default: the world's examples)")
    add("--out", type=Path, required=True, metavar="DIR")
    add("--seed", type=int, default=0, help="of the noise")
    add("--start", type=Path, metavar="FILE", help="a picture or clip to continue from")
    add("--gif-width", type=int, default=640, help="in pixels, both sides together")
    add("--gif-speed", type=int, default=1, metavar="N", help="keep every Nth picture")
    add("--gif-colours", type=int, default=128, help="size of the GIF's palette")
    add("--columns", type=int, default=6, help="pictures in each row of the strip")

    add = _command(commands, "script", "script:script", "show how a prompt file is read", _timing, _json)
    add("file", type=Path)

    summary = "train a world or a corrector; run it again to resume"
    recipes = commands.add_parser("train", help=summary, description=summary).add_subparsers(
        required=True, description="`cycleworld train RECIPE --help` lists the settings of each."
    )
    for name in RECIPES:
        recipe = recipes.add_parser(
            name, recipe=name, usage="%(prog)s --out DIR [--SETTING VALUE ...]", prog=f"cycleworld train {name}"
        )
        recipe.set_defaults(run="train:train")
        add = recipe.add_argument
        add("--out", type=Path, required=True, metavar="DIR", help="run the same command again to resume")
        add(
            "--device", dest="compute.device", default=argparse.SUPPRESS, metavar="D", help="short for --compute.device"
        )

    _evaluations(commands.add_parser("eval", help="score a world").add_subparsers(required=True, metavar="KIND"))

    add = _command(commands, "bench", "bench:bench", "time each stage of generation", _world, _guidance, _json)
    add("--count", action="store_true", help="count work and memory at full size instead; needs no GPU")
    add("--random-weights", action="store_true", help="time a published world without downloading it")
    modes = ("unguided", "local", "fast", "paper", "paper-24gb")
    add("--mode", nargs="+", choices=modes, help="with random weights: time these modes, as --count counts them")
    add("--chunks", type=int, default=20, help="chunks to time")

    worlds = commands.add_parser("worlds", help="list worlds and their licences, or add one")
    worlds.set_defaults(run="worlds:show")
    _json(worlds)
    add = _command(
        worlds.add_subparsers(metavar="ACTION"), "add", "worlds:add", "download or convert a full-size world"
    )
    add("name", help="longlive, self-forcing, causvid, or a new name for --generator")
    add("--generator", type=Path, metavar="FILE", help="local weights, instead of the download")
    add("--entry", help="the entry of that file which holds them")
    add("--lora", type=Path, metavar="FILE", help="a LoRA to merge in")
    add("--wan", type=Path, metavar="DIR", help="a local copy of Wan2.1-T2V-1.3B-Diffusers")
    add("--taehv", type=Path, metavar="FILE", help="a local taew2_1.pth")
    add("--like", metavar="WORLD", help="whose sampler settings a new name takes (default: self-forcing)")
    add("--licence", help="the licence to record for a new name")
    return parser


def _evaluations(kinds: Any) -> None:
    def trials(parser: Parser, seconds: float) -> None:
        parser.add_argument("--seeds", type=int, default=64, help="how many videos")
        parser.add_argument("--first-seed", type=int, default=1_000_000, help="tune on seeds below the default")
        parser.add_argument("--seconds", type=float, default=seconds, help="length of each video")
        parser.add_argument("--switch-every", type=float, default=10, metavar="S", help="seconds per prompt")

    def results(parser: Parser) -> None:
        parser.add_argument("--out", type=Path, metavar="DIR", help="also write the table, the JSON and a figure here")
        parser.add_argument("--overwrite", action="store_true", help="replace that folder's report")
        parser.add_argument("--data", type=Path, metavar="PATH", help="the truth for a world trained on your data")
        _json(parser)

    def videos(parser: Parser) -> None:
        parser.add_argument("--prompts", type=Path, required=True, metavar="FILE", help="one per line")
        parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="run it again to resume")
        parser.add_argument("--videos", type=Path, metavar="DIR", help="score these videos instead of generating")
        parser.add_argument("--seconds", type=float, default=5, help="the paper uses 5 and 60")
        parser.add_argument("--batch", type=int, default=1, help="videos generated at once")
        _json(parser)

    shared = (_world, _guidance)
    add = _command(
        kinds,
        "physics",
        "evaluate:physics",
        "the true physics scores of a small world",
        lambda p: trials(p, 10),
        results,
        *shared,
    )
    add("--ceiling", action="store_true", help="score true simulations passed through the codec instead")
    _command(kinds, "drift", "evaluate:drift", "does the cycle help here?", lambda p: trials(p, 30), results, *shared)
    _command(
        kinds, "bound", "evaluate:bound", "measure the paper's drift bound", lambda p: trials(p, 9), results, *shared
    )
    add = _command(
        kinds,
        "experiment",
        "evaluate:experiment",
        "one of the paper's experiments",
        lambda p: trials(p, 60),
        results,
        _world,
    )
    add("name", choices=EXPERIMENTS)

    add = _command(kinds, "vbench", "protocols:vbench", "VBench, or VBench-Long past 6 s", videos, *shared)
    add("--python", type=Path, required=True, metavar="FILE", help="the Python of VBench's own environment")
    add("--scorer", type=Path, required=True, metavar="DIR", help="a checkout of VBench")
    add("--long-prompts", type=Path, metavar="FILE", help="rewrites to generate from, in the same order")
    add("--samples", type=int, default=5, help="videos per prompt")
    add("--dimensions", nargs="+", metavar="NAME", help="default: all 16")
    add = _command(
        kinds, "videophy", "protocols:videophy", "physical commonsense, by VideoPhy-2's rater", videos, *shared
    )
    add("--python", type=Path, required=True, metavar="FILE", help="the Python of VideoPhy-2's own environment")
    add("--scorer", type=Path, required=True, metavar="DIR", help="the folder with its inference.py")
    add("--checkpoint", type=Path, required=True, metavar="DIR", help="the model videophy_2_auto")
    add = _command(kinds, "pace", "protocols:pace", "PACE, judged by Gemini", videos, *shared)
    add("--model", default="gemini-3.8-flash", help="the judge")
    add("--fps", type=float, default=8, help="pictures per second that the judge sees")
    add("--instructions", type=Path, metavar="FILE", help="your own instructions for the judge")
    add("--yes", action="store_true", help="send the clips to Google without asking")


def _command(commands: Any, name: str, run: str, summary: str, *groups: Any) -> Any:
    parser = commands.add_parser(name, help=summary, description=summary)
    parser.set_defaults(run=run)
    for group in groups:
        group(parser)
    return parser.add_argument


def _world(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("world").add_argument
    add(
        "--world",
        default=os.environ.get("CYCLEWORLD_WORLD", DEFAULT_WORLD),
        help="a name, folder or Hub id",
    )
    add("--variant", help="which of the world's generators")
    add("--corrector", metavar="NAME|DIR", help="one that the world stores, or a folder from `train corrector`")
    add("--lora", type=Path, metavar="FILE", help="an adapter to merge into the generator")
    add("--size", type=size, metavar="WxH")
    add("--device", help="cpu, cuda or mps (default: cpu for small worlds, cuda for full-size ones)")
    add("--decoder", choices=("fast", "full"), default="fast", help="TAEHV or the Wan VAE")
    add("--steps", type=int, help="use fewer denoising steps")
    add("--context", type=int, metavar="FRAMES", help="the attention span, in latent frames")
    add("--compile", action="store_true", help="compile the networks, which takes minutes the first time")


def _guidance(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("guidance").add_argument
    add("--cgi", action=argparse.BooleanOptionalAction, help="default: on where it has been shown to help")
    add("--eta", type=float, help="step size (the paper's is 10)")
    add("--k", type=int, help="updates per denoising step (the paper's is 1)")
    add("--window", type=int, nargs=2, metavar=("FIRST", "LAST"), help="the guided denoising steps, counted from 1")
    add("--target", choices=("noisy", "clean"), help="descend on z as in the paper, or on the clean estimate")
    add("--scale", type=float, help="the step scale s, instead of the measured one")


def _timing(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seconds", type=float, metavar="S", help="duration (default: until the last prompt ends)")
    parser.add_argument(
        "--switch-every", type=float, metavar="S", help="seconds per prompt (default: 5, or equal shares)"
    )


def _json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")

"""`bench`."""

import json
from argparse import Namespace
from dataclasses import replace

from cycleworld_app.cli import options
from cycleworld_app.cli.evaluate import show
from cycleworld_core.errors import require
from cycleworld_core.evaluation.profiling.speed import time_stages
from cycleworld_core.evaluation.report import Report
from cycleworld_core.models.world import World
from cycleworld_core.worlds import catalogue
from cycleworld_core.worlds.acceleration import accelerate
from cycleworld_core.worlds.blank import blank_world
from cycleworld_core.worlds.devices import choose_device, choose_dtype
from cycleworld_core.worlds.loading import adjusted


def bench(args: Namespace) -> None:
    if args.count:
        from cycleworld_core.evaluation.profiling.counting import count_modes

        modes = count_modes()
        report = Report("Work and memory per chunk", {"world": "longlive", "size": (832, 480)}, modes)
        print(json.dumps({"modes": modes}) if args.json else report.markdown())
        return
    blank = args.random_weights or (args.world in catalogue.PUBLISHED and not catalogue.find(args.world))
    world = _blank(args) if blank else options.setup(args)[0]
    args.cgi = world.corrector is not None if args.cgi is None else args.cgi
    report = time_stages(world, options.guidance_for(world, args), args.chunks)
    show(args, replace(report, notes=["The weights are random, and no text encoder runs."] * blank))


def _blank(args: Namespace) -> World:
    unused = [name for name in ("variant", "corrector", "lora") if getattr(args, name)] + ["decoder"] * (
        args.decoder != "fast"
    )
    require(not unused, f"With random weights there is nothing for --{''.join(unused[:1])} to choose.")
    options.guidance_options(args)
    device = choose_device(args.device, needs_gpu=True)
    world = blank_world(args.world, device, choose_dtype(device, "bfloat16"), light=args.target == "clean")
    world = replace(world, card=adjusted(world.card, args.steps, args.context)).resized(args.size or world.card.size)
    accelerate(world, args.compile)
    return world

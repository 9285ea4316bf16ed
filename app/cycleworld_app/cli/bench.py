"""`bench`."""

import gc
import json
from argparse import Namespace
from dataclasses import replace

from cycleworld_app.cli import options
from cycleworld_app.cli.evaluate import show
from cycleworld_core.errors import require
from cycleworld_core.evaluation.profiling.modes import MODES, Mode
from cycleworld_core.evaluation.profiling.speed import hardware, time_chunks, time_stages
from cycleworld_core.evaluation.report import Report, world_settings
from cycleworld_core.models.world import World
from cycleworld_core.worlds import catalogue
from cycleworld_core.worlds.acceleration import accelerate
from cycleworld_core.worlds.devices import choose_device, choose_dtype
from cycleworld_core.worlds.loading import adjusted

RANDOM = "The weights are random, and no text encoder runs."


def bench(args: Namespace) -> None:
    if args.count:
        _count(args)
    elif args.mode:
        _modes(args)
    else:
        _stages(args)


def _count(args: Namespace) -> None:
    from cycleworld_core.evaluation.profiling.counting import count_modes

    modes = count_modes(args.mode or MODES)
    report = Report("Work and memory per chunk", {"world": "longlive", "size": (832, 480)}, modes)
    print(json.dumps({"modes": modes}) if args.json else report.markdown())


def _modes(args: Namespace) -> None:
    require(args.cgi is None and not options.guidance_options(args), "--mode sets the guidance. Leave its options out.")
    rows = {}
    for name in args.mode:
        mode = MODES[name]
        world = _random_world(args, mode)
        rows[name] = time_chunks(world, mode.guidance, args.chunks, mode.monitor)
        machine = {
            "hardware": hardware(world.device),
            "precision": world.precision,
            "compiled": world.generator.compiled,
        }
        settings = world_settings(world) | machine
        del world, settings["guidance"]
        gc.collect()  # The next mode's peak must not count these weights.
    show(args, Report("Time per chunk, with decoding", {**settings, "chunks": args.chunks}, rows, [RANDOM]))


def _stages(args: Namespace) -> None:
    random = args.random_weights or (args.world in catalogue.PUBLISHED and not catalogue.find(args.world))
    if random:
        options.guidance_options(args)
        world = _random_world(args, MODES["fast" if args.target == "clean" else "paper"])
    else:
        world, _ = options.setup(args)
    args.cgi = world.corrector is not None if args.cgi is None else args.cgi
    report = time_stages(world, options.guidance_for(world, args), args.chunks)
    show(args, replace(report, notes=[RANDOM]) if random else report)


def _random_world(args: Namespace, mode: Mode) -> World:
    names = ", ".join(catalogue.PUBLISHED)
    require(args.world in catalogue.PUBLISHED, f"Random weights stand in for one of {names}. Name it with --world.")
    for name, default in {"variant": None, "corrector": None, "lora": None, "decoder": "fast"}.items():
        require(getattr(args, name) == default, f"With random weights there is nothing for --{name} to choose.")
    device = choose_device(args.device, needs_gpu=True)
    world = mode.world(args.world, device, choose_dtype(device, "bfloat16"))
    world = replace(world, card=adjusted(world.card, args.steps, args.context)).resized(args.size or world.card.size)
    accelerate(world, args.compile)
    return world

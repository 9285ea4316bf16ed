"""`eval physics`, `eval drift`, `eval bound` and `eval experiment`."""

import json
from argparse import Namespace
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

from cycleworld_app.cli import options
from cycleworld_core.errors import require
from cycleworld_core.evaluation import experiments
from cycleworld_core.evaluation.bound import measure_bound
from cycleworld_core.evaluation.comparison import score_report
from cycleworld_core.evaluation.drift import measure_drift
from cycleworld_core.evaluation.report import Report, check_free
from cycleworld_core.evaluation.trials import Protocol
from cycleworld_core.io.files import claimed
from cycleworld_core.models.world import World
from cycleworld_core.sampling.guiding import preferred_guidance
from cycleworld_core.worlds.loading import load_world


def physics(args: Namespace) -> None:
    protocol, world = _protocol(args), _load(args)
    _deliver(args, "physics", partial(score_report, world, protocol, options.guidance_for(world, args), args.ceiling))


def drift(args: Namespace) -> None:
    _off_and_on(args, "drift", partial(measure_drift, keep=args.out))


def bound(args: Namespace) -> None:
    _off_and_on(args, "bound", measure_bound)


def experiment(args: Namespace) -> None:
    if args.name == "lambda":
        return _sweep(args)
    _deliver(
        args, args.name, partial(experiments.experiment, args.name, partial(_load, args), _protocol(args), args.out)
    )


def _off_and_on(args: Namespace, name: str, measure: Callable[..., Report]) -> None:
    require(args.cgi is not False, f"The {name} is always measured with CGI off and on. Leave --no-cgi out.")
    protocol, world = _protocol(args), _load(args)
    guidance = options.guidance_for(world, args) or preferred_guidance(world)
    _deliver(args, name, partial(measure, world, protocol, guidance))


def _sweep(args: Namespace) -> None:
    from cycleworld_core.training.sweep import sweep_lambda

    require(args.out, "This experiment trains. Name a folder for it: --out DIR.")
    for name in ("lora", "steps", "context", "compile"):
        require(not getattr(args, name), f"This experiment tunes the world as it is stored. Leave --{name} out.")
    world = _load(args)
    if not args.variant and "untuned" in world.variants:
        world = _load(args, variant="untuned")
    _deliver(args, "lambda", partial(sweep_lambda, world, _protocol(args), args.out / "training"))


def show(args: Namespace, report: Report) -> None:
    print(json.dumps(report.to_json()) if args.json else report.markdown())


def _deliver(args: Namespace, name: str, measure: Callable[[], Report]) -> None:
    """A folder that is unwritable, or holds this report, is refused before the work."""
    with claimed(args.out) if args.out else nullcontext():
        if args.out:
            check_free(args.out, name, args.overwrite)
        show(args, report := measure())
        if args.out:
            report.save(args.out, name, args.overwrite)


def _load(args: Namespace, **changes: object) -> World:
    world = load_world(args.world, **{**options.world_options(args), **changes})
    require(
        not args.data or world.domain.takes_data, f"The truth of {world.card.name} is no data set. Leave --data out."
    )
    return replace(world, data=args.data)


def _protocol(args: Namespace) -> Protocol:
    return Protocol(args.seeds, args.seconds, args.switch_every, args.first_seed)

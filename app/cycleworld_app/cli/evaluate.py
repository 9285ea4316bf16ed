"""`eval physics`, `eval bound` and `eval experiment`."""

import json
from argparse import Namespace
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

from cycleworld_app.cli import options
from cycleworld_core.cycle.guidance import Guidance
from cycleworld_core.errors import require
from cycleworld_core.evaluation import experiments
from cycleworld_core.evaluation.bound import measure_bound
from cycleworld_core.evaluation.report import Report
from cycleworld_core.evaluation.trials import Protocol
from cycleworld_core.io.files import claimed
from cycleworld_core.worlds.loading import load_world


def physics(args: Namespace) -> None:
    protocol, (world, guidance) = _protocol(args), options.setup(args)
    _deliver(args, "physics", lambda: experiments.physics(world, protocol, guidance, args.ceiling))


def bound(args: Namespace) -> None:
    require(args.cgi is not False, "The bound is always measured with CGI off and on. Leave --no-cgi out.")
    protocol, (world, guidance) = _protocol(args), options.setup(args)
    _deliver(args, "bound", lambda: measure_bound(world, protocol, guidance or Guidance()))


def experiment(args: Namespace) -> None:
    if args.name == "lambda":
        return _sweep(args)
    protocol, load = _protocol(args), partial(load_world, args.world, **options.world_options(args))
    _deliver(args, args.name, lambda: experiments.experiment(args.name, load, protocol))


def _sweep(args: Namespace) -> None:
    from cycleworld_core.training.sweep import sweep_lambda

    require(args.out, "This experiment trains. Name a folder for it: --out DIR.")
    unused = [name for name in ("corrector", "lora", "steps", "context", "compile") if getattr(args, name)]
    require(not unused, f"This experiment tunes the world as it is stored. Leave --{''.join(unused[:1])} out.")
    sweep = partial(sweep_lambda, args.world, args.variant or "untuned", args.device, _protocol(args))
    _deliver(args, "lambda", lambda: sweep(args.out / "training"))


def show(args: Namespace, name: str, report: Report) -> None:
    print(json.dumps(report.to_json()) if args.json else report.markdown())
    if getattr(args, "out", None):
        from cycleworld_app.plots import report_chart

        report.save(args.out, name)
        report_chart(report).write_html(args.out / f"{name}.html")


def _deliver(args: Namespace, name: str, measure: Callable[[], Report]) -> None:
    """An unwritable folder is refused before the work."""
    with claimed(args.out) if args.out else nullcontext():
        show(args, name, measure())


def _protocol(args: Namespace) -> Protocol:
    return Protocol(args.seeds, args.seconds, args.switch_every, args.first_seed)

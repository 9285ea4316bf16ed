"""The `cycleworld` command. Commands import torch only once they run, so that --help is quick."""

import logging
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

from cycleworld_app.cli.parser import build_parser
from cycleworld_core.errors import Refusal, explain


def main(arguments: Sequence[str] | None = None) -> int:
    logging.basicConfig(format="%(message)s")
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # Windows pipes lack Greek.
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Close the files as after Ctrl-C.
    try:
        args = build_parser().parse_args(arguments)
        module, _, function = args.run.partition(":")
        getattr(import_module(f"{__name__}.{module}"), function)(args)
    except KeyboardInterrupt:
        print("Stopped. What was finished is kept.", file=sys.stderr)
        return 130
    except Exception as error:
        print(f"cycleworld: {explain(error)}", file=sys.stderr)
        return 2 if isinstance(error, Refusal) else 1
    return 0

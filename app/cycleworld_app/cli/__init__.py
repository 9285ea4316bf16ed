"""The `cycleworld` command. Commands import torch only once they run, so that --help is quick."""

import gc
import logging
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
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
        with _long_lived() if arguments is None else nullcontext():
            command = getattr(import_module(f"{__name__}.{module}"), function)
        command(args)
    except KeyboardInterrupt:
        print("Stopped. What was finished is kept.", file=sys.stderr)
        return 130
    except Exception as error:
        print(f"cycleworld: {explain(error)}", file=sys.stderr)
        return 2 if isinstance(error, Refusal) else 1
    return 0


@contextmanager
def _long_lived() -> Iterator[None]:
    """Searching the imported libraries for garbage, while they load and at exit, takes a quarter of a short command."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()

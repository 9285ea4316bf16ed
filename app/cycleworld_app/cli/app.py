"""`app`."""

from argparse import Namespace

from cycleworld_app.cli import options
from cycleworld_app.web.server import serve
from cycleworld_app.web.shelf import Shelf
from cycleworld_core.errors import require_number


def app(args: Namespace) -> None:
    require_number("--port", 7860 if args.port is None else args.port, 1, 65535, whole=True)
    options.guidance_options(args)
    shelf = Shelf(args.world, options.world_options(args))
    serve(shelf, options.guidance_for(shelf.first, args), args.host, args.port)

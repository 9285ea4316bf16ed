"""`app`."""

from argparse import Namespace

from cycleworld_app.cli import options
from cycleworld_app.web.server import serve
from cycleworld_app.web.worlds import WorldLoader
from cycleworld_core.errors import require_number


def app(args: Namespace) -> None:
    require_number("--port", 7860 if args.port is None else args.port, 1, 65535, whole=True)
    options.guidance_options(args)
    worlds = WorldLoader(args.world, **options.world_options(args))
    worlds.first_guidance = options.guidance_for(worlds.first, args)
    serve(worlds, args.host, args.port, args.share)

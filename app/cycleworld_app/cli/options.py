"""From the shared options to a world and its guidance."""

from argparse import Namespace
from dataclasses import replace
from typing import Any

from cycleworld_core.cycle.guidance import Guidance
from cycleworld_core.errors import require
from cycleworld_core.models.world import World
from cycleworld_core.sampling.guiding import check_guidance, default_guidance, preferred_guidance
from cycleworld_core.worlds.loading import load_world

WORLD = ("variant", "corrector", "lora", "size", "device", "decoder", "steps", "context", "compile")
GUIDANCE = ("eta", "k", "window", "target", "scale")


def world_options(args: Namespace) -> dict[str, Any]:
    return {name: getattr(args, name) for name in WORLD}


def guidance_options(args: Namespace) -> dict[str, Any]:
    """Checked at once, since loading a world can take long."""
    given = {name: value for name in GUIDANCE if (value := getattr(args, name)) is not None}
    require(args.cgi is not False or not given, f"--no-cgi leaves nothing for --{next(iter(given), '')} to act on.")
    Guidance(**given)
    return given


def guidance_for(world: World, args: Namespace) -> Guidance | None:
    """Any guidance option turns CGI on."""
    given = guidance_options(args)
    if not given and not args.cgi:
        return default_guidance(world) if args.cgi is None else None
    guidance = replace(preferred_guidance(world), **given)
    check_guidance(world, guidance)
    return guidance


def setup(args: Namespace) -> tuple[World, Guidance | None]:
    guidance_options(args)
    world = load_world(args.world, **world_options(args))
    return world, guidance_for(world, args)

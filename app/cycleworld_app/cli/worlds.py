"""`worlds` and `worlds add`."""

import json
from argparse import Namespace

from cycleworld_core.worlds import catalogue


def show(args: Namespace) -> None:
    worlds = catalogue.listing()
    if args.json:
        print(json.dumps({"worlds": worlds}))
        return
    for world in worlds:
        state = "ready" if world["installed"] else f"add it with `cycleworld worlds add {world['name']}`"
        needs = "needs a 24 GB GPU" if world["needs_gpu"] else "runs on any CPU"
        print(f"{world['name']:14}{world['description']}\n{'':14}{world['licence']}; {needs}; {state}")


def add(args: Namespace) -> None:
    from cycleworld_core.worlds.published import Files, add_world

    add_world(args.name, Files(args.generator, args.entry, args.lora, args.wan, args.taehv), args.like, args.licence)
    print(f"Done. To use it: cycleworld app --world {args.name}")

"""`script`."""

import json
import sys
from argparse import Namespace
from pathlib import Path

import cycleworld_core as cw
from cycleworld_core.io.notation import format_timeline


def script(args: Namespace) -> None:
    timelines = read(args, args.file)
    if args.json:
        print(json.dumps({"videos": [timeline.to_json() for timeline in timelines]}))
        return
    for number, timeline in enumerate(timelines, 1):
        print(f"Video {number}, {timeline.seconds:g} s")
        for segment, line in zip(timeline.segments, format_timeline(timeline).split("\n"), strict=True):
            print(f"{segment.start:9g} s  {line}")


def read(args: Namespace, path: Path) -> list[cw.Timeline]:
    found = cw.read_script(path, args.switch_every, args.seconds)
    if found.not_applied:
        print(f"{path}: not applied: {', '.join(sorted(found.not_applied))}.", file=sys.stderr)
    return found.videos

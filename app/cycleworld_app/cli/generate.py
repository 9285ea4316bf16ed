"""`generate`."""

import sys
from argparse import Namespace
from contextlib import nullcontext
from itertools import chain
from pathlib import Path

from tqdm.auto import tqdm

import cycleworld_core as cw
from cycleworld_app.cli import options
from cycleworld_app.cli.script import read
from cycleworld_core.errors import require
from cycleworld_core.io.files import claimed
from cycleworld_core.io.recording import REPLACEMENT, check_output, is_vacant, own_files
from cycleworld_core.io.states import read_actions
from cycleworld_core.io.text import located
from cycleworld_core.sampling.overlap import deliver


def generate(args: Namespace) -> None:
    require(bool(args.prompt) != bool(args.script), "Give either --prompt, once per segment, or --script.")
    timelines = (
        read(args, args.script) if args.script else [cw.Timeline.every(args.switch_every, args.prompt, args.seconds)]
    )
    folders = _folders(args.out, len(timelines), args.overwrite)
    _protect_inputs(folders, [args.start, args.script, args.actions])
    world, guidance = options.setup(args)
    start = cw.read_start(world, args.start) if args.start else None
    actions = read_actions(args.actions) if args.actions else None
    for number, timeline in enumerate(timelines, 1):  # Every video is checked before the first is made.
        with located(f"{args.script}, video {number}") if args.script else nullcontext():
            cw.generate(world, timeline, args.seed, guidance, start=start, actions=actions)

    with (
        claimed(args.out) if len(timelines) > 1 else nullcontext(),
        # The bar waits, so that a refusal of the first folder stands alone.
        tqdm(total=sum(t.chunks(world) for t in timelines), unit="chunk", delay=1e-6) as bar,
    ):
        for folder, timeline in zip(folders, timelines, strict=True):
            rollout = cw.Rollout(world, args.seed, start=start, decode=False)
            new = cw.generate(world, timeline, guidance=guidance, rollout=rollout, actions=actions)
            with cw.Run.record(folder, world, args.seed, timeline, args.overwrite) as add:
                for line in _readings(world, timeline, opening=start is None):
                    bar.write(line, sys.stderr)
                deliver(rollout, chain(rollout.history[:], new), add, lambda _: bar.update())
    print(args.out)


def _folders(out: Path, videos: int, overwrite: bool) -> list[Path]:
    """One for each video, checked. Each video replaces only the run in its own."""
    if videos == 1:
        check_output(out, overwrite)
        return [out]
    folders = [out / f"video-{n:0{len(str(videos))}}" for n in range(1, videos + 1)]
    earlier = [folder for folder in sorted(out.glob("video-*")) if own_files(folder)]
    if not earlier:
        check_output(out, overwrite)
    require(
        overwrite or all(map(is_vacant, earlier)),
        f"The folder {out} already holds runs. Choose another, or pass --overwrite.",
    )
    for folder in folders:
        check_output(folder, overwrite)
    if others := sorted(set(earlier) - set(folders)):
        print(f"Earlier runs stay in {out}: {', '.join(folder.name for folder in others[:10])}.", file=sys.stderr)
    return folders


def _protect_inputs(folders: list[Path], inputs: list[Path | None]) -> None:
    given = {path.resolve() for path in inputs if path}
    for folder in folders:
        for path in (place / name for place in (folder, folder / REPLACEMENT) for name in own_files(place)):
            require(path.resolve() not in given, f"{path} is an input, and would be replaced. Choose another --out.")


def _readings(world: cw.World, timeline: cw.Timeline, opening: bool) -> list[str]:
    """How each prompt is read. A world that reads any prompt has something to say only if it cuts one short."""
    encoder, lines = world.text_encoder, []
    for segment in timeline.segments:
        for prompt in segment.prompts:
            reading = encoder.read(prompt, opening and segment.start == 0)
            line = f"{segment.start:g} s: read as {reading.text[:100]!r}." if reading.text else f"{segment.start:g} s:"
            if reading.ignored:
                lines.append(f"{line} No effect: {' '.join(reading.ignored[:20])}")
            elif reading.text and not encoder.reads_anything:
                lines.append(line)
    return lines

"""`generate`."""

import sys
from argparse import Namespace
from contextlib import ExitStack, nullcontext
from itertools import chain

from tqdm.auto import tqdm

import cycleworld_core as cw
from cycleworld_app.cli import options
from cycleworld_app.cli.script import read
from cycleworld_core.errors import require
from cycleworld_core.io.files import claimed
from cycleworld_core.io.run import check_output, remove_runs
from cycleworld_core.io.text import located
from cycleworld_core.sampling.overlap import deliver


def generate(args: Namespace) -> None:
    require(bool(args.prompt) != bool(args.script), "Give either --prompt, once per segment, or --script.")
    timelines = (
        read(args, args.script) if args.script else [cw.Timeline.every(args.switch_every, args.prompt, args.seconds)]
    )
    check_output(args.out, args.overwrite)
    world, guidance = options.setup(args)
    start = args.start and cw.read_start(world, args.start)
    for number, timeline in enumerate(timelines, 1):  # Every video is checked before the first is made.
        with located(f"{args.script}, video {number}") if args.script else nullcontext():
            timeline.check(world)
            _mention_ignored(world, timeline, opening=start is None)
    # Not iterated: the call alone refuses a start that fills the shortest video, before any run is replaced.
    cw.generate(world, min(timelines, key=lambda t: t.seconds), args.seed, guidance, start=start)

    with ExitStack() as stack:
        folders = [args.out]
        if len(timelines) > 1:
            stack.enter_context(claimed(args.out))
            check_output(args.out, args.overwrite)
            remove_runs(args.out)
            folders = [args.out / f"video-{n:0{len(str(len(timelines)))}}" for n in range(1, len(timelines) + 1)]
        # The bar waits, so that a refusal of the first folder stands alone.
        bar = stack.enter_context(tqdm(total=sum(t.chunks(world) for t in timelines), unit="chunk", delay=1e-6))
        for folder, timeline in zip(folders, timelines, strict=True):
            rollout = cw.Rollout(world, args.seed, start=start, decode=False)
            chunks = chain(rollout.history[:], cw.generate(world, timeline, guidance=guidance, rollout=rollout))
            with cw.Run.record(folder, world, args.seed, timeline, args.overwrite) as add:
                deliver(rollout, chunks, add, lambda _: bar.update())
    print(args.out)


def _mention_ignored(world: cw.World, timeline: cw.Timeline, opening: bool) -> None:
    for segment in timeline.segments:
        for prompt in segment.prompts:
            reading = world.text_encoder.read(prompt, opening and not segment.start)
            if reading.ignored and reading.text:
                print(f"Read as {reading.text[:80]!r}. No effect: {' '.join(reading.ignored[:20])}", file=sys.stderr)

"""`compare`."""

from argparse import Namespace
from pathlib import Path
from tempfile import TemporaryDirectory

from tqdm.auto import tqdm

from cycleworld_app import controls
from cycleworld_app.cli import options
from cycleworld_core.errors import require, require_number
from cycleworld_core.io.files import claimed
from cycleworld_core.io.start import read_start
from cycleworld_core.playground import export
from cycleworld_core.playground.labels import acts
from cycleworld_core.playground.session import Rival, Session
from cycleworld_core.sampling.guiding import preferred_guidance
from cycleworld_core.sampling.timeline import Timeline

MP4, GIF, STRIP = NAMES = ("comparison.mp4", "comparison.gif", "comparison.png")


def compare(args: Namespace) -> None:
    require_number("--gif-width", args.gif_width, 160, 2048, whole=True)
    require_number("--gif-speed", args.gif_speed, 1, 1000, whole=True)
    require_number("--gif-colours", args.gif_colours, 2, 256, whole=True)
    require_number("--columns", args.columns, 2, 40, whole=True)
    require(args.cgi is not False, "--no-cgi leaves nothing to compare: the left side is unguided already.")
    _refuse_to_replace(args.out)
    world, guidance = options.setup(args)
    world.need_corrector()
    guidance = guidance or preferred_guidance(world)
    require(acts(guidance), "With --eta 0 or --k 0 both sides are unguided. Give a number above 0.")
    prompts, seconds = args.prompt, args.seconds
    if not prompts:
        prompts = world.card.examples[: controls.EXAMPLE_PROMPTS]
        seconds = controls.EXAMPLE_SECONDS if seconds is None and args.switch_every is None else seconds
    timeline = Timeline.every(args.switch_every, prompts, seconds)
    start = read_start(world, args.start) if args.start else None
    session = Session.begin(world, timeline, args.seed, start, Rival(eta=0))

    # The files appear together, once all are whole.
    with claimed(args.out), TemporaryDirectory(dir=args.out, prefix=".comparison-") as unfinished:
        with tqdm(total=session.length, unit="chunk") as bar:
            while not session.finished:
                session.advance(guidance)
                bar.update(session.made - bar.n)
        export.write_mp4(session, Path(unfinished, MP4))
        export.write_gif(session, Path(unfinished, GIF), args.gif_width, args.gif_speed, args.gif_colours)
        export.write_strip(session, Path(unfinished, STRIP), args.columns)
        _refuse_to_replace(args.out)
        for name in NAMES:
            print(Path(unfinished, name).rename(args.out / name))


def _refuse_to_replace(folder: Path) -> None:
    for path in (folder / name for name in NAMES):
        require(not path.exists(), f"{path} exists already. Choose another --out, or delete it.")

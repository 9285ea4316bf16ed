"""`eval vbench`, `eval videophy` and `eval pace`. Whatever is missing is refused before any video is made."""

import json
import os
import sys
from argparse import Namespace
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from itertools import count
from pathlib import Path
from typing import Any

import torch

from cycleworld_app.cli import options
from cycleworld_app.cli.evaluate import show
from cycleworld_core.errors import require, require_number
from cycleworld_core.evaluation.external import vbench as bench
from cycleworld_core.evaluation.external.clips import cut_clips, pieces, sample_prompts
from cycleworld_core.evaluation.external.pace import INSTRUCTIONS, Judge, judge_clips
from cycleworld_core.evaluation.external.suite import Scorer, Video, make_videos, require_videos
from cycleworld_core.evaluation.external.videophy import rate_clips
from cycleworld_core.evaluation.report import ENDINGS, Report
from cycleworld_core.io.files import claimed, read_json
from cycleworld_core.io.text import read_prompts, read_text
from cycleworld_core.processes import process_group, processes, rank


def vbench(args: Namespace) -> None:
    prompts = read_prompts(args.prompts)
    rewrites: Sequence[str | None] = read_prompts(args.long_prompts) if args.long_prompts else [None] * len(prompts)
    require(len(rewrites) == len(prompts), f"There are {len(prompts)} prompts but {len(rewrites)} long ones.")
    require_number("--samples", args.samples, 1, 25, whole=True)
    require(
        args.samples <= bench.SAMPLES or args.seconds > bench.LONG_FROM,
        f"VBench reads only {bench.SAMPLES} videos of each prompt. Lower --samples.",
    )
    dimensions = args.dimensions or list(bench.RANGES)
    require(set(dimensions) <= set(bench.RANGES), f"VBench's dimensions are: {', '.join(bench.RANGES)}.")
    scorer = bench.scorer_for(args.python, args.scorer, args.seconds)
    scorer.check()
    videos = [
        Video(p, i, long) for p, long in dict(zip(prompts, rewrites, strict=True)).items() for i in range(args.samples)
    ]
    _run(
        args,
        "vbench",
        videos,
        lambda folder, used: bench.score_videos(scorer, videos, folder, dimensions, args.out, used),
    )


def videophy(args: Namespace) -> None:
    videos, scorer = sample_prompts(read_prompts(args.prompts)), Scorer(args.python, args.scorer, "inference.py")
    require(args.checkpoint.is_dir(), f"There is no folder {args.checkpoint}. Download videophysics/videophy_2_auto.")
    scorer.check()

    def score(folder: Path, used: dict[str, Any]) -> Report:
        return rate_clips(scorer, args.checkpoint, cut_clips(videos, folder, args.seconds, args.out), args.out, used)

    _run(args, "videophy", videos, score)


def pace(args: Namespace) -> None:
    videos = sample_prompts(read_prompts(args.prompts))
    judge = Judge(args.model, args.fps, read_text(args.instructions) if args.instructions else INSTRUCTIONS)
    client = judge.connect()
    require_number("--seconds", args.seconds, 1, 3600)
    clips = sum(len(pieces(video, args.seconds)) or 1 for video in videos)
    print(f"This sends up to {clips} clips and their prompts to Google, which may charge for them.", file=sys.stderr)
    if not args.yes:
        require(sys.stdin.isatty() and "RANK" not in os.environ, "Nothing was sent. Pass --yes to agree.")
        print("Send them? [y/N] ", end="", file=sys.stderr, flush=True)
        require(sys.stdin.readline().strip().lower() in ("y", "yes"), "Nothing was sent.")
    if not args.videos and not all((args.out / "videos" / video.name).exists() for video in videos):
        judge.try_model(client)

    def score(folder: Path, used: dict[str, Any]) -> Report:
        return judge_clips(judge, client, cut_clips(videos, folder, args.seconds, args.out), args.out, used)

    _run(args, "pace", videos, score)


def _run(args: Namespace, name: str, videos: Sequence[Video], score: Callable[[Path, dict[str, Any]], Report]) -> None:
    require_number("--seconds", args.seconds, 1, 3600)
    device = torch.device(args.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    with ExitStack() as stack:
        with process_group(device) as mine:
            leader = rank() == 0
            stack.enter_context(claimed(args.out) if leader else nullcontext())
            args.device = str(mine) if processes() > 1 else args.device
            folder, used = args.videos or args.out / "videos", {"videos": str(args.videos), "seconds": args.seconds}
            if not args.videos:
                used = make_videos(*options.setup(args), videos, folder, args.seconds, args.batch)
        if leader:
            require_videos(videos, folder)
            torch.cuda.empty_cache()  # The scorer needs the GPU.
            report = score(folder, {**used, "prompts": args.prompts.name, "video_count": len(videos)})
            show(args, report)
            _set_aside_if_different(report, args.out, name)
            report.save(args.out, name, overwrite=True)


def _set_aside_if_different(report: Report, out: Path, name: str) -> None:
    """The newest report has the plain name. Earlier ones that differ from it become NAME-1, NAME-2 and so on."""
    stored = out / f"{name}.json"
    if stored.exists() and read_json(stored) == json.loads(json.dumps(report.to_json())):
        return
    earlier = [path for ending in ENDINGS if (path := out / f"{name}.{ending}").exists()]
    if earlier:
        number = next(n for n in count(1) if not any(out.glob(f"{name}-{n}.*")))
        for path in earlier:
            path.rename(path.with_stem(f"{name}-{number}"))
        print(f"The earlier report in {out} differs, and is kept as {name}-{number}.", file=sys.stderr)

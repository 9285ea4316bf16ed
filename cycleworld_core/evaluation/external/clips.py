"""The 5 s clips that the paper's two physics metrics judge (Appendix E)."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
from tqdm.auto import tqdm

from cycleworld_core.errors import require
from cycleworld_core.evaluation.external.suite import Video
from cycleworld_core.evaluation.statistics import Tally
from cycleworld_core.io.files import replacing
from cycleworld_core.io.video import read_pictures, write_video
from cycleworld_core.randomness import seed_for
from cycleworld_core.worlds.parts import file_hash

PROMPTS, SECONDS, PER_VIDEO, FPS = 150, 5, 3, 16


@dataclass(frozen=True)
class Clip:
    video: int
    prompt: str
    path: Path


def sample_prompts(prompts: Sequence[str]) -> list[Video]:
    distinct = list(dict.fromkeys(prompts))
    return [Video(prompt) for prompt in random.Random(0).sample(distinct, min(PROMPTS, len(distinct)))]


def pieces(video: Video, seconds: float) -> list[int]:
    """Which 5 s pieces of a long video are judged. A short one is judged whole, and has none."""
    count = int(seconds // SECONDS)
    return (
        sorted(random.Random(seed_for(video.prompt)).sample(range(count), min(PER_VIDEO, count))) if count > 1 else []
    )


def cut_clips(videos: Sequence[Video], folder: Path, seconds: float, out: Path) -> list[Clip]:
    clips = []
    for number, video in enumerate(tqdm(videos, "cutting clips", leave=False)):
        source, wanted = folder / video.name, pieces(video, seconds)
        digest = file_hash(source)[:16] if wanted else ""
        paths = {piece: out / "clips" / f"{digest}-{piece}.mp4" for piece in wanted}
        if not all(path.exists() for path in paths.values()):
            (out / "clips").mkdir(exist_ok=True)
            pictures = read_pictures(source, fps=FPS)
            for piece in range(wanted[-1] + 1):
                frames = list(islice(pictures, SECONDS * FPS))
                require(len(frames) > (SECONDS - 1) * FPS, f"{source} is shorter than {seconds:g} s.")
                if piece in paths:
                    with replacing(paths[piece]) as partial:
                        write_video(partial, [np.stack(frames)], frames[0].shape[1::-1], FPS)
        clips += [Clip(number, video.prompt, path) for path in paths.values() or [source]]
    return clips


def per_video(clips: Sequence[Clip], scores: Sequence[float | None]) -> Tally:
    """Clips of one video are resampled together. A clip without a score counts for nothing, not as 0."""
    videos = [clip.video for clip in clips]
    return Tally(np.bincount(videos, [s or 0 for s in scores]), np.bincount(videos, [s is not None for s in scores]))

"""A video as files: an MP4, a GIF, a strip of pictures, a table, its timeline, or the whole run."""

import csv
import math
from bisect import bisect_right
from itertools import chain
from pathlib import Path

import numpy as np
from PIL import Image

from cycleworld_core.errors import Refusal, require
from cycleworld_core.evaluation.figures import strip
from cycleworld_core.io.files import write_json
from cycleworld_core.io.text import as_text_cell
from cycleworld_core.io.video import Frames, write_video
from cycleworld_core.playground.archive import pack_runs
from cycleworld_core.playground.captions import captioned
from cycleworld_core.playground.labels import describe, was_guided
from cycleworld_core.playground.sides import Side
from cycleworld_core.playground.video import Video

GIF_PICTURES = 1000  # All of a GIF's pictures are in memory at once.
GIF_WIDTH = 640
LEGIBLE_WIDTH = 320


def export(video: Video[Side], path: Path) -> Path:
    """The ending says what to write."""
    require(video.made, "There is nothing to save yet. Play a video first.")
    match path.suffix:
        case ".mp4":
            write_mp4(video, path)
        case ".gif":
            write_gif(video, path, min(GIF_WIDTH, _natural_width(video)))
        case ".png":
            write_strip(video, path)
        case ".csv":
            write_table(video, path)
        case ".json":
            write_json(path, video.timeline.to_json())
        case ".zip":
            pack_runs(video, path)
        case _:
            raise Refusal(f"Cannot save {path.name}. The ending must be .mp4, .gif, .png, .csv, .json or .zip.")
    return path


def write_mp4(video: Video[Side], path: Path) -> None:
    """A comparison has labels. A single video is left as it is."""
    if len(video.sides) > 1:
        clips = (np.asarray(picture)[None] for picture in captioned(video, _natural_width(video)))
    else:
        clips = (video.pictures(index)[0] for index in range(video.made))
    first = next(clips)
    write_video(path, chain([first], clips), (first.shape[2], first.shape[1]), video.fps)


def gif_speed(video: Video[Side], wanted: int = 1) -> int:
    """A GIF is never cut. A long one keeps every nth picture instead."""
    return max(wanted, math.ceil(video.sides[0].picture_count(video.made) / GIF_PICTURES))


def write_gif(video: Video[Side], path: Path, width: int, speed: int = 1, colours: int = 256) -> None:
    pictures = captioned(video, width, gif_speed(video, speed))
    first, *rest = (picture.quantize(colours, Image.Quantize.FASTOCTREE) for picture in pictures)
    ticks = np.round(np.arange(len(rest) + 2) * 100 / video.fps)  # A GIF counts in hundredths of a second.
    first.save(path, "GIF", save_all=True, append_images=rest, duration=(10 * np.diff(ticks)).tolist(), loop=0)


def write_strip(video: Video[Side], path: Path, columns: int = 6) -> None:
    """A row for each side, of pictures at even distances from the first to the last."""
    starts = [video.sides[0].picture_count(index) for index in range(video.made + 1)]
    numbers = np.unique(np.linspace(0, starts[-1], columns).round().astype(int))
    chosen: list[list[Frames]] = []
    for n in numbers.clip(max=starts[-1] - 1):  # The last picture lasts until the end.
        index = bisect_right(starts, n) - 1
        chosen.append([frames[n - starts[index]] for frames in video.pictures(index)])
    labels = video.labels
    if len(set(labels)) < len(labels):
        labels = [f"{label} ({place})" for label, place in zip(labels, video.places, strict=True)]
    rows = list(zip(labels, zip(*chosen, strict=True), strict=True))
    strip(dict(reversed(rows)), (numbers / video.fps).round(1).tolist()).savefig(path, format="png")


def write_table(video: Video[Side], path: Path) -> None:
    """A row for each chunk of each side."""
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        table = csv.writer(file)
        first_columns = ["side", "chunk", "start_seconds", "discrepancy", "eta", "compute_seconds", "prompt"]
        table.writerow([*first_columns, "guidance", "true_error"])
        for place, side, chunks in reversed(list(zip(video.places, video.sides, video.histories, strict=True))):
            errors = side.errors()
            for chunk in chunks:
                guidance = chunk.guidance if was_guided(chunk) else None
                table.writerow(
                    [
                        place or "only",
                        chunk.index,
                        video.seconds_at(chunk.index),
                        chunk.discrepancy,
                        getattr(guidance, "eta", None),
                        round(chunk.compute_seconds, 5),
                        as_text_cell(chunk.text),
                        as_text_cell(describe(guidance, with_target=True)),
                        errors[chunk.index] if errors else None,
                    ]
                )


def _natural_width(video: Video[Side]) -> int:
    return max(LEGIBLE_WIDTH, sum(frames.shape[2] for frames in video.pictures(0)))

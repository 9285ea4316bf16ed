"""A video's runs in one zip file. A comparison has a run folder for each side, `left` and `right`."""

import zipfile
from pathlib import Path
from tempfile import TemporaryDirectory

from cycleworld_core.errors import require
from cycleworld_core.io.files import opened_zip
from cycleworld_core.io.recording import FILES, RECORD
from cycleworld_core.io.run import MAX_PACKED, Run
from cycleworld_core.playground.sides import Side
from cycleworld_core.playground.video import Video

PLACES = ("right", "left")


def pack_runs(video: Video[Side], path: Path) -> None:
    with TemporaryDirectory() as folder, zipfile.ZipFile(path, "w") as archive:
        prompts = [[chunk.prompts for chunk in history] for history in video.histories]
        for place, side, own in zip(video.places, video.sides, prompts, strict=True):
            side.save(Path(folder, place), video.timeline if own == prompts[0] else None)
            for name in FILES:
                if Path(folder, place, name).exists():
                    archive.write(Path(folder, place, name), Path(place, name))


def unpack_runs(path: Path, folder: Path) -> list[Run]:
    """One run, or the right and the left one of a comparison. Only their own files are extracted."""
    with opened_zip(path) as archive:
        names = set(archive.namelist())
    if any(f"{place}/{RECORD}" not in names for place in PLACES):
        return [Run.unpack(path, folder)]
    with opened_zip(path) as archive:
        own = sorted(names & {f"{place}/{name}" for place in PLACES for name in FILES})
        size = sum(archive.getinfo(name).file_size for name in own)
        require(size <= MAX_PACKED, f"{path.name} is too large to open.")
        archive.extractall(folder, own)
    return [Run.load(folder / place) for place in PLACES]

"""Episodes from a file, or from a folder of clips or of arrays."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from tqdm.auto import tqdm

from cycleworld_core.domains.custom import captions
from cycleworld_core.domains.custom.episodes import Episode, Found, fit_all
from cycleworld_core.errors import Refusal, require
from cycleworld_core.io import states
from cycleworld_core.io.files import read_json
from cycleworld_core.io.pictures import is_clip
from cycleworld_core.io.states import Columns, Recording
from cycleworld_core.io.video import picture_rate, read_pictures
from cycleworld_core.models.codec import Size
from cycleworld_core.training.folder import MARKER


def read_folder(path: Path, columns: Columns, fps: float, header: Columns = Columns()) -> Found:
    """fps: what clips without actions are resampled to. header: the columns that every table with names must give."""
    files = list_files(path) if path.is_dir() else [path]
    clips = [file for file in tqdm(files, "looking for clips", leave=False, delay=1) if is_clip(file)]
    arrays = [f for f in files if f.suffix.lower() in states.SUFFIXES and f.name.lower() not in captions.TABLES]
    sources = clips or [array for array in arrays if not array.stem.endswith(".actions")]
    require(sources, f"{path} holds no videos, such as MP4 or GIF, and no arrays (.npy, .npz, .csv, .parquet).")
    beside = {source: file for source in sources if (file := _actions_beside(source, bool(clips)))}
    if clips and (strays := sorted({*arrays} - {*beside.values()})):
        raise Refusal(f"{path} mixes videos with arrays, such as {strays[0]}. Only a clip's actions may lie beside it.")
    texts, caption_files, notes = captions.read_captions(sources, files)
    used = {*sources, *beside.values(), *caption_files}
    notes += [f"{file}: it is no clip, array or caption" for file in files if file not in used]
    listed = texts | dict.fromkeys(beside.values(), "")
    if not clips:
        return _read_arrays(Found([], listed, notes, header), sources, beside, columns)
    require(not columns.states, f"{path} holds videos, which have no columns. Leave --columns out.")
    require(beside or not columns.actions, f"{path} has no file of actions beside its clips. Leave --actions out.")
    bar = tqdm(clips, "opening clips", leave=False, delay=1)
    return Found([_clip(clip, texts[clip], beside.get(clip), columns, fps) for clip in bar], listed, notes)


def list_files(folder: Path) -> list[Path]:
    """Through linked folders, each once. Hidden files, and what training has written, are no data."""
    files, seen = [], set[Path]()

    def refuse(error: OSError) -> None:
        raise Refusal(f"Cannot read {error.filename}: {error.strerror}.")

    for place, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        if (real := Path(place).resolve()) in seen or _is_training_folder(real):
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        files += [Path(place, name) for name in names if not name.startswith(".")]
    return sorted(files)


def _is_training_folder(folder: Path) -> bool:
    """A data set may have a file of the marker's name too."""
    try:
        return (folder / MARKER).is_file() and read_json(folder / MARKER).keys() >= {"format", "making"}
    except Refusal:
        return False


def _actions_beside(source: Path, is_video: bool) -> Path | None:
    stems = [f"{source.stem}.actions", source.stem] if is_video else [f"{source.stem}.actions"]
    candidates = (source.with_name(stem + suffix) for stem in stems for suffix in sorted(states.SUFFIXES))
    return next((path for path in candidates if path.is_file()), None)


def _clip(path: Path, caption: str, actions: Path | None, columns: Columns, fps: float) -> Episode:
    """A clip with actions keeps its own pictures, since each action belongs to one."""
    first = next(read_pictures(path), None)
    if first is None:
        raise Refusal(f"{path} holds no pictures.")
    if actions is None:
        return Episode(str(path), caption, first.shape[:2], partial(read_pictures, path, fps=fps))
    moves = partial(states.read_actions, actions, columns.actions)
    return Episode(str(path), caption, first.shape[:2], partial(read_pictures, path), moves, picture_rate(path))


def _read_arrays(found: Found, sources: Sequence[Path], beside: dict[Path, Path], columns: Columns) -> Found:
    load = lru_cache(1)(states.read_recording)  # One file is in memory at a time.
    episodes, notes, header, whole = [], list(found.notes), found.header, True
    for path in tqdm(sources, "reading arrays", leave=False, delay=1):
        wanted = Columns(columns.states, () if path in beside else columns.actions)
        if path.suffix.lower() in states.TABLES and header.states:  # Tables may order their columns differently.
            wanted = Columns(header.states, header.actions or wanted.actions)
        recording = load(path, wanted)
        has_names = recording.columns.states or path.suffix.lower() == ".npz"
        require(has_names or not columns.states, f"{path} has no names for --columns to choose from.")
        header = header if header.states else recording.columns
        if recording.unused:
            notes.append(f"{', '.join(recording.unused)} in {path}: neither states nor actions")
            whole = False
        if recording.uneven:
            notes.append(f"the gaps between the times in {path}: its rows count as evenly spaced")
        many = len(recording.trajectories) > 1
        require(not (many and path in beside), f"{path} holds several runs. Save them with their actions as one .npz.")
        for n, run in enumerate(recording.trajectories):
            read = partial(load, path, wanted)
            actions = None if run.actions is None else partial(_actions, read, n)
            if path in beside:
                actions = partial(states.read_actions, beside[path], columns.actions)
            name = f"run {n + 1} of {path}" if many else str(path)
            episodes.append(Episode(name, found.files[path], run.states.shape[1:3], partial(_run, read, n), actions))
    return Found(episodes, found.files, notes, header, whole)


def _run(read: Callable[[], Recording], number: int, size: Size | None) -> Iterator[NDArray[Any]]:
    return fit_all(read().trajectories[number].states, size)


def _actions(read: Callable[[], Recording], number: int) -> Any:
    return read().trajectories[number].actions

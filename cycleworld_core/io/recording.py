"""Writing a run's folder. Only a run's own files are ever replaced, and only by a run that is complete."""

import io
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cycleworld_core.errors import Refusal, require
from cycleworld_core.io.files import LOCK, claimed, move_in, read_json
from cycleworld_core.io.growing import GrowingJson, GrowingTensor, append, trim_mp4
from cycleworld_core.io.records import Describer, Origin
from cycleworld_core.io.video import VideoWriter
from cycleworld_core.models.world import World
from cycleworld_core.sampling.chunk import Chunk
from cycleworld_core.sampling.timeline import Timeline

FORMAT = 2
RECORD, LATENTS, VIDEO, STATES = FILES = ("run.json", "latents.safetensors", "video.mp4", "states.csv")
REPLACEMENT = "replacement.partial"
"""The sub-folder in which a run grows until it takes the place of the old one."""

log = logging.getLogger(__name__)


def frames_file(record: dict[str, Any]) -> str:
    """Which file holds a run's pictures or states. Format 1 does not say, but there only states have a height of 1."""
    if "frames" in record:
        return STATES if record["frames"] == STATES else VIDEO
    return STATES if record["size"][1:] == [1] else VIDEO


def _record_in(folder: Path) -> dict[str, Any] | None:
    """Other programs also write files named run.json."""
    with suppress(Refusal):
        record = read_json(folder / RECORD)
        if {"format", "sampler", "weights", "chunks"} <= record.keys() and isinstance(record.get("size"), list):
            return record
    return None


def own_files(folder: Path) -> list[str]:
    """The files of the run in this folder, if there is one."""
    record = _record_in(folder)
    return [RECORD, LATENTS, frames_file(record)] if record else []


def is_vacant(folder: Path) -> bool:
    """Whether it holds nothing, or only a run that was killed before its first chunk."""
    names = {path.name for path in folder.iterdir()} - {LOCK} if folder.is_dir() else set()
    record = _record_in(folder)
    return names <= set(own_files(folder)) if record and not record["chunks"] else not names


def check_output(folder: Path, overwrite: bool) -> None:
    if not is_vacant(folder):
        require(
            own_files(folder),
            f"The folder {folder} holds other files and no run, so not even --overwrite writes there. "
            "Choose a new or empty one.",
        )
        require(overwrite, f"The folder {folder} already holds a run. Choose another, or pass --overwrite.")


@contextmanager
def recording(
    folder: Path, world: World, seed: int, timeline: Timeline | None, overwrite: bool
) -> Iterator[Callable[[Chunk], None]]:
    with claimed(folder):
        check_output(folder, overwrite)
        old, new = own_files(folder), [RECORD, LATENTS, VIDEO if world.has_pictures else STATES]
        for name in set(new) - set(old):
            require(not (folder / name).exists(), f"{folder / name} is no part of the run there. Move it away first.")
        if is_vacant(folder):
            _remove(folder, old)
            with _writing(folder, world, seed, timeline) as add:
                yield add
            return

        replacement = folder / REPLACEMENT
        _remove(replacement, FILES)
        replacement.mkdir(exist_ok=True)
        try:
            with _writing(replacement, world, seed, timeline) as add:
                yield add
            if own_files(replacement):
                move_in(replacement, folder, new, old)
        finally:
            if own_files(replacement):
                log.warning("The run in %s is unchanged. The unfinished new one is in %s.", folder, replacement)
            with suppress(OSError):
                replacement.rmdir()


@contextmanager
def _writing(folder: Path, world: World, seed: int, timeline: Timeline | None) -> Iterator[Callable[[Chunk], None]]:
    """Into a folder that has none of the run's files. If no chunk gets written, none is left behind."""
    describe, frames = Describer(world.text_encoder), VIDEO if world.has_pictures else STATES
    fields = {
        "format": FORMAT,
        **asdict(Origin.of(world, seed)),
        "frames": frames,
        "timeline": describe.timeline(timeline) if timeline else None,
    }
    worth_keeping = False

    def add(chunk: Chunk) -> None:
        nonlocal worth_keeping
        entry = describe(chunk)
        require(chunk.frames.size, "A run needs pictures, and this rollout has decode=False.")
        show(chunk.frames.reshape(chunk.frames.shape[-4 if world.has_pictures else -2 :]))
        latents.append(chunk.latent[0])
        record.append(entry)
        worth_keeping = worth_keeping or bool(chunk.prompts)

    try:
        record = GrowingJson(folder / RECORD, fields, "chunks")
        latents = GrowingTensor(folder / LATENTS, "latents", world.chunk_shape[1:])
        with _video(folder / VIDEO, world) if world.has_pictures else _table(folder / STATES) as show:
            yield add
        worth_keeping = record.count > 0
    finally:
        if not worth_keeping:
            _remove(folder, [frames, LATENTS, RECORD])


@contextmanager
def _video(path: Path, world: World) -> Iterator[Callable[[NDArray[Any]], None]]:
    try:
        with closing(VideoWriter(path, world.card.size, world.card.fps)) as writer:
            yield writer.write
    except BaseException:
        if path.exists():
            trim_mp4(path)
        raise


@contextmanager
def _table(path: Path) -> Iterator[Callable[[NDArray[Any]], None]]:
    def write(states: NDArray[Any]) -> None:
        np.savetxt(lines := io.BytesIO(), states, fmt="%.17g", delimiter=",")
        append(path, lines.getvalue())

    path.touch()
    yield write


def _remove(folder: Path, names: Sequence[str]) -> None:
    for name in names:
        (folder / name).unlink(missing_ok=True)

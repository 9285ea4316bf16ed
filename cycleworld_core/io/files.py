"""Files and folders that a kill, a full disk or a second process cannot leave half written."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from cycleworld_core.errors import Refusal, require

LOCK = ".cycleworld.lock"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write to, which takes the place of `path` once it is complete."""
    partial = path.with_name(f"{path.name}.partial")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, data: object) -> None:
    with replacing(path) as partial:
        partial.write_text(json.dumps(data, indent=1, allow_nan=False) + "\n", "utf-8", newline="\n")


def read_json(path: Path, latest_format: int | None = None) -> dict[str, Any]:
    try:
        data = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise Refusal(f"Cannot read {path}: {getattr(error, 'strerror', error)}.") from error
    require(isinstance(data, dict), f"{path} must hold a JSON object.")
    known = latest_format is None or data.get("format") in range(1, latest_format + 1)
    require(
        known, f"{path} has the format {data.get('format')!r}, which this release cannot read. Upgrade Cycle-World."
    )
    return data


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Create an output folder, and keep other processes out of it."""
    lock = FileLock(folder / LOCK, timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout as error:
        raise Refusal(f"Another process is writing to {folder}. Wait for it, or choose another folder.") from error
    except OSError as error:
        raise Refusal(f"Cannot write to the folder {folder}: {error.strerror}. Choose another one.") from error
    try:
        yield
    finally:
        with suppress(OSError):  # Windows removes it on release.
            (folder / LOCK).unlink()
        lock.release()


def holds_files(folder: Path) -> bool:
    return folder.is_dir() and any(path.name != LOCK for path in folder.iterdir())

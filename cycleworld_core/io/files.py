"""Files and folders that a kill, a full disk or a second process cannot leave half written."""

import json
import os
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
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


def move_in(source: Path, folder: Path, names: Sequence[str | Path], outdated: Sequence[str | Path] = ()) -> None:
    """Move these files of `source` into `folder`, and delete its `outdated` ones: all of that, or nothing.

    The first name leaves first and arrives last, so a folder that has that file is never a mixture, even after a kill.
    """
    aside = Path(tempfile.mkdtemp(prefix=".replaced-", dir=folder))
    leaving = [name for name in dict.fromkeys(map(Path, [*names, *outdated])) if (folder / name).is_file()]
    moves = [(folder / name, aside / name) for name in leaving]
    moves += [(source / name, folder / name) for name in reversed(names)]
    try:
        for here, there in moves:
            there.parent.mkdir(parents=True, exist_ok=True)
            here.rename(there)
    except BaseException:  # Ctrl-C, or on Windows a file that is in use.
        for here, there in reversed(moves):
            if not here.exists():
                there.rename(here)
        shutil.rmtree(aside, ignore_errors=True)
        raise
    shutil.rmtree(aside, ignore_errors=True)


def write_json(path: Path, data: object) -> None:
    with replacing(path) as partial:
        partial.write_text(json.dumps(data, indent=1, allow_nan=False) + "\n", "utf-8", newline="\n")


def read_json(path: Path, latest_format: int | None = None) -> dict[str, Any]:
    try:
        data = json.loads(path.read_bytes())
    except OSError as error:
        raise Refusal(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise Refusal(f"{path} is damaged: {error}. Restore it from a copy.") from error
    require(isinstance(data, dict), f"{path} must hold a JSON object.")
    if latest_format is not None:
        stated = data.get("format")
        require(isinstance(stated, int) and stated > 0, f"{path} is damaged, or not ours: it states no format.")
        require(
            stated <= latest_format,
            f"{path} has the format {stated}, which this release cannot read. Upgrade Cycle-World.",
        )
    return data


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Create an output folder, and keep other processes out of it."""
    lock = FileLock(folder / LOCK, timeout=0)
    try:
        is_new = not folder.exists()
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout as error:
        raise Refusal(f"Another process is writing to {folder}. Wait for it, or choose another folder.") from error
    except OSError as error:
        raise Refusal(f"Cannot write to the folder {folder}: {error.strerror}. Choose another one.") from error
    failed = True
    try:
        yield
        failed = False
    finally:
        with suppress(OSError):  # Windows removes it on release.
            (folder / LOCK).unlink()
        lock.release()
        if is_new and failed:
            with suppress(OSError):  # It is not empty.
                folder.rmdir()


def holds_files(folder: Path) -> bool:
    return folder.is_dir() and any(path.name != LOCK for path in folder.iterdir())


@contextmanager
def opened_zip(path: Path) -> Iterator[zipfile.ZipFile]:
    """A failure to read it, or one of its members, becomes a refusal."""
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except RuntimeError as error:
        raise Refusal(f"{path.name} has a password, or a rare kind of compression. Zip it plainly.") from error
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise Refusal(f"{path.name} is not a whole zip file.") from error

"""Downloads, with errors that say what to do."""

import errno
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub

from cycleworld_core.errors import Refusal


@contextmanager
def fetching(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The clients raise their HTTP library's errors as well as their own.
        full = getattr(error, "errno", None) == errno.ENOSPC
        remedy = "Free some disk space" if full else "Check the name and the network, or use local files"
        raise Refusal(f"Cannot download {what}: {str(error).partition(chr(10))[0][:160]} {remedy}.") from error


def room(repositories: Collection[str]) -> tuple[Path, int]:
    """Where downloads go, and the bytes that these can have there: what is free, and what they already take."""
    cache = Path(huggingface_hub.constants.HF_HUB_CACHE)
    cache.mkdir(parents=True, exist_ok=True)
    taken = sum(r.size_on_disk for r in huggingface_hub.scan_cache_dir(cache).repos if r.repo_id in repositories)
    return cache, shutil.disk_usage(cache).free + taken


def download(repository: str, file: str) -> Path:
    with fetching(f"{file} from {repository}"):
        return Path(huggingface_hub.hf_hub_download(repository, file))


def snapshot(repository: str, patterns: list[str]) -> Path:
    with fetching(repository):
        return Path(huggingface_hub.snapshot_download(repository, allow_patterns=patterns))


def revision(path: Path | None) -> str | None:
    """The commit that a download came from, which the cache names its folder after."""
    folders = (path, *path.parents) if path else ()
    return next((folder.name for folder in folders if folder.parent.name == "snapshots"), None)

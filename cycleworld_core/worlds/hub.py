"""Downloads, with errors that say what to do."""

import errno
from collections.abc import Iterator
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


def download(repository: str, file: str) -> Path:
    with fetching(f"{file} from {repository}"):
        return Path(huggingface_hub.hf_hub_download(repository, file))


def snapshot(repository: str, patterns: list[str]) -> Path:
    with fetching(repository):
        return Path(huggingface_hub.snapshot_download(repository, allow_patterns=patterns))

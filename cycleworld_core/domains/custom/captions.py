"""Captions, in the layouts that video data sets come in."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from cycleworld_core.errors import Refusal, require
from cycleworld_core.io.text import read_lines, read_rows, read_text

TABLES = ("metadata.jsonl", "metadata.csv")
LIST, PROMPTS = "videos.txt", ("prompt.txt", "prompts.txt")
FILE_FIELDS = ("file_name", "filename", "file", "video", "video_path", "file_path", "path")
TEXT_FIELDS = ("text", "caption", "prompt", "description")


def read_captions(clips: Sequence[Path], files: Sequence[Path]) -> tuple[dict[Path, str], set[Path], list[str]]:
    """Each clip's caption, the files that gave them, and a note for each entry that names no clip.

    A text file of the clip's own name comes before a list.
    """
    by_place = {clip.resolve(): clip for clip in clips}
    captions, used, notes = dict.fromkeys(clips, ""), set[Path](), []
    for path in files:
        if path.name.lower() == LIST:
            prompts = _prompts_beside(path)
            entries, used = _listed(path, prompts), used | {path, prompts}
        elif path.name.lower() in TABLES:
            entries, used = _tabled(path), used | {path}
        else:
            continue
        for name, caption in entries:
            if clip := by_place.get((path.parent / name.replace("\\", "/").replace("\0", "")).resolve()):
                captions[clip] = caption
            else:
                notes.append(f"the caption of {name} in {path}: there is no such clip")
    for clip in clips:
        if (own := clip.with_suffix(".txt")).is_file():
            captions[clip] = read_text(own)
            used.add(own)
    return {clip: " ".join(caption.split()) for clip, caption in captions.items()}, used, notes


def _prompts_beside(videos: Path) -> Path:
    found = [path for name in PROMPTS if (path := videos.with_name(name)).is_file()]
    require(found, f"{videos} lists clips, but there is no {PROMPTS[0]} beside it with their captions.")
    return found[0]


def _listed(videos: Path, prompts: Path) -> Iterator[tuple[str, str]]:
    names, captions = ([line for _, line in read_lines(path)] for path in (videos, prompts))
    require(
        len(names) == len(captions),
        f"{videos} has {len(names)} lines, and {prompts} has {len(captions)}. Give one caption for each clip.",
    )
    return zip(names, captions, strict=True)


def _tabled(path: Path) -> Iterator[tuple[str, str]]:
    for line, record in _records(path):
        fields = {key.lower(): value for key, value in record.items()}
        name = next((fields[key] for key in FILE_FIELDS if key in fields), None)
        caption = next((fields[key] for key in TEXT_FIELDS if key in fields), None)
        require(
            isinstance(name, str) and isinstance(caption, str),
            f"{path}, line {line}: Give the clip as `file_name` and its caption as `text`, or move this file away.",
        )
        yield str(name), str(caption)


def _records(path: Path) -> Iterator[tuple[int, Mapping[str, object]]]:
    if path.suffix.lower() == ".csv":
        rows = read_rows(path)
        for line, cells in rows[1:]:
            require(
                len(cells) == len(rows[0][1]), f"{path}, line {line}: Put a caption with commas in quotation marks."
            )
            yield line, dict(zip(rows[0][1], cells, strict=True))
        return
    for line, text in read_lines(path):
        try:
            record = json.loads(text)
        except ValueError as error:
            raise Refusal(f"{path}, line {line}: This is not JSON.") from error
        yield line, record if isinstance(record, dict) else {}

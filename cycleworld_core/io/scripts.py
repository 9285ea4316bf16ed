"""Prompt scripts: ours, and those that other programs' users already have. docs/formats.md describes them."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cycleworld_core.errors import Refusal, require
from cycleworld_core.io.text import located, number, read_lines, read_rows, read_text
from cycleworld_core.sampling.timeline import Segment, Timeline

LONGLIVE_SECONDS = 10.0
BLOCK, DEFAULT_BLOCKS = 0.75, 14  # Infinity-RoPE counts in chunks
MAX_VIDEOS = 100_000


@dataclass
class Script:
    videos: list[Timeline] = field(default_factory=list)
    not_applied: set[str] = field(default_factory=set)
    """What the file asks for that has no effect here."""
    timed: bool = False
    """Whether the file says when its prompts start."""


def read_script(path: str | Path, switch_every: float | None = None, seconds: float | None = None) -> Script:
    """`switch_every` serves files that hold no times. `seconds` sets every video's duration."""
    path, script = Path(path), Script()
    readers = {".json": _json, ".jsonl": _json_lines, ".csv": _table, ".tsv": _table}
    readers.get(path.suffix.lower(), _lines)(path, script)
    require(script.videos, f"{path} holds no prompts.")
    if switch_every is not None:
        require(not script.timed, f"{path} has its own times, so --switch-every cannot apply.")
        script.videos = [Timeline.every(switch_every, [s.prompts for s in v.segments]) for v in script.videos]
    if seconds is not None:
        script.videos = [Timeline(video.segments, seconds) for video in script.videos]
    return script


def _numbered(path: Path) -> list[tuple[int, str]]:
    lines = read_lines(path)
    require(len(lines) <= MAX_VIDEOS, f"{path} has more than {MAX_VIDEOS:,} videos. Split it.")
    return lines


def _lines(path: Path, script: Script) -> None:
    """One video per line: a plain prompt, or Infinity-RoPE's `first[5s] | second[7.5s#] ; subtitles`."""
    duration = re.compile(r"\[\s*(-?[\d.,]+)\s*s\s*(#?)\s*\]", re.IGNORECASE)
    for line, text in _numbered(path):
        with located(path, line):
            require(not text.startswith('{"'), "This looks like JSON. Give the file the ending .json or .jsonl.")
            if "|" not in text and not duration.search(text):
                script.videos.append(Timeline({0: text}))
                continue
            text, _, subtitles = text.partition(";")
            require(not duration.search(subtitles), "A duration follows ';', where the subtitles begin.")
            prompts, durations = [duration.sub("", part).strip() for part in text.split("|")], []
            for match in map(duration.search, text.split("|")):
                given = number(match[1], "A duration") if match else DEFAULT_BLOCKS * BLOCK
                require(given > 0, "A duration must be above 0.")
                durations.append(max(1, math.floor(min(given, 1e9) / BLOCK)) * BLOCK)
                script.not_applied |= {"hard cuts (#)"} if match and match[2] else set()
            script.not_applied |= {"subtitles"} if subtitles.strip() else set()
            script.videos.append(Timeline.lasting(prompts, durations))
            script.timed = True


def _json_lines(path: Path, script: Script) -> None:
    for line, text in _numbered(path):
        data = _decode(text, path, line)
        with located(path, line):
            _add(data, script)


def _json(path: Path, script: Script) -> None:
    data = _decode(read_text(path), path, 1)
    with located(path):
        videos = data.get("videos", [data]) if isinstance(data, dict) else [data]
        for video in videos if isinstance(videos, list) else [videos]:
            _add(video, script)


def _decode(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        where = f"{path}, line {first_line + error.lineno - 1}, column {error.colno}"
        raise Refusal(f"{where}: this is not valid JSON ({error.msg}).") from error


def _add(data: Any, script: Script) -> None:
    """Our timeline, or LongLive's list of prompts."""
    shape = 'Expected {"segments": [{"start": 0, "prompts": [{"text": "...", "weight": 1}]}]} or {"prompts": ["..."]}.'
    require(isinstance(data, Mapping), shape)
    if "segments" in data:
        try:
            script.videos.append(Timeline.from_json(data))
        except (KeyError, TypeError, AttributeError) as error:
            raise Refusal(shape) from error
        script.timed = True
        inner = {key for segment in data["segments"] for key in segment} - {"start", "prompts", "transition"}
        script.not_applied |= (set(data) - {"format", "seconds", "segments"}) | inner
    else:
        prompts = data.get("prompts")
        require(isinstance(prompts, list) and all(isinstance(prompt, str) for prompt in prompts), shape)
        script.videos.append(Timeline.every(LONGLIVE_SECONDS, [prompt.strip() for prompt in prompts]))
        script.not_applied |= set(data) - {"prompts"}


def _table(path: Path, script: Script) -> None:
    """Columns `start` and `prompt`. With a `weight` column, rows that start together are a blend."""
    rows = read_rows(path)
    require(len(rows) > 1, f"{path} needs the header `start,prompt` and a row for each prompt.")
    (line, header), blends, transitions = rows[0], dict[float, dict[str, float]](), dict[float, float]()
    names = [name.casefold() for name in header]
    with located(path, line):
        for name in ("start", "prompt"):
            require(names.count(name) == 1, f"The header needs one column `{name}`. It has: {', '.join(header)[:80]}.")
    for line, cells in rows[1:]:
        with located(path, line):
            require(
                len(cells) <= len(names) or not any(cells[len(names) :]),
                "There are more cells than columns. Put a prompt or number that holds a comma in quotation marks.",
            )
            row = dict(zip(names, cells, strict=False))
            start, prompt = number(row.get("start", ""), "start, in seconds,"), row.get("prompt", "")
            require(
                "weight" in names or start not in blends,
                f"Two prompts start at {start:g} s. To blend them, add a `weight` column.",
            )
            blend = blends.setdefault(start, {})
            blend[prompt] = blend.get(prompt, 0) + number(row.get("weight") or "1", "weight")
            transitions[start] = number(row.get("transition") or str(transitions.get(start, 0)), "transition")
            Segment(start, {prompt: blend[prompt] or 1}, transitions[start])  # so that a fault names its line
    with located(path, rows[1][0]):
        script.videos.append(Timeline(Segment(start, blend, transitions[start]) for start, blend in blends.items()))
    script.not_applied |= {
        f"the column {name}" for name in set(names) - {"start", "prompt", "weight", "transition", ""}
    }
    script.timed = True

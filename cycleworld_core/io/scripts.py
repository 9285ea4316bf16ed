"""Prompt scripts: ours, and those that other programs' users already have. docs/formats.md describes them."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path
from typing import Any

from cycleworld_core.errors import Refusal, require, require_number
from cycleworld_core.io.scope import is_scope, read_scope
from cycleworld_core.io.text import located, number, read_lines, read_rows, read_text, share, time_in_seconds
from cycleworld_core.sampling.blend import Blend, as_blend
from cycleworld_core.sampling.timeline import Segment, Timeline

LONGLIVE_SECONDS = 10.0
BLOCK, DEFAULT_BLOCKS = 0.75, 14  # Infinity-RoPE counts in chunks
HELIOS_SECONDS = 7 * 33 / 24  # seven of its chunks
MAX_VIDEOS = 100_000

Rows = list[tuple[int, dict[str, str]]]
"""A table's rows, each with its line number."""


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
    _require_few(path, len(lines))
    return lines


def _require_few(path: Path, videos: int) -> None:
    require(videos <= MAX_VIDEOS, f"{path} has more than {MAX_VIDEOS:,} videos. Split it.")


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
                if match and match[2]:
                    script.not_applied.add("hard cuts (#)")
            if subtitles.strip():
                script.not_applied.add("subtitles")
            script.videos.append(Timeline.lasting(prompts, durations))
            script.timed = True


def _json_lines(path: Path, script: Script) -> None:
    for line, text in _numbered(path):
        data = _decode(text, path, line)
        with located(path, line):
            _add(data, script)


def _json(path: Path, script: Script) -> None:
    data = _decode(read_text(path), path, 1)
    videos = data.get("videos", data) if isinstance(data, dict) else data
    videos = videos if isinstance(videos, list) else [videos]
    _require_few(path, len(videos))
    with located(path):
        for video in videos:
            _add(video, script)


def _decode(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        where = f"{path}, line {first_line + error.lineno - 1}, column {error.colno}"
        raise Refusal(f"{where}: this is not valid JSON ({error.msg}).") from error
    except (ValueError, RecursionError) as error:
        raise Refusal(f"{path} holds a number that is too long, or is nested too deeply.") from error


def _add(data: Any, script: Script) -> None:
    """Our timeline, Scope's, or LongLive's list of prompts."""
    shape = 'Expected {"segments": [{"start": 0, "prompts": [{"text": "...", "weight": 1}]}]} or {"prompts": ["..."]}.'
    require(isinstance(data, Mapping), shape)
    if is_scope(data):
        timeline, timed, not_applied = read_scope(data)
        script.videos.append(timeline)
        script.timed |= timed
        script.not_applied |= not_applied
    elif "segments" in data:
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
    lines = read_rows(path)
    require(len(lines) > 1, f"{path} needs the header `start,prompt` and a row for each prompt.")
    (line, header), rows = lines[0], []
    names = [name.casefold() for name in header]
    from_helios = "prompt_index" in names and "start" not in names
    needed = ("id", "prompt_index", "prompt") if from_helios else ("start", "prompt")
    optional = ("refined_prompt",) if from_helios else ("weight", "transition")
    with located(path, line):
        for name in (*needed, *set(optional) & set(names)):
            require(names.count(name) == 1, f"The header needs one column `{name}`. It has: {', '.join(header)[:80]}.")
    for line, cells in lines[1:]:
        with located(path, line):
            require(
                not any(cells[len(names) :]),
                "There are more cells than columns. Put a prompt or number that holds a comma in quotation marks.",
            )
        rows.append((line, dict(zip_longest(names, cells[: len(names)], fillvalue=""))))
    script.videos += _helios(path, rows) if from_helios else [_timed_rows(path, rows)]
    script.not_applied |= {f"the column {name}" for name in set(names) - {*needed, *optional, ""}}
    script.timed = not from_helios


def _timed_rows(path: Path, rows: Rows) -> Timeline:
    """Columns `start` and `prompt`. With a `weight` column, rows that start together are a blend."""
    blends: dict[float, dict[str, float]] = {}
    transitions: dict[float, float] = {}
    in_percent: dict[float, bool] = {}
    for line, row in rows:
        with located(path, line):
            start, prompt = time_in_seconds(row["start"], "start, in seconds,"), row["prompt"]
            require(
                "weight" in row or start not in blends,
                f"Two prompts start at {start:g} s. To blend them, add a `weight` column.",
            )
            weight = row.get("weight") or "1"
            require(
                in_percent.setdefault(start, weight.endswith("%")) == weight.endswith("%"),
                "Give all the weights of a blend in percent, or none of them.",
            )
            blend = blends.setdefault(start, {})
            blend[prompt] = blend.get(prompt, 0) + share(weight, "weight")
            if row.get("transition"):
                transitions[start] = time_in_seconds(row["transition"], "transition")
            Segment(start, {prompt: blend[prompt] or 1}, transitions.get(start, 0))  # so that a fault names its line
    with located(path, rows[0][0]):
        return Timeline(Segment(start, blend, transitions.get(start, 0)) for start, blend in blends.items())


def _helios(path: Path, rows: Rows) -> list[Timeline]:
    """One video for each `id`, with its prompts in the order of `prompt_index`."""
    videos: dict[str, dict[float, Blend]] = {}
    for line, row in rows:
        with located(path, line):
            require(row["id"], "The id is empty.")
            prompts, index = videos.setdefault(row["id"], {}), number(row["prompt_index"], "prompt_index")
            require_number("prompt_index", index, 0, 10**9)
            require(index not in prompts, f"The video {row['id'][:40]} already has a prompt with the index {index:g}.")
            prompts[index] = as_blend(row.get("refined_prompt") or row["prompt"])
        _require_few(path, len(videos))
    with located(path):
        return [Timeline.every(HELIOS_SECONDS, [video[i] for i in sorted(video)]) for video in videos.values()]

"""Timelines as the playground's text: one prompt per line.

a red ball, gravity pulls down [4s]
gravity pulls left (70%) + gravity pulls up (30%) [6s, fade 2s]
"""

import re

from cycleworld_core.errors import require
from cycleworld_core.io.text import located, number
from cycleworld_core.sampling.blend import Blend
from cycleworld_core.sampling.timeline import Segment, Timeline

_NUMBER = r"(-?\d[\d.,e-]*)"
_TIMING = re.compile(rf"\[\s*(?:{_NUMBER}\s*s)?[,\s]*(?:fade\s*{_NUMBER}\s*s)?\s*\]$", re.IGNORECASE)
_WEIGHT = re.compile(rf"\(\s*{_NUMBER}\s*%\s*\)\s*(?:\+|$)")


def parse_blend(text: str) -> Blend:
    *parts, rest = _WEIGHT.split(text.strip())
    if len(parts) < 4 or rest:
        return {text.strip(): 1.0}
    return {prompt.strip(): number(weight, "A weight") for prompt, weight in zip(parts[::2], parts[1::2], strict=True)}


def parse_timeline(text: str, switch_every: float, seconds: float) -> Timeline:
    """A line without a duration lasts `switch_every` seconds."""
    segments, start = [], 0.0
    for n, line in enumerate(map(str.strip, text.splitlines()), 1):
        if line:
            with located("Prompts", n):
                timing = _TIMING.search(line)
                duration, fade = timing.groups() if timing else (None, None)
                segments.append(Segment(start, parse_blend(_TIMING.sub("", line)), number(fade or "0", "A fade")))
                lasts = number(duration, "A duration") if duration else switch_every
                require(lasts is not None and lasts > 0, "A prompt must last longer than 0 s.")
                start += lasts
    require(segments, "Write at least one prompt.")
    return Timeline(segments, seconds)


def format_timeline(timeline: Timeline) -> str:
    ends = [*(segment.start for segment in timeline.segments[1:]), timeline.seconds]
    lines = []
    for segment, end in zip(timeline.segments, ends, strict=True):
        weighted = len(segment.prompts) > 1
        words = " + ".join(f"{text} ({100 * w:.10g}%)" if weighted else text for text, w in segment.prompts.items())
        fade = f", fade {segment.transition:.10g}s" if segment.transition else ""
        lines.append(f"{' '.join(words.split())} [{end - segment.start:.10g}s{fade}]")
    return "\n".join(lines)

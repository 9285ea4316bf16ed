"""Timelines as the playground's text: one prompt per line.

a red ball, gravity pulls down [4s]
gravity pulls left (70%) + gravity pulls up (30%) [6s, fade 2s]

Whatever looks like a timing or a weight is either read as one or refused, and never taken for words.
"""

import re

from cycleworld_core.errors import Refusal, require
from cycleworld_core.io.text import located, number
from cycleworld_core.sampling.blend import MAX_CHARACTERS, Blend
from cycleworld_core.sampling.timeline import Segment, Timeline

_NUMBER = r"-?\d{0,20}[.,]?\d{1,20}(?:e-?\d+)?"
_UNIT = r"(?:seconds?|secs?|s)"
_TIMING = re.compile(rf"(?:({_NUMBER}) ?{_UNIT}?)?(?:[,; ]*fade:? ?({_NUMBER}) ?{_UNIT}?)?", re.IGNORECASE)
_LAST_BRACKET = re.compile(r"\[ ?((?:[-.]?\d|fade)[^\[\]]*)(\]?)[.,;]?$", re.IGNORECASE)
_STRAY_TIMING = re.compile(rf"\d ?{_UNIT} ?\]|\({_NUMBER} ?{_UNIT}\)$", re.IGNORECASE)
_WEIGHT = re.compile(rf"\( ?({_NUMBER}) ?% ?\) ?(?:\+|$)")
_BROKEN_WEIGHT = re.compile(rf"% ?\)? ?\+|\+.*% ?\)?$|\( ?{_NUMBER} ?%$|% ?\).*% ?\)$")


def parse_blend(text: str) -> Blend:
    text = " ".join(text.split())
    require(not _STRAY_TIMING.search(text), "A duration belongs at the end of a line of the timeline, as in [3s].")
    *parts, rest = _WEIGHT.split(text)
    prompts, weights = [prompt.strip() for prompt in parts[::2]], parts[1::2]
    is_blend = len(prompts) > 1 and not rest
    for words in prompts if is_blend else [text]:
        require(len(words) <= MAX_CHARACTERS, f"A prompt is longer than {MAX_CHARACTERS:,} characters.")
        require(not _BROKEN_WEIGHT.search(words), "Cannot read the blend. Write it as: first (70%) + second (30%)")
    if not is_blend:
        return {text: 1.0}
    blend: Blend = {}
    for prompt, weight in zip(prompts, weights, strict=True):
        blend[prompt] = blend.get(prompt, 0) + number(weight, "A weight")
    return blend


def _split_timing(line: str) -> tuple[str, float | None, float]:
    """A line's words, its duration if it has one, and its fade."""
    bracket = _LAST_BRACKET.search(line)
    if not bracket:
        return line, None, 0
    timing = _TIMING.fullmatch(bracket[1].strip())
    if not (timing and bracket[2]):
        raise Refusal(f"Cannot read {bracket[0][:40]!r}. Write a timing as [3s] or [3s, fade 1s].")
    duration = number(timing[1], "A duration") if timing[1] else None
    return line[: bracket.start()], duration, number(timing[2] or "0", "A fade")


def parse_timeline(text: str, switch_every: float | None, seconds: float | None) -> Timeline:
    """A line without a duration lasts `switch_every` seconds. Without `seconds`, the video ends with the last line."""
    segments, start = [], 0.0
    for n, line in enumerate(text.splitlines(), 1):
        if not line.strip():
            continue
        with located("Prompts", n):
            words, duration, fade = _split_timing(" ".join(line.split()))
            segments.append(Segment(start, parse_blend(words), fade))
            duration = switch_every if duration is None else duration
            if duration is None or duration <= 0:
                raise Refusal("A prompt must last longer than 0 s.")
            start += duration
    require(segments, "Write at least one prompt.")
    return Timeline(segments, start if seconds is None else seconds)


def format_timeline(timeline: Timeline) -> str:
    ends = [*(segment.start for segment in timeline.segments[1:]), timeline.seconds]
    lines = []
    for segment, end in zip(timeline.segments, ends, strict=True):
        weighted = len(segment.prompts) > 1
        words = " + ".join(f"{text} ({100 * w:.10g}%)" if weighted else text for text, w in segment.prompts.items())
        fade = f", fade {segment.transition:.10g}s" if segment.transition else ""
        lines.append(f"{' '.join(words.split())} [{end - segment.start:.10g}s{fade}]")
    return "\n".join(lines)

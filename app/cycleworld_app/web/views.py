"""Small pieces of HTML. Whatever a user wrote is escaped here."""

import base64
import re
from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cycleworld_app.plots import difference, jpeg
from cycleworld_app.web import form
from cycleworld_app.web.tab import Entry
from cycleworld_app.web.worlds import WorldLoader
from cycleworld_core.domain import Score
from cycleworld_core.errors import Refusal
from cycleworld_core.io.video import Frames
from cycleworld_core.models.world import World
from cycleworld_core.playground.curves import WIDTH, curve_frames
from cycleworld_core.playground.planning import first_chunks, seconds_at
from cycleworld_core.sampling.blend import Blend
from cycleworld_core.sampling.inspection import Inspection

MAX_ROWS = 12
MEASURES = {  # They are no scores of the video, so neither side is called the better.
    "discrepancy": ("Mean D", Score("Guidance lowers it by construction, so it proves nothing")),
    "seconds_per_chunk": ("Cost", Score("Seconds of computing per chunk", format=".3f")),
}


def hint(text: object) -> str:
    return f'<span class="hint">{escape(str(text))}</span>'


def _with_code(html: str) -> str:
    """For the page's own sentences, which quote commands in backticks."""
    return re.sub("`(.*?)`", r"<code>\1</code>", html)


def fault(text: object) -> str:
    return f'<span class="fault" role="alert">{escape(str(text))}</span>' if text else ""


def image(picture: Frames, description: str) -> str:
    return f'<img alt="{escape(description)}" src="data:image/jpeg;base64,{base64.b64encode(jpeg(picture)).decode()}">'


def buttons(values: Mapping[str, str]) -> str:
    """By their labels."""
    row = "".join(f'<button value="{escape(value)}">{escape(label)}</button>' for label, value in values.items())
    return f'<div class="buttons">{row}</div>'


def about(world: World) -> str:
    text = hint(world.domain.hint or world.card.description)
    if not world.corrector:
        text += hint(
            " It has no corrector, so there is no CGI and no discrepancy to plot. Fit one with "
            "`cycleworld train corrector`, and start the app with --corrector."
        )
    return f"<b>{escape(world.card.name)}.</b> {_with_code(text)}"


def world_list(worlds: WorldLoader) -> str:
    rows = [
        f"<li><b>{escape(name)}.</b> {hint(listed.description + '.')} {_with_code(escape(listed.obstacle))}</li>"
        for name, listed in worlds.listed.items()
    ]
    return f"<ul>{''.join(rows)}</ul>"


def reading(world: World, blend: Blend, opening: bool) -> str:
    """How the model understands a prompt."""
    parts, ignored = [], list[str]()
    for text, weight in blend.items():
        read = world.text_encoder.read(text, opening)
        words = read.text if len(read.text) < 90 else f"{read.text[:89]}…"
        parts.append(words if len(blend) == 1 else f"{words} ({weight / sum(blend.values()):.0%})")
        ignored += read.ignored
    return escape(" + ".join(parts)) + (" " + hint(f"(no effect: {' '.join(ignored[:20])})") if ignored else "")


def plan(world: World, values: form.Values) -> str:
    """Each line with the time at which it will really begin, or else what is wrong."""
    try:
        form.timeline(values, world)
        written, rows = form.written_timeline(values), []
        length = written.chunks(world)
        for segment, start in zip(written.segments[:MAX_ROWS], first_chunks(written, world), strict=False):
            if start < length:
                fade = hint(f" fading in over {segment.transition:g} s") if segment.transition and start else ""
                rows.append((f"{seconds_at(world, start):.4g} s", reading(world, segment.prompts, start == 0) + fade))
            else:
                rows.append(("", hint(f"{' + '.join(segment.prompts)[:90]} (after the end, so not played)")))
    except Refusal as error:
        return fault(error)
    if (more := len(written.segments) - MAX_ROWS) > 0:
        rows.append(("", hint(f"and {more} more")))
    rows.append((f"{seconds_at(world, length):.4g} s", hint(f"the end. A chunk lasts {world.chunk_seconds:g} s.")))
    return f"<table>{''.join(f'<tr><td>{hint(time)}</td><td>{words}</td></tr>' for time, words in rows)}</table>"


def scores(entry: Entry) -> str:
    """The table has its full size from the start, so that nothing moves when the numbers arrive."""
    video, (chunks, report) = entry.video, entry.report
    known = chunks == video.made and chunks > 0
    sides: Sequence[dict[str, Any]] = report[::-1] if known else [{"side": place} for place in video.places[::-1]]
    domain_scores = {key: (key.replace("_", " ").capitalize(), s) for key, s in video.sides[0].domain.scores.items()}
    title = f"Scores of {video.seconds_at(chunks):.4g} s" if known else "Scores come when it pauses or ends"
    rows = ["".join(f"<th>{escape(text)}</th>" for text in (title, *(side["side"] for side in sides)))]
    for key, (name, score) in (domain_scores | MEASURES).items():
        values, ranked = [side.get(key) for side in sides], key in domain_scores
        meaning = f"{score.meaning}; {score.better} is better." if ranked else f"{score.meaning}."
        best = _better(score, values) if ranked else None
        cells = [_cell(score, value, n == best, known) for n, value in enumerate(values)]
        rows.append(f"<td><b>{escape(name)}.</b> {hint(meaning)}</td>{''.join(cells)}")
    caveat = (
        "One seed cannot show that a setting is better in general. `cycleworld eval` compares many, with intervals."
    )
    return f"<table><tr>{'</tr><tr>'.join(rows)}</tr></table>{_with_code(hint(caveat))}"


def _better(score: Score, values: Sequence[float | None]) -> int | None:
    """Which side is better, if the numbers as shown differ."""
    known = [value for value in values if value is not None]
    if len({format(value, score.format) for value in known}) < 2:
        return None
    return known.index(min(known, key=score.cost))


def _cell(score: Score, value: float | None, is_better: bool, known: bool) -> str:
    if value is None:
        return f"<td>{'n/a' if known else '…'}</td>"
    if is_better:
        return f'<td class="better">{value:{score.format}} <span aria-label="better">✓</span></td>'
    return f"<td>{value:{score.format}}</td>"


def cycle(title: str, inspection: Inspection, local: bool) -> str:
    """What came before a chunk, and what the corrector makes of it."""
    real, guess = inspection.previous, inspection.reconstruction
    if local:
        captions = ["The last picture before the chunk", "That picture, as predicted from each picture of the chunk"]
    else:
        captions = ["The chunk before", "That chunk, predicted backwards"]
    if real.ndim == 4:
        rows = [_evenly(frames) for frames in (real, guess, difference(real, guess))]
        captions.append("Where they differ: black is equal, then red, yellow and white")
    else:
        rows = [frames[-1] for frames in curve_frames([real, guess], 1, stride=max(1, WIDTH // len(real)))]
    figures = [f"<figure>{hint(text)}{image(row, text)}</figure>" for text, row in zip(captions, rows, strict=True)]
    return f"<h3>{escape(title)}</h3>{''.join(figures)}"


def _evenly(frames: NDArray[Any], count: int = 6) -> Frames:
    chosen = frames[np.linspace(0, len(frames) - 1, count).round().astype(int)]
    return np.concatenate(np.pad(chosen, ((0, 0), (0, 0), (2, 2), (0, 0)), constant_values=110), 1)

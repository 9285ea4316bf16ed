"""The charts and pictures that the front ends share."""

import html
import io
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import plotly.graph_objects as go
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from cycleworld_core.playground.labels import was_guided
from cycleworld_core.playground.session import Session
from cycleworld_core.playground.sides import Side
from cycleworld_core.playground.video import Video
from cycleworld_core.sampling.chunk import Chunk
from cycleworld_core.sampling.inspection import Inspection

COLOURS = ("#6366f1", "#f59e0b", "#10b981", "#ec4899")
GREY, FAINT = "#8b8fa0", "rgba(139, 143, 160, 0.18)"  # legible on light and on dark
AXIS = {"gridcolor": FAINT, "zeroline": False, "automargin": True, "fixedrange": True}
SECONDS = {"ticksuffix": " s", "showgrid": False, "ticklabelstandoff": 6}
KEY = "● guided   ○ unguided   ✕ disturbed   ⁞ new prompt"


def styled(traces: Sequence[Any], x: Mapping[str, Any], y: Mapping[str, Any], **layout: Any) -> go.Figure:
    base = {
        "template": {},
        "paper_bgcolor": "rgba(0,0,0,0)",
        "plot_bgcolor": "rgba(0,0,0,0)",
        "font": {"color": GREY, "family": "system-ui, sans-serif"},
        "margin": {"l": 8, "r": 8, "t": 8, "b": 8},
        "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom", "itemclick": False, "tracegroupgap": 0},
        "height": 270,
    }
    return go.Figure(list(traces), {**base, "xaxis": {**AXIS, **x}, "yaxis": {**AXIS, **y}, **layout})


def discrepancy_chart(
    curves: Mapping[str, Sequence[Chunk]] | Sequence[Chunk],
    seconds: float | None = None,
    parent: Sequence[Chunk] = (),
    errors: Sequence[Sequence[float]] = (),
) -> go.Figure:
    """D per chunk. With `errors`, each curve's true error is drawn above it."""
    named = curves if isinstance(curves, Mapping) else {"discrepancy": curves}
    traces = [
        _curve(name, chunks, [c.discrepancy for c in chunks], n) for n, (name, chunks) in enumerate(named.items())
    ]
    has_errors = any(errors)
    for n, ((name, chunks), values) in enumerate(zip(named.items(), errors, strict=False)):
        traces.append(_curve(name, chunks, values, n) | {"yaxis": "y2", "showlegend": False})
    if parent:
        style = {"mode": "lines", "line": {"color": GREY, "width": 1.5, "dash": "dot"}}
        traces.append(_curve("before the branch", parent, [c.discrepancy for c in parent], 0) | style)
    # The chunks of a gradual transition share their texts, and get one mark.
    switches = [b for a, b in pairwise(next(iter(named.values()), [])) if _texts(a) != _texts(b)]
    marks = {
        "x": [x for chunk in switches for x in (chunk.start_seconds, chunk.start_seconds, None)],
        "y": [0, 1, None] * len(switches),
        "line": {"color": GREY, "width": 1, "dash": "dot"},
    }
    traces.append(marks | {"mode": "lines", "yaxis": "y3", "hoverinfo": "skip", "showlegend": False})
    is_empty = not any(chunk.discrepancy is not None for chunks in (parent, *named.values()) for chunk in chunks)
    return styled(
        traces,
        {"title": {"text": KEY, "font": {"size": 11}}, "range": seconds and [0, seconds], **SECONDS},
        {
            "title": "discrepancy D",
            "type": "log",
            "exponentformat": "power",
            "minorloglabels": "none" if _decades(traces[: len(named)]) > 1.5 else "complete",
            "nticks": 4,
            "range": [-3, 0] if is_empty else None,
            "domain": [0, 0.45 if has_errors else 1],
        },
        yaxis2={**AXIS, "title": "true error", "domain": [0.53, 1], "rangemode": "tozero", "visible": has_errors},
        yaxis3={"domain": [0, 1], "range": [0, 1], "visible": False},
        margin={"l": 62, "r": 12, "t": 44, "b": 52},
        height=340,
        showlegend=bool(curves),
    )


def video_chart(video: Video[Side]) -> go.Figure:
    """The curves of all sides, under the labels that the player gives them."""
    names = [f"{place}: {label}" if place else label for place, label in zip(video.places, video.labels, strict=True)]
    curves = dict(zip(names, video.histories, strict=True))
    parent = video.parent if isinstance(video, Session) else ()
    errors = [side.errors()[: video.made] for side in video.sides]
    return discrepancy_chart(curves, video.seconds_at(video.length), parent, errors)


def _curve(name: str, chunks: Sequence[Chunk], values: Sequence[Any], number: int) -> dict[str, Any]:
    known = [(chunk, float(np.mean(value))) for chunk, value in zip(chunks, values, strict=False) if value is not None]
    symbols = ["x" if chunk.disturbance else "circle" if was_guided(chunk) else "circle-open" for chunk, _ in known]
    line = {"color": COLOURS[number % len(COLOURS)], "width": 1.5}
    return {
        "x": [chunk.start_seconds for chunk, _ in known],
        "y": [value for _, value in known],
        "name": _plain(name, 44),
        "legendrank": -number,  # The first curve is that of the right side.
        "mode": "lines+markers",
        "line": line,
        "marker": {
            "size": [10 if symbol == "x" else 5 for symbol in symbols],
            "symbol": symbols,
            "opacity": 1,
            "line": line,
        },
        "customdata": [f"chunk {chunk.index}: {_plain(chunk.text, 40)}" for chunk, _ in known],
        "hovertemplate": "%{y:.3g} at %{x}<br>%{customdata}<extra></extra>",
    }


def _decades(traces: Sequence[Mapping[str, Any]]) -> float:
    values = [y for trace in traces for y in trace["y"] if y > 0]
    return float(np.log10(max(values) / min(values))) if values else np.inf


def _texts(chunk: Chunk) -> object:
    return [set(blend) if isinstance(blend, dict) else None for blend in chunk.prompts[:1]]


def _plain(text: str, length: int) -> str:
    """plotly reads tags in its labels."""
    return html.escape(text if len(text) <= length else f"{text[: length - 1]}…", quote=False)


def steps_chart(inspection: Inspection, guided: bool = True) -> go.Figure:
    """D at each denoising step. An unguided chunk has no before and after."""
    names = [f"step {j}" for j in range(1, len(inspection.steps) + 1)]
    before, after = zip(*inspection.steps, strict=True)
    bars = [go.Bar(x=names, y=before, name="before guidance" if guided else "unguided", marker={"color": GREY})]
    if guided:
        bars.append(go.Bar(x=names, y=after, name="after", marker={"color": COLOURS[0]}))
    figure = styled(bars, {"showgrid": False}, {"title": "D", "tickformat": ".2~g"}, height=240, showlegend=True)
    return figure.update_traces(texttemplate="%{y:.2~g}", textposition="outside", cliponaxis=False)


def difference(real: NDArray[np.uint8], guess: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Black where the pictures agree, then red, yellow and white."""
    distance = np.abs(real.astype(np.int16) - guess).max(-1, keepdims=True) / 255
    return (255 * np.clip(3 * distance - np.arange(3), 0, 1)).astype(np.uint8)


def cycle_sheet(inspection: Inspection, columns: int = 6) -> Image.Image:
    """Three rows: the real predecessor, the corrector's reconstruction, and where they differ."""
    real, guess = inspection.previous, inspection.reconstruction
    return contact_sheet([real, guess, difference(real, guess)], columns)


def contact_sheet(rows: Sequence[NDArray[np.uint8]], columns: int = 6) -> Image.Image:
    """One row of evenly spaced pictures for each clip."""
    picks = [clip[np.linspace(0, len(clip) - 1, columns).round().astype(int)] for clip in rows]
    framed = np.pad(np.stack(picks), ((0, 0), (0, 0), (2, 2), (2, 2), (0, 0)), constant_values=110)
    return Image.fromarray(np.concatenate(np.concatenate(framed, 1), 1))


def latent_sheet(latents: Sequence[Tensor], zoom: int = 6) -> Image.Image:
    """A row per chunk and a tile per frame and channel, each row on its own scale: orange above 0, blue below."""
    rows = [(x[0] / x.abs().max()).flatten(0, 1)[..., None].cpu().numpy() for x in latents]
    tiles = [np.abs(x) * np.where(x > 0, (255, 160, 20), (70, 140, 255)) for x in rows]
    return contact_sheet([x.astype(np.uint8).repeat(zoom, 1).repeat(zoom, 2) for x in tiles], len(rows[0]))


def jpeg(picture: NDArray[np.uint8]) -> bytes:
    Image.fromarray(picture).save(file := io.BytesIO(), "JPEG", quality=80)
    return file.getvalue()

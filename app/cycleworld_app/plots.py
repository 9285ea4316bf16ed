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

from cycleworld_core.sampling.chunk import Chunk
from cycleworld_core.sampling.inspection import Inspection

COLOURS = ("#6366f1", "#f59e0b", "#10b981", "#ec4899")
GREY, FAINT = "#8b8fa0", "rgba(139, 143, 160, 0.18)"  # legible on light and on dark
MAX_LABELS = 8


def styled(traces: Sequence[Any], x: Mapping[str, Any], y: Mapping[str, Any], **layout: Any) -> go.Figure:
    axis = {"gridcolor": FAINT, "zeroline": False, "automargin": True}
    base = {
        "template": {},
        "paper_bgcolor": "rgba(0,0,0,0)",
        "plot_bgcolor": "rgba(0,0,0,0)",
        "font": {"color": GREY, "family": "system-ui, sans-serif"},
        "margin": {"l": 8, "r": 8, "t": 8, "b": 8},
        "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom"},
        "height": 270,
    }
    return go.Figure(list(traces), {**base, "xaxis": {**axis, **x}, "yaxis": {**axis, **y}, **layout})


def discrepancy_chart(
    curves: Mapping[str, Sequence[Chunk]] | Sequence[Chunk], seconds: float | None = None, parent: Sequence[Chunk] = ()
) -> go.Figure:
    """D per chunk. Filled points were guided, crosses were disturbed, and dotted lines mark switches."""
    named = curves if isinstance(curves, Mapping) else {"discrepancy": curves}
    traces = [_curve("before the branch", parent, GREY, "dot")] if parent else []
    traces += [_curve(name, chunks, COLOURS[i % len(COLOURS)]) for i, (name, chunks) in enumerate(named.items())]
    first = next(iter(named.values()), [])
    # The chunks of a gradual transition share their texts, and get one mark.
    switches = [b for a, b in pairwise(first) if _texts(a) != _texts(b)]
    marks = {
        "x": [x for c in switches for x in (c.start_seconds, c.start_seconds, None)],
        "y": [0, 1, None] * len(switches),
    }
    line = {"color": GREY, "width": 1, "dash": "dot"}
    traces.append(
        go.Scatter(**marks, name="switch", mode="lines", yaxis="y2", line=line, hoverinfo="skip", showlegend=False)
    )
    labels = [
        {
            "x": c.start_seconds,
            "y": 1,
            "yref": "paper",
            "xanchor": "left",
            "yanchor": "top",
            "textangle": 90,
            "showarrow": False,
            "text": _plain(c.text, 26),
        }
        for c in switches[-MAX_LABELS:]
    ]
    return styled(
        traces,
        {"title": "seconds", "range": seconds and [0, seconds], "showgrid": False},
        {
            "title": "cycle discrepancy D",
            "type": "log",
            "tickformat": ".2~g",
            "minorloglabels": "complete",
            "nticks": 6,
            "range": None if any(len(c) > 1 for c in (parent, *named.values())) else [-3, 0],
        },
        yaxis2={"overlaying": "y", "range": [0, 1], "visible": False},
        annotations=labels,
        showlegend=True,
    )


def _curve(name: str, chunks: Sequence[Chunk], colour: str, dash: str = "solid") -> go.Scatter:
    measured = [chunk for chunk in chunks if chunk.discrepancy is not None]
    return go.Scatter(
        x=[chunk.start_seconds for chunk in measured],
        y=[float(np.mean(chunk.discrepancy)) for chunk in measured],
        name=_plain(name, 60),
        mode="lines+markers",
        line={"color": colour, "width": 2, "dash": dash},
        marker={
            "size": 7,
            "symbol": ["x" if c.disturbance else "circle" if c.guidance else "circle-open" for c in measured],
        },
        customdata=[chunk.index for chunk in measured],
        hovertemplate="chunk %{customdata}, %{x} s: D = %{y:.3g}<extra></extra>",
    )


def _texts(chunk: Chunk) -> object:
    return [set(blend) if isinstance(blend, dict) else None for blend in chunk.prompts[:1]]


def _plain(text: str, length: int) -> str:
    """plotly reads tags in its labels."""
    return html.escape(text if len(text) <= length else f"{text[: length - 1]}…", quote=False)


def steps_chart(inspection: Inspection) -> go.Figure:
    names = [f"step {j}" for j in range(1, len(inspection.steps) + 1)]
    columns = zip(("before guidance", "after"), zip(*inspection.steps, strict=True), (GREY, COLOURS[0]), strict=True)
    bars = [go.Bar(x=names, y=values, name=name, marker={"color": colour}) for name, values, colour in columns]
    return styled(bars, {"showgrid": False}, {"title": "D"}, height=240)


def cycle_sheet(inspection: Inspection, columns: int = 6) -> Image.Image:
    """Three rows: the real predecessor, the corrector's reconstruction, and where they differ."""
    real, guess = inspection.previous, inspection.reconstruction
    difference = np.abs(real.astype(np.int16) - guess).max(-1, keepdims=True) / 255
    heat = (255 * np.clip(3 * difference - np.arange(3), 0, 1)).astype(np.uint8)  # black, red, yellow, white
    return contact_sheet([real, guess, heat], columns)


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
    Image.fromarray(picture).save(file := io.BytesIO(), "JPEG", quality=90, subsampling=0)
    return file.getvalue()

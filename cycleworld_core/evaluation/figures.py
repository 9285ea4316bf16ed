"""Reports as figures."""

import textwrap
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from numpy.typing import NDArray

from cycleworld_core.evaluation.report import Curve, Report
from cycleworld_core.evaluation.statistics import Estimate

COLOURS = ("#f59e0b", "#6366f1", "#8b8fa0", "#10b981", "#ec4899")
STYLE = {"axes.spines.top": False, "axes.spines.right": False, "text.parse_math": False, "font.size": 10}
TILE = 2.0  # inches
WIDE_RANGE = 50  # Values that span this factor get a logarithmic axis.


def report_figure(report: Report) -> Figure:
    """A report's curves, or else a panel for each of its columns of numbers."""
    with rc_context(STYLE):
        figure = _curves(report.curves) if report.curves else _table(report)
        figure.suptitle(report.title)
    return figure


def _curves(curves: Sequence[Curve]) -> Figure:
    panels = list(dict.fromkeys(curve.panel for curve in curves))
    figure = Figure((2 + 3.6 * len(panels), 3.6), layout="constrained")
    for axes, panel in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        shown = [curve for curve in curves if curve.panel == panel]
        for i, curve in enumerate(shown):
            colour, marker = COLOURS[i % len(COLOURS)], "o" if len(curve.x) < 12 else None
            axes.plot(curve.x, np.array(curve.y, float), color=colour, marker=marker, label=curve.name)
            if curve.low:
                axes.fill_between(curve.x, *np.array([curve.low, curve.high], float), color=colour, alpha=0.2, lw=0)
        axes.set(xlabel="seconds", ylabel=panel)
        _scale(axes.yaxis, [y for curve in shown for y in curve.y])
        axes.legend(frameon=False)
    return figure


def _table(report: Report) -> Figure:
    panels: dict[str, dict[str, Estimate]] = defaultdict(dict)
    for name, row in report.rows.items():
        for column, cell in row.items():
            if isinstance(cell, Estimate) and cell.value is not None and ", minus " not in name:
                panels[column.replace("_", " ")][name] = cell
    names = list(dict.fromkeys(name for cells in panels.values() for name in cells))
    figure = Figure((3.2 + 2.2 * len(panels), 1.4 + 0.3 * len(names)), layout="constrained")
    row_of_axes = figure.subplots(1, max(1, len(panels)), sharey=True, squeeze=False)[0]
    for axes, (column, cells) in zip(row_of_axes, panels.items(), strict=False):
        value, low, high = np.array([(cell.value, cell.low, cell.high) for cell in cells.values()]).T
        places = [names.index(name) for name in cells]
        axes.hlines(places, low, high, color=COLOURS[1])
        axes.plot(value, places, "o", color=COLOURS[1])
        axes.set(xlabel=column, yticks=range(len(names)), yticklabels=names, ylim=(len(names) - 0.5, -0.5))
        axes.grid(axis="y", alpha=0.2)
        _scale(axes.xaxis, value.tolist())
    return figure


def _scale(axis: Any, values: Sequence[float | None]) -> None:
    positive = [value for value in values if value and value > 0]
    if positive and min(value or 0 for value in values) >= 0 and max(positive) > WIDE_RANGE * min(positive):
        axis.axes.set(**{f"{axis.axis_name}scale": "log"})
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter("")


def strip(rows: Mapping[str, Sequence[NDArray[np.uint8]]], seconds: Sequence[float]) -> Figure:
    """A labelled row of pictures for each video, under their times."""
    height, width = next(iter(rows.values()))[0].shape[:2]
    size = (0.4 + TILE * len(seconds), 0.3 + TILE * height / width * len(rows))
    with rc_context(STYLE):
        figure = Figure(size, layout="compressed")
        grid = figure.subplots(len(rows), len(seconds), squeeze=False)
        for line, (name, pictures) in zip(grid, rows.items(), strict=True):
            for axes, picture in zip(line, pictures, strict=True):
                axes.imshow(picture)
                axes.set(xticks=[], yticks=[], frame_on=False)
            line[0].set_ylabel(textwrap.fill(name, 22))
        for axes, time in zip(grid[0], seconds, strict=True):
            axes.set_title(f"{time:.4g} s", fontsize="medium")
    return figure

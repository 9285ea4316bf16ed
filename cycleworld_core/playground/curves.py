"""Pictures for a world of arrays: each feature as a curve that scrolls by."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from cycleworld_core.io.video import Frames

WIDTH, HEIGHT = 384, 288
STRIDE = 4  # pixels from one state to the next
MARGIN = 12
FINE = 2  # Curves are drawn this much larger and then reduced, which smooths them.
GROUND, AXIS = "#171923", "#343849"
COLOURS = ("#818cf8", "#fbbf24", "#34d399", "#f472b6", "#38bdf8", "#fb923c")
MAX_FEATURES = len(COLOURS)


def curve_frames(sides: Sequence[NDArray[Any]], count: int, stride: int = STRIDE) -> list[Frames]:
    """A picture for each of the last `count` states [time, features]. All sides share their scales."""
    everything = np.concatenate(sides)[:, :MAX_FEATURES]
    low, high = everything.min(0), everything.max(0)
    middle, reach = (low + high) / 2, np.maximum(high - low, 1e-12) / 2
    visible = count + WIDTH // stride
    return [_scrolled((states[-visible:, :MAX_FEATURES] - middle) / reach, count, stride) for states in sides]


def _scrolled(states: NDArray[Any], count: int, stride: int) -> Frames:
    """The states lie between −1 and 1. They are drawn once, on a band that each picture shows a part of."""
    width, lane = WIDTH + (count - 1) * stride, HEIGHT / states.shape[1]
    band = Image.new("RGB", (FINE * width, FINE * HEIGHT), GROUND)
    pen = ImageDraw.Draw(band)
    x = width - 1 - stride * np.arange(len(states))[::-1]
    for n, values in enumerate(states.T):
        centre = (n + 0.5) * lane
        pen.line([0, FINE * centre, FINE * width, FINE * centre], AXIS, FINE)
        points = FINE * np.stack([x, centre - values * (lane / 2 - MARGIN)], 1)
        pen.line(points.ravel().tolist(), COLOURS[n], 2 * FINE, joint="curve")
    pixels = np.asarray(band.reduce(FINE))
    return np.stack([pixels[:, n * stride : n * stride + WIDTH] for n in range(count)])

"""Finding the balls in decoded pictures."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from cycleworld_core.domains.balls.simulator import BACKGROUND, COLOURS, RADIUS, Array

LIT = 80  # a pixel with a channel above this belongs to some ball
WHOLE = (0.75, 1.25)  # a whole ball's area, over the true one
SPREAD = 1.15  # and its second moment, at most, over that of a disc of the same area
TRACE = 0.1  # less area than this is no ball at all


@dataclass(frozen=True)
class Tracks:
    position: Array  # [videos, pictures, colours, 2]; NaN where no ball is seen
    whole: NDArray[np.bool_]  # [videos, pictures, colours]

    @property
    def seen(self) -> NDArray[np.bool_]:
        return ~np.isnan(self.position[..., 0])

    @classmethod
    def join(cls, parts: "list[Tracks]", axis: int = 1) -> "Tracks":
        return cls(np.concatenate([p.position for p in parts], axis), np.concatenate([p.whole for p in parts], axis))


@cache
def _hues() -> NDArray[np.float32]:
    colours = np.array(list(COLOURS.values()), np.float32) - np.float32(BACKGROUND[0])
    return (colours / np.linalg.norm(colours, axis=1, keepdims=True)).T


def track(frames: NDArray[np.uint8]) -> Tracks:
    """frames: [videos, pictures, height, width, 3]."""
    videos, pictures, height, width, _ = frames.shape
    pixels = frames.reshape(-1, 3)
    lit = np.flatnonzero(np.maximum(np.maximum(pixels[:, 0], pixels[:, 1]), pixels[:, 2]) > LIT)
    colour = ((pixels[lit] - np.float32(255 * BACKGROUND[0])) @ _hues()).argmax(1)
    picture, place = np.divmod(lit, height * width)
    x, y = (place % width + 0.5) / width, (place // width + 0.5) / height
    ball, shape = picture * len(COLOURS) + colour, (videos, pictures, len(COLOURS))
    count, *sums = (np.bincount(ball, w, np.prod(shape)).reshape(shape) for w in (None, x, y, x * x + y * y))
    mean_x, mean_y, square = (total / np.maximum(count, 1) for total in sums)
    area = count / (height * width * np.pi * RADIUS**2)
    compact = square - mean_x**2 - mean_y**2 < SPREAD * area * RADIUS**2 / 2
    position = np.where(area[..., None] > TRACE, np.stack([mean_x, mean_y], -1), np.nan)
    return Tracks(position, (WHOLE[0] < area) & (area < WHOLE[1]) & compact)

"""Equal elastic balls in the unit box. Lengths are box widths, times are seconds, y points down.

Every scene has one slot per colour, and `present` says which slots hold a ball.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]

COLOURS = {
    "red": (1.0, 0.2, 0.2),
    "green": (0.15, 0.9, 0.3),
    "blue": (0.2, 0.4, 1.0),
    "yellow": (1.0, 0.88, 0.15),
}
BACKGROUND = (0.06, 0.06, 0.06)
RADIUS = 0.1
G = 0.25
GRAVITY = {"none": (0.0, 0.0), "down": (0.0, G), "up": (0.0, -G), "left": (-G, 0.0), "right": (G, 0.0)}
START_SPEED = (0.2, 0.5)
FPS = 16
CHUNK = 12  # pictures
SUBSTEPS = 16
PAIRS = np.triu_indices(len(COLOURS), 1)


@dataclass(frozen=True)
class State:
    position: Array  # [scenes, colours, 2]
    velocity: Array  # [scenes, colours, 2]
    present: NDArray[np.bool_]  # [scenes, colours]


def random_start(present: NDArray[np.bool_], rng: np.random.Generator) -> State:
    """Place the balls apart from each other, each moving in a random direction."""
    position = np.empty((*present.shape, 2))
    crowded = np.ones(len(present), bool)
    while crowded.any():
        position[crowded] = rng.uniform(RADIUS, 1 - RADIUS, position[crowded].shape)
        gaps = np.linalg.norm(position[:, PAIRS[0]] - position[:, PAIRS[1]], axis=-1)
        crowded = (gaps < 2 * RADIUS).any(1)
    angle = rng.uniform(0, 2 * np.pi, present.shape)
    speed = rng.uniform(*START_SPEED, (*present.shape, 1))
    return State(position, speed * np.stack([np.cos(angle), np.sin(angle)], -1), present)


def simulate(start: State, gravity: Array) -> tuple[Array, State]:
    """Return the positions [scenes, pictures, colours, 2], the first being `start`'s, and the next state.

    gravity: [scenes, pictures, 2], acting from each picture to the next. Flight is integrated exactly and
    contacts only exchange momentum, so energy is conserved to rounding error.
    """
    # Scenes go last, so that every operation below runs over one long contiguous axis.
    p, v = (a.transpose(1, 2, 0).copy() for a in (start.position, start.velocity))
    meets = (start.present[:, PAIRS[0]] & start.present[:, PAIRS[1]]).T
    dt = 1 / (FPS * SUBSTEPS)
    path = np.empty((gravity.shape[1], *p.shape))
    for picture, g in enumerate(gravity.transpose(1, 2, 0)):
        path[picture] = p
        kick = g * (dt / 2)
        for _ in range(SUBSTEPS):
            v += kick
            p += v * dt
            v += kick
            _collide(p, v, meets)
    end = State(p.transpose(2, 0, 1), v.transpose(2, 0, 1), start.present)
    return path.transpose(3, 0, 1, 2), end


def _collide(p: Array, v: Array, meets: NDArray[np.bool_]) -> None:
    """Bounce whatever touches and still approaches. p, v: [colours, 2, scenes]; v is changed in place."""
    np.negative(v, out=v, where=((p < RADIUS) & (v < 0)) | ((p > 1 - RADIUS) & (v > 0)))
    offset = p[PAIRS[0]] - p[PAIRS[1]]
    squared = offset[:, 0] ** 2 + offset[:, 1] ** 2
    touching = meets & (squared < (2 * RADIUS) ** 2)
    for pair in np.flatnonzero(touching.any(1)):
        i, j, scenes = PAIRS[0][pair], PAIRS[1][pair], np.flatnonzero(touching[pair])
        normal = offset[pair, :, scenes]
        closing = np.minimum(((v[i, :, scenes] - v[j, :, scenes]) * normal).sum(1), 0)
        impulse = normal * (closing / squared[pair, scenes])[:, None]
        v[i, :, scenes] -= impulse
        v[j, :, scenes] += impulse

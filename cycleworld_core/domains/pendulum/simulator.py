"""A frictionless pendulum. A state is the angle from hanging, in radians, and its rate."""

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
FPS = 16
STIFFNESS = 9.81  # g over the length
SUBSTEPS = 16


def energy(states: Array) -> Array:
    return states[..., 1] ** 2 / 2 + STIFFNESS * (1 - np.cos(states[..., 0]))


def swings(count: int, steps: int, seed: int) -> Array:
    """[count, steps, 2]: swings of 0.3 to 2.5 radians, by the leapfrog method."""
    angle, rate = np.random.default_rng(seed).uniform(0.3, 2.5, count), np.zeros(count)
    states, dt = np.empty((count, steps, 2)), 1 / (FPS * SUBSTEPS)
    for step in range(steps):
        states[:, step] = np.stack([angle, rate], 1)
        for _ in range(SUBSTEPS):
            angle += rate * dt / 2
            rate -= STIFFNESS * np.sin(angle) * dt
            angle += rate * dt / 2
    return states


def training_swings() -> Array:
    return swings(2000, 120, seed=0)

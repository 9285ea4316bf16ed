"""The five physics scores of `balls`, read from pictures. docs/evaluation.md defines them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from cycleworld_core.domains.balls.simulator import CHUNK, FPS, RADIUS, Array, G, State, simulate
from cycleworld_core.domains.balls.tracking import Tracks
from cycleworld_core.evaluation.statistics import Tally

Mask = NDArray[np.bool_]
LAST = 10 * FPS  # pictures in "the last 10 s"
ARC = 6  # pictures in a fitted parabola
TWINS = 4  # simulations behind the motion score


@dataclass(frozen=True)
class Expected:
    """What the prompts asked for."""

    present: Mask  # [videos, colours]
    gravity: Array  # [videos, chunks, 2]
    segment: NDArray[np.int64]  # [videos, chunks]: which prompt each chunk falls under


def score(tracks: Tracks, expected: Expected) -> dict[str, Tally]:
    """Videos must have two chunks or more."""
    intact = intact_pictures(tracks, expected.present)
    chunk_intact = by_chunk(intact).all(2)
    position = np.where(expected.present[:, None, :, None], tracks.position, np.nan)
    return {
        "intact": Tally.of(intact),
        "fault_rate": Tally.of(faulty_chunks(tracks, expected.present)[:, 1:], chunk_intact[:, :-1]),
        "physics_error": Tally.of(physics_error(position, expected), expected.present[:, None, None]),
        "motion": motion(position, expected),
        "obedience": obedience(position, expected),
        "intact_first_chunk": Tally.of(intact[:, :CHUNK]),
        "intact_last_10s": Tally.of(intact[:, -LAST:]),
    }


def intact_pictures(tracks: Tracks, present: Mask) -> Mask:
    return np.all(np.where(present[:, None], tracks.whole, ~tracks.seen), axis=-1)


def faulty_chunks(tracks: Tracks, present: Mask) -> Mask:
    """A ball has jumped if it moves half a radius further than all the balls' recent motion could carry it."""
    step = np.nan_to_num(_steps(tracks.position))
    energy = np.pad(np.linalg.norm(step, axis=-1), ((0, 0), (3, 0)), constant_values=1)
    reach = sliding_window_view(energy[:, :-1], 3, 1).max(-1)
    jumped = np.pad(step.max(-1) > reach + RADIUS / 2, ((0, 0), (1, 0)))
    return by_chunk(jumped | ~intact_pictures(tracks, present)).any(2)


def physics_error(position: Array, expected: Expected) -> Array:
    """In radii, for each ball in each picture of every chunk but the first: [videos, chunks − 1, CHUNK, colours]."""
    chunks, gravity = by_chunk(position), expected.gravity
    before, actual = (x.reshape(-1, *x.shape[2:]) for x in (chunks[:, :-1], chunks[:, 1:]))
    pulls = np.stack([gravity[:, :-1], gravity[:, 1:]], 2).reshape(-1, 2, 2).repeat(CHUNK, 1)
    simulated = _continue(before, pulls)[:, CHUNK:]
    error = np.nan_to_num(np.linalg.norm(simulated - actual, axis=-1) / RADIUS, nan=2)
    return error.clip(max=2).reshape(len(position), -1, *error.shape[1:])


def motion(position: Array, expected: Expected) -> Tally:
    """Collisions are chaotic, so the yardstick is the mean of several simulations, each nudged a little."""
    first = position[:, :CHUNK].repeat(TWINS, 0)
    first = first + np.random.default_rng(0).normal(0, 1e-3, (len(first), 1, *first.shape[2:]))
    twins = _continue(first, expected.gravity.repeat(CHUNK, 1).repeat(TWINS, 0))
    generated, simulated = (
        np.nansum(_steps(path)[:, -LAST:][:, -(path.shape[1] - CHUNK) :], (1, 2)) for path in (position, twins)
    )
    return Tally(generated, simulated.reshape(-1, TWINS).mean(1))


def obedience(position: Array, expected: Expected) -> Tally:
    time = (np.arange(ARC) - (ARC - 1) / 2) / FPS
    curvature = 2 * np.linalg.pinv(np.vander(time, 3))[0]
    arcs = np.where(_in_flight(position)[..., None], position, np.nan)
    acceleration = sliding_window_view(arcs, ARC, 1) @ curvature
    obeyed, asked = np.zeros(len(position)), np.zeros(len(position))
    for video, segment in enumerate(expected.segment):
        for number in np.unique(segment):
            first, last = np.flatnonzero(segment == number)[[0, -1]]
            fits = acceleration[video, first * CHUNK : (last + 1) * CHUNK - ARC + 1].reshape(-1, 2)
            fits = fits[~np.isnan(fits[:, 0])]
            asked[video] += 1
            obeyed[video] += len(fits) and np.linalg.norm(np.median(fits, 0) - expected.gravity[video, first]) < G / 2
    return Tally(obeyed, asked)


def _continue(chunk: Array, gravity: Array) -> Array:
    """Simulate on from the state seen in a chunk [scenes, CHUNK, colours, 2], over all pictures of `gravity`.

    A contact hides the velocity, so the state is read at the latest picture whose neighbours lie on a parabola.
    """
    scenes, pictures = gravity.shape[:2]
    bend = np.linalg.norm(np.diff(chunk, 2, 1) - gravity[:, :1, None] / FPS**2, axis=-1)
    never = np.isnan(bend).all(1, keepdims=True)
    cost = np.nan_to_num(np.where(never, 0, bend), nan=1).max(-1) - 0.001 * np.arange(CHUNK - 2)
    rows, k = np.arange(scenes), cost.argmin(1) + 1
    position, velocity = chunk[rows, k], (chunk[rows, k + 1] - chunk[rows, k - 1]) * FPS / 2
    known = ~np.isnan(position + velocity).any(-1)
    since = np.minimum(k[:, None] + np.arange(pictures), pictures - 1)
    path, _ = simulate(State(np.nan_to_num(position), np.nan_to_num(velocity), known), gravity[rows[:, None], since])
    aligned = path[rows[:, None], np.maximum(np.arange(pictures) - k[:, None], 0)]
    return np.where(known[:, None, :, None], aligned, np.nan)


def _in_flight(position: Array) -> Mask:
    """Whether a ball is too far from the walls and the others to have touched them since half a picture ago."""
    step = np.pad(np.nan_to_num(np.abs(np.diff(position, axis=1))), ((0, 0), (1, 1), (0, 0), (0, 0)), "edge")
    reach = 0.6 * np.maximum(step[:, 1:], step[:, :-1]) + 0.002
    off_walls = (0.5 - RADIUS - np.abs(position - 0.5) > reach).all(-1)
    speed = np.linalg.norm(reach, axis=-1)
    gap = np.linalg.norm(position[:, :, None] - position[:, :, :, None], axis=-1) - 2 * RADIUS
    near = (gap < speed[:, :, None] + speed[..., None]) & ~np.eye(position.shape[2], dtype=bool)
    return off_walls & ~near.any(-1)


def _steps(position: Array) -> Array:
    return np.linalg.norm(np.diff(position, axis=1), axis=-1)


def by_chunk(x: NDArray[Any]) -> Any:
    return x.reshape(len(x), -1, CHUNK, *x.shape[2:])

"""States and actions from NumPy files and tables, with time along the rows."""

import re
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cycleworld_core.errors import Refusal, require

TABLES = {".csv", ".tsv", ".parquet"}
SUFFIXES = {".npy", ".npz", *TABLES}
OBSERVATIONS = ("observations", "observation", "obs", "states", "state")
ACTIONS = r"(actions?|act)([\W_].*|\d+)?"
ENDS = r"(next[._])?(dones?|terminals?|terminated|terminations|timeouts?|truncated|truncations|is_last)"
TIMES = r"t|(time|times|timestamps?|time_?steps?|steps?|frame|frame_index|index|seconds|date|datetime)"
UNIT = r"([ _]?[(\[]?(s|sec|ms|us|ns)[)\]]?)?"
EPISODES = r"(episodes?|ep|run|trajectory|traj|trial|rollout)([ _]?(id|idx|index|number))?"
States = NDArray[np.float64]


@dataclass(frozen=True)
class Columns:
    """The names of a table's columns, or of an archive's arrays. Those not given are found by their names."""

    states: tuple[str, ...] = ()
    actions: tuple[str, ...] = ()


@dataclass(frozen=True)
class Trajectory:
    states: NDArray[Any]
    """[time, features], or pictures: uint8 [time, height, width, 3]."""
    actions: NDArray[Any] | None = None
    """[time − 1, size]: actions[t] leads from t to t + 1."""


@dataclass(frozen=True)
class Recording:
    """What one file holds."""

    trajectories: Sequence[Trajectory]
    columns: Columns = Columns()
    """A table's, if it has a header."""
    unused: Sequence[str] = ()
    """The columns or arrays that are neither states nor actions."""
    uneven: bool = False
    """Whether a column of times shows gaps."""


def read_states(path: Path, columns: Sequence[str] = ()) -> list[States]:
    """The file's trajectories, each [time, features]. A table with a header gives these columns, in this order."""
    recording = read_recording(path, Columns(tuple(columns) if path.suffix.lower() in TABLES else ()))
    require(all(each.states.ndim == 2 for each in recording.trajectories), f"{path} holds pictures, not states.")
    return [each.states.astype(float) for each in recording.trajectories]


def read_recording(path: Path, columns: Columns = Columns()) -> Recording:
    if path.suffix.lower() in TABLES:
        from cycleworld_core.io.tables import read_table  # pandas takes a while to import.

        return read_table(path, columns)
    arrays = _arrays(path)
    states = list(columns.states) or [name for name in OBSERVATIONS if name in arrays][:1]
    actions = list(columns.actions) or named(ACTIONS, list(arrays))
    if path.suffix.lower() == ".npy" or not (states or actions):
        runs = [Trajectory(run) for array in arrays.values() for run in _runs(path, array)]
        require(runs, f"{path} holds no arrays.")
        return Recording(runs)
    return _from_archive(path, arrays, states, actions)


def read_actions(path: Path, columns: Sequence[str] = ()) -> NDArray[Any]:
    """[time, size], from a file of actions: an array, an archive's `actions`, or a table's columns."""
    if path.suffix.lower() in TABLES:
        from cycleworld_core.io.tables import read_action_table

        return read_action_table(path, columns)
    arrays = _arrays(path)
    names = list(arrays) if len(arrays) == 1 else list(columns) or named(ACTIONS, list(arrays))
    require(len(names) == 1 and names[0] in arrays, f"{path} must hold one array of actions, named `actions`.")
    array = _checked(path, arrays[names[0]])
    require(array.ndim <= 2, f"{path} holds an array of shape {array.shape}, not [time, action size].")
    return array.reshape(len(array), -1).copy()


def named(pattern: str, names: Sequence[str]) -> list[str]:
    """A capital T is as likely a temperature as a time."""
    return [name for name in names if re.fullmatch(pattern, name, re.IGNORECASE) and name != "T"]


def between(actions: NDArray[Any], count: int, source: object) -> NDArray[Any]:
    """The actions between `count` states. One that follows the last state is left out."""
    require(
        len(actions) in (count - 1, count),
        f"{source} has {len(actions)} actions for {count} pictures or states. Give one for each, or one fewer.",
    )
    return actions[: count - 1]


def cut(trajectory: Trajectory, ends: NDArray[np.bool_]) -> list[Trajectory]:
    """Split after each state at which `ends` holds."""
    stops = [*(np.flatnonzero(ends[: len(trajectory.states) - 1]) + 1), len(trajectory.states)]
    actions = trajectory.actions
    return [
        Trajectory(trajectory.states[first:stop], None if actions is None else actions[first : stop - 1])
        for first, stop in zip([0, *stops], stops, strict=False)
    ]


def _from_archive(path: Path, arrays: Mapping[str, NDArray[Any]], states: list[str], actions: list[str]) -> Recording:
    held = f"It holds: {', '.join(arrays)}."
    require(len(states) == 1, f"{path} needs one array named `observations`, or one named by --columns. {held}")
    require(len(actions) <= 1, f"{path} has several arrays of actions. Name one with --actions. {held}")
    for name in states + actions:
        require(name in arrays, f"{path} has no array {name!r}. {held}")
    observed, ends = arrays[states[0]], named(ENDS, list(arrays))
    runs = [Trajectory(run) for run in _runs(path, observed)]
    batched = observed.ndim in (3, 5)

    def by_run(name: str) -> NDArray[Any]:
        array = _checked(path, arrays[name])
        array = array if batched else array[None]
        require(
            array.ndim in (2, 3) and len(array) == len(runs),
            f"In {path}, {name} has the shape {arrays[name].shape}, which does not fit {states[0]}, {observed.shape}.",
        )
        return array.reshape(*array.shape[:2], -1)

    for name in actions:
        moves = by_run(name)
        runs = [replace(run, actions=between(moves[i], len(run.states), path)) for i, run in enumerate(runs)]
    if ends:
        flags = np.any([by_run(name)[:, : len(runs[0].states) - 1].any(-1) for name in ends], 0)
        runs = [piece for run, flag in zip(runs, flags, strict=True) for piece in cut(run, flag)]
    return Recording(runs, unused=[name for name in arrays if name not in states + actions])


def _runs(path: Path, array: NDArray[Any]) -> list[NDArray[Any]]:
    _checked(path, array)
    if array.ndim <= 3:
        return list(array if array.ndim == 3 else array.reshape(1, len(array), -1))
    require(
        array.ndim <= 5 and array.dtype == np.uint8 and array.shape[-1] in (1, 3, 4),
        f"{path} holds {array.dtype} of shape {array.shape}. States are [runs, time, features], "
        "and pictures are uint8 [runs, time, height, width, 3].",
    )
    return list(array) if array.ndim == 5 else [array]


def _checked(path: Path, array: NDArray[Any]) -> NDArray[Any]:
    require(array.dtype.kind in "fiub", f"{path} holds {array.dtype} values, where numbers belong.")
    require(array.ndim and array.size, f"{path} holds an array of shape {array.shape}, not [time, features].")
    if not np.isfinite([array.min(), array.max()]).all():
        index = np.argwhere(~np.isfinite(array))[0].tolist()
        raise Refusal(f"{path} holds a number that is not finite, at index {index}.")
    return array


def _arrays(path: Path) -> dict[str, NDArray[Any]]:
    try:
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return {"": np.asarray(loaded)}
        with loaded:
            return dict(loaded)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise Refusal(f"{path} is missing, damaged, or not a plain NumPy array of numbers.") from error

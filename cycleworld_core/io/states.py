"""Arrays of states: .npy, .npz or CSV, with time along the rows."""

import re
import zipfile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from cycleworld_core.errors import Refusal, require
from cycleworld_core.io.text import located, number, read_rows

SUFFIXES = {".npy", ".npz", ".csv", ".tsv"}
States = NDArray[np.float64]


def read_states(path: Path) -> list[States]:
    """The file's trajectories, each [time, features]. A 3-D array holds several."""
    arrays = [_table(path)] if path.suffix.lower() in (".csv", ".tsv") else _arrays(path)
    trajectories = []
    for array in arrays:
        require(array.dtype.kind in "fiub", f"{path} holds {array.dtype} values, where numbers belong.")
        require(
            1 <= array.ndim <= 3 and array.size, f"{path} holds an array of shape {array.shape}, not [time, features]."
        )
        faults = np.argwhere(~np.isfinite(array))
        require(not len(faults), f"{path} holds a number that is not finite, at index {faults[:1].ravel().tolist()}.")
        trajectories += list(array if array.ndim == 3 else array.reshape(1, len(array), -1))
    require(trajectories, f"{path} holds no arrays.")
    return [trajectory.astype(float) for trajectory in trajectories]


def _arrays(path: Path) -> list[NDArray]:
    try:
        loaded = np.load(path, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return [loaded]
        with loaded:
            return list(loaded.values())
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise Refusal(f"{path} is missing, damaged, or not a plain NumPy array of numbers.") from error


def _table(path: Path) -> States:
    rows = read_rows(path)
    width = len(rows[0][1]) if rows else 0
    if rows and not any(re.fullmatch(r"[-+−\d.,]+(e[-+]?\d+)?", cell, re.IGNORECASE) for cell in rows[0][1]):
        del rows[0]  # a header
    table = []
    for line, cells in rows:
        with located(path, line):
            require(len(cells) == width, f"There are {len(cells)} cells, where the first row has {width}.")
            table.append([number(cell, "Each cell") for cell in cells])
            require(np.isfinite(table[-1]).all(), "A number is not finite.")
    return np.array(table)

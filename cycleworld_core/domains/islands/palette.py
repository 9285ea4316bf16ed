"""The colour of each height, moisture and slope, and the way back from a colour."""

from functools import cache

import numpy as np
import torch
from scipy.ndimage import distance_transform_edt
from torch import Tensor

LEVELS = (384, 48, 32)  # of height, moisture and slope
REACH = (4.0, 4.0, 2.0)  # Each runs from minus this to plus this.
CELL = 4  # side of a cell of the colour cube, in steps of 255

SEA = {-4: "081a45", -2.2: "0c2c66", -1.2: "134a8c", -0.55: "1e7bb0", -0.2: "3db5c6", -0.07: "7fdcd4", 0: "e4f7f0"}
PLANTS = {-4: "d9823f", -1.6: "d9a95c", -0.6: "b5b357", 0.2: "6ea648", 1.2: "35853f", 4: "0f523d"}
SAND, ROCK, SNOW = "f3e3b0", "8a7a72", "fbfcff"


def _rgb(colour: str) -> np.ndarray:
    return np.array(list(bytes.fromhex(colour)), float)


def _ramp(x: np.ndarray, stops: dict[float, str]) -> np.ndarray:
    return np.concatenate([np.interp(x, list(stops), each) for each in np.array([*map(_rgb, stops.values())]).T], -1)


def _mix(a: np.ndarray, b: np.ndarray, x: np.ndarray, start: float, end: float) -> np.ndarray:
    return a + (b - a) * np.clip((x - start) / (end - start), 0, 1)


def _grid() -> list[np.ndarray]:
    axes = [((np.arange(n) + 0.5) / n * 2 - 1) * reach for n, reach in zip(LEVELS, REACH, strict=True)]
    return [axis[..., None] for axis in np.meshgrid(*axes, indexing="ij", sparse=True)]


@cache
def colours() -> np.ndarray:
    """uint8 [*LEVELS, 3]. Moisture also tints the sea, so that it can be read everywhere."""
    height, moisture, slope = _grid()
    sea = (_ramp(height, SEA) + moisture * (-2.5, 5, -3)) * (1 + 0.05 * slope)
    ground = _mix(_rgb(SAND) + moisture * (-4, 0, 3), _ramp(moisture, PLANTS), height, 0.1, 0.2)
    ground = _mix(_mix(ground, _rgb(ROCK), height, 0.5, 2.3), _rgb(SNOW), height, 2.05, 2.6)
    relief = np.clip(0.3 + height, 0.3, 1) * np.tanh(0.8 * slope)
    land = ground * (0.96 + relief * (0.34, 0.3, 0.2))  # The light is warm, and the shade cool.
    return _mix(sea, land, height, -0.015, 0.035).clip(0, 255).round().astype(np.uint8)


@cache
def readings(device: torch.device) -> tuple[Tensor, Tensor]:
    """For each cell of the colour cube: the likeliest height and moisture, and one over their variances."""
    height, moisture, slope = (x.ravel() for x in np.broadcast_arrays(*_grid()))
    side = 256 // CELL
    cells = np.ravel_multi_index(tuple((colours().reshape(-1, 3) // CELL).T), (side,) * 3)
    odds = np.exp(-(height**2 + moisture**2) / 4 - slope**2)
    fields = np.stack([height, moisture])
    total, first, second = (
        np.stack([np.bincount(cells, odds * x**power, side**3) for x in fields]).reshape(2, side, side, side)
        for power in (0, 1, 2)
    )
    # A colour that is never painted, as after compression, is read as the nearest that is, and trusted less.
    distance, nearest = distance_transform_edt(total[0] == 0, return_indices=True)
    mean, square = (moment[:, *nearest] / total[:, *nearest] for moment in (first, second))
    precision = 1 / (square - mean**2 + 0.002 + 0.01 * distance**2)
    with torch.inference_mode(False):
        return torch.tensor(mean).float().to(device), torch.tensor(precision).float().to(device)

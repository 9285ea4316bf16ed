"""Turning a drawing, or any picture, into a map."""

import numpy as np
import torch
import torch.nn.functional as F
from scipy.ndimage import distance_transform_edt
from torch import Tensor

from cycleworld_core.domains.islands.simulator import FIELDS, SCENERIES, SIDE, make_maps, smoothed
from cycleworld_core.randomness import keyed_noise

GRID = 128
FAINTEST = 0.08  # A smaller difference from the ground's colour is no ink.
WIDENING, SHORE = 0.014, 0.05  # in map widths: added to each side of a stroke; from the coast to the hills
TEXTURE = 0.4  # of a random map, added away from the coast


def map_from_sketch(picture: Tensor) -> Tensor:
    """Whatever stands out from the colour of the border of a picture [3, height, width] becomes land."""
    border = torch.cat([picture[:, 0], picture[:, -1], picture[:, :, 0], picture[:, :, -1]], 1)
    contrast = (picture - border.median(1).values[:, None, None]).abs().amax(0)
    ink = contrast > max(FAINTEST, contrast.max().item() / 3)
    land = F.adaptive_max_pool2d(ink[None].float(), GRID)[0].bool().numpy()
    inland = F.avg_pool2d(torch.tensor(_signed_distance(land))[None].float() / GRID + WIDENING, GRID // SIDE)[0]
    shape = torch.tanh(inland / SHORE)
    scenery = torch.tensor([list(SCENERIES).index("islands")])
    height, moisture = make_maps(scenery, keyed_noise((1, FIELDS, SIDE, SIDE), "sketch"))[0]
    return smoothed(torch.stack([1.4 * shape + TEXTURE * shape**2 * (height - height.mean()), moisture]))


def _signed_distance(land: np.ndarray) -> np.ndarray:
    """To the coast, in pixels: positive on land. The picture wraps round."""
    if not land.any():
        return np.full(land.shape, -GRID)
    tiled = np.pad(land, GRID // 2, "wrap")
    distance = distance_transform_edt(tiled) - distance_transform_edt(~tiled)
    return distance[GRID // 2 : -GRID // 2, GRID // 2 : -GRID // 2]

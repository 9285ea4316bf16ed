"""A picture, a clip or an array of states for a video to start from."""

from collections import deque
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cycleworld_core.errors import require
from cycleworld_core.io.states import read_states
from cycleworld_core.io.video import read_pictures
from cycleworld_core.models.world import World


@torch.no_grad()
def read_start(world: World, path: str | Path) -> Tensor:
    """Latents for `start=`: the last whole chunks that fit the context. A still picture is held for one chunk."""
    path, codec, sampler = Path(path), world.codec, world.card.sampler
    lengths = [
        codec.picture_count(n) for n in range(sampler.chunk_frames, sampler.context_frames, sampler.chunk_frames)
    ]
    source: Iterable[NDArray[Any]]
    if world.has_pictures:
        source = read_pictures(path, world.card.size, world.card.fps)
    else:
        source = read_states(path, codec.config.names)[0]
    clip = list(deque(source, lengths[-1]))
    if len(clip) == 1:
        clip *= lengths[0]
    require(len(clip) >= lengths[0], f"{path} is too short: a start needs {lengths[0] / world.card.fps:g} s.")
    x = torch.from_numpy(np.stack(clip[-max(n for n in lengths if n <= len(clip)) :]))[None]
    if world.has_pictures:
        return codec.encode_start(x.to(world.device).movedim(-1, -3) / 255).float().cpu()
    features = world.chunk_shape[1] // codec.pictures_per_frame
    require(x.shape[-1] == features, f"{path} has {x.shape[-1]} features, and this world's states have {features}.")
    return codec.encode(x)

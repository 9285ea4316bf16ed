"""Users' own videos or arrays, checked and encoded."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from cycleworld_core.errors import require
from cycleworld_core.io import states
from cycleworld_core.io.text import read_text
from cycleworld_core.io.video import read_pictures
from cycleworld_core.models.codec import Codec, Size
from cycleworld_core.models.plain_codecs import PatchCodec, PatchCodecConfig, StateCodec, StateCodecConfig
from cycleworld_core.worlds.parts import file_hash

VIDEOS = {".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".gif"}
SHORTEST = 24  # pictures or states: two chunks
FPS, LONG_SIDE = 16, 96


@dataclass(frozen=True)
class Dataset:
    codec: Codec
    size: Size
    latents: Sequence[Tensor]
    captions: Sequence[str]
    identity: object
    """Changes whenever the data does."""


def read_dataset(path: Path, size: Size | None = None) -> Dataset:
    """A file, or a folder of them. A text file with the same name holds a caption."""
    require(path.exists(), f"There is no file or folder {path}.")
    found = [p for p in sorted(path.rglob("*")) if not any(part.startswith(".") for part in p.relative_to(path).parts)]
    files = found if path.is_dir() else [path]
    videos, arrays = ([p for p in files if p.suffix.lower() in kinds] for kinds in (VIDEOS, states.SUFFIXES))
    require(videos or arrays, f"{path} holds no videos ({', '.join(sorted(VIDEOS))}) and no arrays (.npy, .npz, .csv).")
    require(
        not (videos and arrays),
        f"{path} mixes videos with arrays, such as {''.join(map(str, arrays[:1]))}. Keep one kind.",
    )
    captions = {
        p: " ".join(read_text(t).split()) if (t := p.with_suffix(".txt")).is_file() else "" for p in videos + arrays
    }
    identity = [(file_hash(p), caption) for p, caption in captions.items()]
    if videos:
        return _videos(captions, size, identity)
    named = [(p, trajectory) for p in arrays for trajectory in states.read_states(p)]
    for p, trajectory in named:
        require(
            len(trajectory) >= SHORTEST, f"{p} is too short: {len(trajectory)} states, where {SHORTEST} are needed."
        )
        first, features = named[0][0], named[0][1].shape[1]
        require(trajectory.shape[1] == features, f"{p} has {trajectory.shape[1]} features, and {first} has {features}.")
    return array_dataset([trajectory for _, trajectory in named], [captions[p] for p, _ in named], identity)


def array_dataset(trajectories: Sequence[states.States], captions: Sequence[str], identity: object) -> Dataset:
    rows = np.concatenate(trajectories)
    codec = StateCodec(StateCodecConfig(tuple(rows.mean(0).tolist()), tuple(rows.std(0).tolist())))
    latents = [codec.encode(torch.tensor(x[None, : len(x) // 4 * 4]))[0] for x in trajectories]
    return Dataset(codec, (rows.shape[1], 1), latents, captions, identity)


def _videos(captions: dict[Path, str], size: Size | None, identity: object) -> Dataset:
    shapes = {}
    for p in captions:
        start = [picture.shape for picture in islice(read_pictures(p, fps=FPS), SHORTEST)]
        require(len(start) == SHORTEST, f"{p} is too short: a video must last {SHORTEST / FPS:g} s.")
        shapes[p] = start[0][1::-1]
    first, (width, height) = next(iter(shapes.items()))
    for p, (w, h) in () if size else shapes.items():
        require(
            (w, h) == (width, height),
            f"{p} is {w}x{h}, and {first} is {width}x{height}. To crop them alike, give --size.",
        )
    shrink = min(1, LONG_SIDE / max(width, height))
    size = size or (16 * max(1, round(width * shrink / 16)), 16 * max(1, round(height * shrink / 16)))
    require(
        all(side % 16 == 0 and 16 <= side <= 512 for side in size),
        "Width and height must be multiples of 16, up to 512.",
    )
    codec = PatchCodec(PatchCodecConfig())
    codec.fit(block for p in tqdm(captions, "fitting the codec", leave=False) for block in _blocks(p, size))
    latents = [
        torch.cat([codec.encode(block)[0] for block in _blocks(p, size)]).half()
        for p in tqdm(captions, "encoding", leave=False)
    ]
    return Dataset(codec, size, latents, list(captions.values()), identity)


def _blocks(path: Path, size: Size) -> Iterator[Tensor]:
    pictures = read_pictures(path, size, FPS)
    while len(block := list(islice(pictures, 64))) >= 4:
        yield torch.from_numpy(np.stack(block[: len(block) // 4 * 4]))[None].movedim(-1, -3) / 255

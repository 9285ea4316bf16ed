"""A user's data, checked to be of one kind and ready to be encoded."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm.auto import tqdm

from cycleworld_core.domains.custom.episodes import SHORTEST, Episode, Found
from cycleworld_core.domains.custom.folders import read_folder
from cycleworld_core.errors import require
from cycleworld_core.io.states import Columns
from cycleworld_core.models.actions import ActionSpace
from cycleworld_core.models.codec import Size
from cycleworld_core.worlds.parts import file_hash

FPS, LONG_SIDE = 16.0, 96
MOST_CHOICES = 64
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Dataset:
    found: Found
    size: Size
    """Of the pictures, or the number of features and 1."""
    fps: float
    actions: ActionSpace | None

    @property
    def episodes(self) -> Sequence[Episode]:
        return self.found.episodes

    @property
    def has_pictures(self) -> bool:
        return len(self.episodes[0].shape) == 2

    def hashes(self) -> list[tuple[str, str]]:
        """Each file's hash and caption. They change whenever the data does."""
        files = tqdm(self.found.files.items(), "reading files", leave=False, delay=1)
        return [(file_hash(path), caption) for path, caption in files]

    def announce(self) -> None:
        """Say how the data was read, and all that was left out."""
        states, actions = (f" ({', '.join(names)})" if names else "" for names in vars(self.found.header).values())
        kind = "{}x{} pictures".format(*self.size) if self.has_pictures else f"{self.size[0]} features{states}"
        moves = "no actions"
        if space := self.actions:
            moves = f"{len(space.choices)} discrete actions" if space.choices else f"actions of size {space.size}"
        captioned = sum(bool(episode.caption) for episode in self.episodes)
        log.warning("Episodes: %d, %d with a caption; %s; %s%s.", len(self.episodes), captioned, kind, moves, actions)
        for note in self.found.notes:
            log.warning("Left out %s.", note)


def read_dataset(
    path: Path,
    size: Size | None = None,
    columns: Columns = Columns(),
    fps: float | None = None,
    header: Columns = Columns(),
) -> Dataset:
    """A file, a folder of them, or a LeRobot data set. Episodes that are too short are left out."""
    require(path.exists(), f"There is no file or folder {path}.")
    if (path / "meta" / "info.json").is_file():
        from cycleworld_core.domains.custom.lerobot import read_lerobot

        found = read_lerobot(path, columns)
    else:
        found = read_folder(path, columns, fps or FPS, header)
    found = _long_enough(found)
    first = found.episodes[0]
    require(first.actions or not columns.actions, f"{first.name} has no names for --actions to choose from.")
    for episode in found.episodes:
        _check_alike(episode, first, size is not None)
    require(
        not (fps and first.fps) or _same_rate(fps, first.fps),
        f"{first.name} has {first.fps} pictures a second, not {fps}, and its actions would not survive resampling.",
    )
    actions = _action_space(found.episodes) if first.actions else None
    size = _picture_size(first, size) if len(first.shape) == 2 else (first.shape[0], 1)
    return Dataset(found, size, fps or first.fps or FPS, actions)


def moments(arrays: Iterable[NDArray[Any]]) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The mean and standard deviation of each column. Sums are taken from the first row, so offsets lose no digits."""
    count, total, squares, origin = 0, np.zeros(()), np.zeros(()), None
    for array in arrays:
        origin = array[0].astype(float) if origin is None else origin
        x = array - origin
        count, total, squares = count + len(x), total + x.sum(0), squares + np.square(x).sum(0)
    assert origin is not None
    deviation = np.sqrt(np.maximum(squares / count - np.square(total / count), 0))
    return tuple((origin + total / count).tolist()), tuple(deviation.tolist())


def _long_enough(found: Found) -> Found:
    kept, faults = [], []
    for episode in tqdm(found.episodes, "checking episodes", leave=False, delay=1):
        if (count := episode.count(SHORTEST)) == SHORTEST:
            kept.append(episode)
        else:
            noun = "pictures" if len(episode.shape) == 2 else "states"
            faults.append((episode.name, f"is too short: {count} {noun}, where {SHORTEST} are needed"))
    require(kept, f"{' '.join(faults[0]) if faults else 'There are no episodes'}.")
    return replace(found, episodes=kept, notes=[*found.notes, *(f"{name}, which {why}" for name, why in faults)])


def _check_alike(episode: Episode, first: Episode, cropped: bool) -> None:
    name = episode.name
    require(len(episode.shape) == len(first.shape), f"{name} and {first.name} mix pictures with states. Keep one kind.")
    if len(first.shape) == 1:
        require(
            episode.shape == first.shape,
            f"{name} has {episode.shape[0]} features, and {first.name} has {first.shape[0]}.",
        )
    else:
        sizes = ["{1}x{0}".format(*each.shape) for each in (episode, first)]
        require(
            cropped or episode.shape == first.shape,
            f"{name} is {sizes[0]}, and {first.name} is {sizes[1]}. To crop them alike, give --size.",
        )
    require(
        bool(episode.actions) == bool(first.actions),
        f"Only one of {name} and {first.name} has actions. Give them for every episode, or for none.",
    )
    require(
        _same_rate(episode.fps, first.fps),
        f"{name} has {episode.fps} pictures a second, and {first.name} has {first.fps}. They must agree.",
    )


def _same_rate(a: float | None, b: float | None) -> bool:
    return not (a and b) or abs(a / b - 1) < 0.05


def _picture_size(episode: Episode, size: Size | None) -> Size:
    height, width = episode.shape
    shrink = min(1, LONG_SIDE / max(width, height))
    size = size or (16 * max(1, round(width * shrink / 16)), 16 * max(1, round(height * shrink / 16)))
    require(
        all(side % 16 == 0 and 16 <= side <= 512 for side in size),
        "Width and height must be multiples of 16, up to 512.",
    )
    return size


def _action_space(episodes: Sequence[Episode]) -> ActionSpace:
    """One column of a few integers is a choice. Anything else is a vector."""
    choices, sizes, discrete = set[int](), list[int](), True

    def checked(episode: Episode) -> NDArray[Any]:
        nonlocal discrete
        assert episode.actions
        x = episode.actions()
        sizes.append(x.shape[1])
        require(
            sizes[-1] == sizes[0],
            f"{episode.name} has actions of size {sizes[-1]}, and {episodes[0].name} of size {sizes[0]}.",
        )
        discrete = discrete and x.dtype.kind in "iub" and x.shape[1] == 1 and len(choices) <= MOST_CHOICES
        choices.update(map(int, np.unique(x)) if discrete else ())
        return x

    mean, deviation = moments(map(checked, tqdm(episodes, "reading actions", leave=False, delay=1)))
    if discrete and len(choices) <= MOST_CHOICES:
        return ActionSpace(choices=tuple(sorted(choices)))
    return ActionSpace(mean, deviation)

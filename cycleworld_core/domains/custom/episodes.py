"""A clip or a run of states, whatever file it came from."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from tqdm.auto import tqdm

from cycleworld_core.io.pictures import as_seen
from cycleworld_core.io.states import Columns
from cycleworld_core.io.video import fitted
from cycleworld_core.models.codec import Size

SHORTEST = 24  # pictures or states: two chunks


@dataclass(frozen=True)
class Episode:
    """It holds no data, and reads its file when asked."""

    name: str
    caption: str
    shape: tuple[int, ...]
    """(features,) of a state, or (height, width) of a picture."""
    observations: Callable[[Size | None], Iterable[NDArray[Any]]]
    """States, or pictures cropped and scaled to a size."""
    actions: Callable[[], NDArray[Any]] | None = None
    """[time, size]: actions[t] leads from t to t + 1."""
    fps: float | None = None
    """Its own rate, if it has one and is not resampled."""

    def count(self, at_most: int | None = None) -> int:
        return sum(1 for _ in in_sight(islice(self.observations((16, 16)), at_most), "counting"))


@dataclass(frozen=True)
class Found:
    """What a reader made of a file or a folder."""

    episodes: Sequence[Episode]
    files: Mapping[Path, str]
    """All that the episodes are read from, each with its caption."""
    notes: Sequence[str] = ()
    """A line for each file, column or array that is left out."""
    header: Columns = Columns()
    """The names of the tables' states and actions."""
    whole: bool = True
    """Whether every column and array of those files is a state."""


def in_sight(observations: Iterable[NDArray[Any]], doing: str) -> Iterable[NDArray[Any]]:
    """With a line of progress if the episode takes a while."""
    return tqdm(observations, doing, leave=False, delay=2, mininterval=1, unit=" pictures")


def fit_all(observations: Iterable[NDArray[Any]], size: Size | None) -> Iterator[NDArray[Any]]:
    """An array's pictures in RGB at this size. States pass as they are."""
    for x in observations:
        yield x if x.ndim == 1 else fitted(as_seen(Image.fromarray(np.squeeze(x, 2) if x.shape[2] == 1 else x)), size)

"""Episodes from a LeRobot data set of version 3, whose tables and videos each hold many episodes."""

import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from PIL import Image
from tqdm.auto import tqdm

from cycleworld_core.domains.custom.episodes import Episode, Found
from cycleworld_core.errors import Refusal, parsed, require
from cycleworld_core.io.files import read_json
from cycleworld_core.io.pictures import as_seen, readable
from cycleworld_core.io.states import Columns
from cycleworld_core.io.tables import numbers, read_parquet
from cycleworld_core.io.video import fitted, read_pictures
from cycleworld_core.models.codec import Size

Rows = Callable[[], pd.DataFrame]


@dataclass(frozen=True)
class Feature:
    dtype: str


@dataclass(frozen=True)
class Info:
    fps: float
    features: dict[str, Feature]
    data_path: str
    video_path: str | None = None


def read_lerobot(root: Path, columns: Columns) -> Found:
    """By default the first camera, or else `observation.state`, with `action`. An episode's tasks are its caption."""
    info = _info(root / "meta" / "info.json")
    cameras = [key for key, feature in info.features.items() if feature.dtype in ("video", "image")]
    observed = list(columns.states) or cameras[:1] or ["observation.state"]
    actions = list(columns.actions) or [key for key in info.features if key == "action"]
    for key in observed + actions:
        require(key in info.features, f"{root} has no feature {key!r}. It has: {', '.join(info.features)}.")
    require(len(observed) == 1 or not {*observed} & {*cameras}, "--columns takes one camera, or any number of states.")
    key, kind = observed[0], info.features[observed[0]].dtype
    tabled = ["episode_index", "frame_index", *actions, *([] if kind == "video" else observed)]
    load = lru_cache(1)(partial(read_parquet, columns=tabled))  # One file is in memory at a time.

    lists = sorted((root / "meta" / "episodes").glob("*/*.parquet"))
    require(lists, f"{root} has no list of episodes in meta/episodes. Download all of it.")
    episodes, files = [], dict.fromkeys(lists, "")
    for entry in tqdm([e for path in lists for e in read_parquet(path).to_dict("records")], leave=False, delay=1):
        try:
            number, length, caption = entry["episode_index"], entry["length"], " ".join(entry["tasks"])
            table = root / _filled(info.data_path, entry, "data")
            rows = partial(_rows, load, table, number, length)
            if kind == "video":
                video = root / _filled(info.video_path or "", entry, f"videos/{key}", video_key=key)
                read = partial(_video, video, entry[f"videos/{key}/from_timestamp"], length)
                files[video] = ""
            else:
                read = partial(_images if kind == "image" else _states, table, rows, observed)
        except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
            raise Refusal(f"The episodes or paths of {root} do not follow LeRobot's version 3, at {error}.") from error
        files[table], name = "", f"episode {number} of {root}"
        first = next(read(None), None)
        if first is None:
            raise Refusal(f"{name} is missing from its file. Download the data set again.")
        moves = partial(_numbers, table, rows, actions) if actions else None
        episodes.append(Episode(name, caption, first.shape[:2], read, moves, info.fps))
    others = [name for name in info.features if name.startswith("observation") and name not in observed]
    return Found(episodes, files, [f"{name} in {root}: --columns chooses what is observed" for name in others])


def _info(path: Path) -> Info:
    data = read_json(path)
    version = str(data.get("codebase_version"))
    require(version.startswith("v3."), f"{path} is of LeRobot's format {version}. Convert it to v3.0 with LeRobot.")
    return parsed(Info, data, path)


def _filled(template: str, entry: Mapping[Any, Any], part: str, **more: str) -> str:
    return template.format(chunk_index=entry[f"{part}/chunk_index"], file_index=entry[f"{part}/file_index"], **more)


def _rows(load: Callable[[Path], pd.DataFrame], path: Path, episode: int, length: int) -> pd.DataFrame:
    table = load(path)
    rows = table[table["episode_index"] == episode].sort_values("frame_index")
    require(len(rows) == length, f"{path} has {len(rows)} rows of episode {episode}, which should have {length}.")
    return rows


def _numbers(path: Path, rows: Rows, keys: Sequence[str]) -> NDArray[Any]:
    return numbers(path, rows(), keys)


def _states(path: Path, rows: Rows, keys: Sequence[str], size: Size | None) -> Iterator[NDArray[Any]]:
    return iter(_numbers(path, rows, keys).astype(np.float64))


def _images(path: Path, rows: Rows, keys: Sequence[str], size: Size | None) -> Iterator[NDArray[Any]]:
    for cell in rows()[keys[0]]:
        with readable(path), Image.open(io.BytesIO(cell["bytes"] or b"")) as image:
            yield fitted(as_seen(image), size)


def _video(path: Path, start: float, length: int, size: Size | None) -> Iterator[NDArray[Any]]:
    return islice(read_pictures(path, size, start=start), length)

"""Finding a custom world's data: in the training folder around it, or in the files that `world.data` names."""

import logging
import shutil
import tempfile
import weakref
from functools import lru_cache
from pathlib import Path
from typing import Literal

from cycleworld_core.domains.custom.datasets import read_dataset
from cycleworld_core.domains.custom.folders import list_files
from cycleworld_core.domains.custom.footage import Footage
from cycleworld_core.domains.custom.store import ENCODED, FORMAT, INDEX, Index, Span, Store
from cycleworld_core.errors import parsed, require
from cycleworld_core.io.files import read_json
from cycleworld_core.io.states import Columns
from cycleworld_core.models.codec import Size
from cycleworld_core.models.world import World

Part = Literal["training", "tuning", "report"]
log = logging.getLogger(__name__)
_given: weakref.WeakKeyDictionary[object, tuple[object, Path, list[str]]] = weakref.WeakKeyDictionary()


def footage(world: World, part: Part) -> Footage | None:
    """Data that is given takes the place of the reported part alone, so nothing is ever tuned on it."""
    if part == "report" and world.data:
        folder, captions = _given_data(world, Path(world.data))
        spans = [Span(n) for n in range(len(captions))]
        return Footage(Store(folder, world.card, world.codec), spans, captions, world.text_encoder)
    folder, index = _training_data(world)
    if not index:
        return None
    store = Store(folder, world.card, world.codec)
    return Footage(store, getattr(index.split, part), index.captions, world.text_encoder)


def read_index(folder: Path) -> Index | None:
    path = folder / INDEX
    return _index(path, path.stat().st_mtime_ns) if path.is_file() else None


@lru_cache(1)
def _index(path: Path, written: int) -> Index:
    return parsed(Index, read_json(path, FORMAT), path)


def _training_data(world: World) -> tuple[Path, Index | None]:
    if world.folder is None:
        return Path(), None
    folder = world.folder.resolve().parent / ENCODED / Path(world.card.space).name
    index = read_index(folder)
    return folder, index if index and index.size == tuple(world.card.size) else None


def _given_data(world: World, path: Path) -> tuple[Path, list[str]]:
    """It is encoded once, into a temporary folder that lasts as long as the world's codec."""
    require(path.exists(), f"There is no file or folder {path}.")
    files = list_files(path) if path.is_dir() else [path]
    key = world.card, [(file.resolve(), file.stat().st_mtime_ns) for file in files if file.exists()]
    if world.codec not in _given or _given[world.codec][0] != key:
        folder = Path(tempfile.mkdtemp(prefix="cycleworld-"))
        weakref.finalize(world.codec, shutil.rmtree, folder, ignore_errors=True)
        _given[world.codec] = key, folder, _encode(world, path, folder)
    return _given[world.codec][1:]


def _encode(world: World, path: Path, folder: Path) -> list[str]:
    """Read the data as the world's own was read, and give its captions."""
    card, (_, trained) = world.card, _training_data(world)
    header = Columns() if world.has_pictures else Columns(world.codec.config.names)
    size = card.size if world.has_pictures else None
    data = read_dataset(path, size, trained.columns if trained else Columns(), card.fps, header)
    mine, theirs = _kind(world.has_pictures, card.size), _kind(data.has_pictures, data.size)
    require(theirs == mine, f"{path} holds {theirs}, and the world {card.name} makes {mine}.")
    require(data.actions or not card.actions, f"The world {card.name} needs actions, and {path} holds none.")
    require(card.actions or not data.actions, f"{path} holds actions, and the world {card.name} takes none.")
    data.announce()
    if trained and {*trained.hashes} & {digest for digest, _ in data.hashes()}:
        log.warning("The world was trained on files of %s, so these scores flatter it. Leave --data out.", path)
    Store(folder, card, world.codec).write(data.episodes, world.device)
    return [episode.caption for episode in data.episodes]


def _kind(has_pictures: bool, size: Size) -> str:
    return "pictures" if has_pictures else f"states of {size[0]} features"

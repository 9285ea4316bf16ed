"""Writing worlds and correctors."""

import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path

import torch

from cycleworld_core.errors import Refusal
from cycleworld_core.io.files import move_in, read_json, write_json
from cycleworld_core.models.corrector import Corrector, Pairing
from cycleworld_core.models.transformer import CausalWan
from cycleworld_core.models.world import Card, World
from cycleworld_core.worlds.catalogue import CARD, FORMAT
from cycleworld_core.worlds.parts import CONFIG, WEIGHTS, save_part

PAIRINGS = "corrector.json"


@contextmanager
def building(folder: Path) -> Iterator[Path]:
    """Yield a hidden folder whose files move into `folder` once all are written. Files that are not ours stay."""
    is_new = not folder.exists()
    partial = folder.with_name(f".{folder.name}.partial") if is_new else folder / ".partial-build"
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        if is_new:
            partial.rename(folder)
        else:
            _update(folder, partial)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _update(folder: Path, built: Path) -> None:
    """Of the old files that have no successor, only the generators that the old card names are deleted."""
    files = [path.relative_to(built) for path in built.rglob("*") if path.is_file()]
    files.sort(key=lambda path: str(path) not in (CARD, PAIRINGS))
    generators = _generators(folder)
    move_in(built, folder, files, [Path(name, file) for name in generators for file in (CONFIG, WEIGHTS)])
    for name in generators:
        with suppress(OSError):  # It is not empty.
            (folder / name).rmdir()


def _generators(folder: Path) -> list[str]:
    try:
        names = read_json(folder / CARD)["variants"].values()
        return [name for name in names if re.fullmatch(r"generator-[\w.+-]+", name)]
    except (Refusal, KeyError, AttributeError, TypeError):
        return []


def save_world(
    world: World, folder: Path, dtype: torch.dtype | None = None, variants: Mapping[str, CausalWan] | None = None
) -> None:
    """All but the corrector. `variants` are further generators; the world's own is the default."""
    save_part(world.generator, folder / "generator", dtype)
    save_part(world.text_encoder, folder / "text_encoder", dtype)
    save_part(world.codec, folder / "codec", dtype)
    folders = {world.variant or "baseline": "generator"}
    for name, generator in (variants or {}).items():
        folders[name] = f"generator-{name}"
        save_part(generator, folder / folders[name], dtype)
    write_json(folder / CARD, {"format": FORMAT, **asdict(world.card), "variants": folders})


def generator_id(world: World) -> str:
    return "+".join(world.hashes[part][:16] for part in ("generator", "lora") if part in world.hashes)


def save_corrector(
    corrector: Corrector, card: Card, pairings: Mapping[str, Pairing], folder: Path, dtype: torch.dtype | None = None
) -> None:
    """`pairings` is keyed by `generator_id`."""
    save_part(corrector.network, folder, dtype)
    record = {
        "format": FORMAT,
        "licence": card.licence,
        "space": card.space,
        "pairings": {generator: asdict(pairing) for generator, pairing in pairings.items()},
    }
    write_json(folder / PAIRINGS, record)

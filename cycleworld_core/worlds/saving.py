"""Writing worlds and correctors."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

import torch

from cycleworld_core.io.files import write_json
from cycleworld_core.models.corrector import Corrector, Pairing
from cycleworld_core.models.transformer import CausalWan
from cycleworld_core.models.world import Card, World
from cycleworld_core.worlds.catalogue import CARD, FORMAT
from cycleworld_core.worlds.parts import save_part

PAIRINGS = "corrector.json"


@contextmanager
def building(folder: Path) -> Iterator[Path]:
    """Yield a hidden folder that takes the place of `folder` once it is complete."""
    partial, old = (folder.with_name(f".{folder.name}.{state}") for state in ("partial", "old"))
    for leftover in (partial, old):
        shutil.rmtree(leftover, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        if folder.exists():
            folder.rename(old)  # All or nothing: on Windows, files that are in use cannot be deleted.
        partial.rename(folder)
        shutil.rmtree(old, ignore_errors=True)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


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

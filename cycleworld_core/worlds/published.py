"""Turning a published 1.3B checkpoint into a world, once."""

import logging
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import torch
from filelock import FileLock

from cycleworld_core.errors import Refusal, require
from cycleworld_core.io.files import read_json, write_json
from cycleworld_core.models.schedule import Sampler
from cycleworld_core.models.taehv import Taehv, TaehvConfig
from cycleworld_core.models.transformer import TransformerConfig
from cycleworld_core.models.umt5 import WAN, Umt5, Umt5Config
from cycleworld_core.models.world import Card, World
from cycleworld_core.worlds import catalogue, hub
from cycleworld_core.worlds.catalogue import PUBLISHED
from cycleworld_core.worlds.checkpoints import read_weights, wan_network
from cycleworld_core.worlds.lora import merge_lora, read_lora
from cycleworld_core.worlds.parts import assign, save_part
from cycleworld_core.worlds.saving import building, save_world

TAEHV = "https://raw.githubusercontent.com/madebyollin/taehv/1f14a568f24bf8811e0a0ac601613e04fc1581e8/taew2_1.pth"
EXAMPLES = (
    "A red kite climbs over a windy beach at sunset, its tail rippling, waves rolling in below. Steady wide shot.",
    "The red kite dives towards the beach and skims the wet sand, while gulls scatter. Steady wide shot.",
)
GB = {"wan": 23.3, "world": 3.2, "memory": 14.0}  # from parameter counts
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Files:
    """Local files to use instead of downloads."""

    generator: Path | None = None
    entry: str | None = None
    lora: Path | None = None
    wan: Path | None = None
    """A copy of the Wan2.1 diffusers repository: its text_encoder, tokenizer and vae folders."""
    taehv: Path | None = None


def card_like(name: str) -> Card:
    """The card of a published generator."""
    require(name in PUBLISHED, f"The published generators are {', '.join(PUBLISHED)}, not {name!r}.")
    known = PUBLISHED[name]
    return Card(
        name,
        known.licence,
        known.description,
        sampler=Sampler(**known.sampler),
        examples=EXAMPLES,
        needs_gpu=True,
        precision="bfloat16",
        space="wan2.1",
    )


def obtain(name: str) -> Path:
    """The folder of a published world. Of several processes that lack it, one adds it and the others wait."""
    with _adding():
        return catalogue.installed().get(name) or _add(card_like(name), Files())


def add_world(name: str, files: Files = Files(), like: str | None = None, licence: str | None = None) -> Path:
    """Add a published world, or under another name any generator file of the same family."""
    known = PUBLISHED.get(name)
    like = like or (name if known else "self-forcing")
    require(re.fullmatch(r"\w[\w.-]{0,63}", name), f"{name!r} cannot name a world. Use letters, digits and dashes.")
    require(like in PUBLISHED, f"--like must be one of {', '.join(PUBLISHED)}, not {like!r}.")
    require(known or files.generator, f"{name} is not one of {', '.join(PUBLISHED)}. Name its file with --generator.")
    for path in (files.generator, files.lora, files.wan, files.taehv):
        require(path is None or path.exists(), f"There is no file or folder {path}.")
    card = replace(
        card_like(like),
        name=name,
        licence=licence or (known.licence if known else "that of the files it was made from"),
        description=known.description if known else f"A Wan2.1 generator, sampled like {like}",
    )
    with _adding():
        existing = catalogue.installed().get(name)
        require(not existing, f"The world {name} exists. To add it anew, delete {existing}.")
        return _add(card, files)


@contextmanager
def _adding() -> Iterator[None]:
    home = catalogue.home()
    lock = FileLock(home.with_suffix(".lock"))
    try:
        home.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except TimeoutError:
        log.warning("Waiting for another process, which is adding a world.")
        lock.acquire()
    except OSError as error:
        raise Refusal(f"Cannot write to {home}: {error.strerror}. Set CYCLEWORLD_HOME to another folder.") from error
    try:
        yield
    finally:
        lock.release()


def _add(card: Card, given: Files) -> Path:
    files, target = _download(card, given), catalogue.home() / card.name
    assert files.wan
    # A downloaded encoder is named by its revision, which means the same on every computer.
    text = Umt5Config(str(given.wan.absolute())) if given.wan else Umt5Config(revision=hub.revision(files.wan))
    with building(target) as folder:
        _convert(card, files, text, folder)
        write_json(folder / "sources.json", _sources(card, given, files))
    return target


def _sources(card: Card, given: Files, files: Files) -> dict[str, object]:
    """What the world was made from: downloads with their revisions, and the names of local files."""
    sources: dict[str, object] = {"wan": {"repository": WAN, "revision": hub.revision(files.wan)}, "taehv": TAEHV}
    if known := PUBLISHED.get(card.name):
        for part, file, path in (("generator", known.generator, files.generator), ("lora", known.lora, files.lora)):
            if file:
                sources[part] = {"repository": known.repository, "file": file, "revision": hub.revision(path)}
    return sources | {part: path.name for part, path in vars(given).items() if isinstance(path, Path)}


def _download(card: Card, files: Files) -> Files:
    known, size = PUBLISHED.get(card.name), 0 if files.wan else GB["wan"]
    if known and not files.generator:
        size += known.gigabytes
    if known and not files.lora:
        size += known.lora_gigabytes
    log.warning("Adding %s, licensed %s. Up to %.0f GB will be downloaded.", card.name, card.licence, size)
    if size:
        _need(psutil.virtual_memory().total, GB["memory"], "memory")
        _need(shutil.disk_usage(catalogue.home()).free, GB["world"], f"free disk space in {catalogue.home()}")
        cache, room = hub.room([WAN, *([known.repository] if known else [])])
        shared = cache.stat().st_dev == catalogue.home().stat().st_dev
        needed = size + GB["world"] if shared else size
        _need(room, needed, f"disk space for downloads in {cache} (HF_HOME moves them)")
    if known:
        generator = files.generator or hub.download(known.repository, known.generator)
        lora = files.lora or (hub.download(known.repository, known.lora) if known.lora else None)
        files = replace(files, generator=generator, lora=lora, entry=files.entry or known.entry)
    if not files.taehv:
        files = replace(files, taehv=catalogue.home() / "taew2_1.pth")
        with hub.fetching(TAEHV):
            torch.hub.download_url_to_file(TAEHV, str(files.taehv))
    return replace(
        files, wan=files.wan or hub.snapshot(WAN, ["text_encoder/*", "tokenizer/*", "vae/*", "transformer/config.json"])
    )


def _need(available: int, gigabytes: float, what: str) -> None:
    require(
        available >= gigabytes * 1e9, f"This needs {gigabytes:g} GB of {what}, and there are {available / 1e9:.1f}."
    )


def _convert(card: Card, files: Files, text: Umt5Config, folder: Path) -> None:
    from cycleworld_core.models.wan_vae import WanVae, WanVaeConfig

    assert files.generator and files.wan and files.taehv
    state = read_weights(files.generator, [files.entry] if files.entry else ["generator_ema", "generator", "model"])
    generator = wan_network(state, wan_config(files.wan / "transformer"), files.generator)
    if files.lora:
        merge_lora(generator, read_lora(files.lora))

    vae = WanVae(WanVaeConfig(read_json(files.wan / "vae" / "config.json")))
    weights = files.wan / "vae" / "diffusion_pytorch_model.safetensors"
    assign(vae.vae, read_weights(weights), weights)
    for part in ("text_encoder", "tokenizer"):
        require((files.wan / part).is_dir(), f"{files.wan} has no {part} folder. It must be a copy of {WAN}.")

    tiny = Taehv(TaehvConfig())
    assign(tiny, tiny.trimmed(read_weights(files.taehv)), files.taehv)
    save_part(tiny, folder / "fast_codec")
    save_world(World(card, Umt5(text), generator, vae), folder, torch.bfloat16)


def wan_config(folder: Path) -> TransformerConfig:
    """The sizes in a diffusers transformer folder. Without one, those of 1.3B."""
    if not folder.is_dir():
        return TransformerConfig()
    c = read_json(folder / "config.json")
    heads = c["num_attention_heads"]
    return TransformerConfig(
        heads * c["attention_head_dim"],
        heads,
        c["ffn_dim"],
        c["num_layers"],
        text_dim=c["text_dim"],
        freq_dim=c["freq_dim"],
    )

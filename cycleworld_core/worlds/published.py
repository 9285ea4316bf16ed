"""Turning a published 1.3B checkpoint into a world, once."""

import logging
import re
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import torch

from cycleworld_core.errors import require
from cycleworld_core.io.files import claimed, read_json
from cycleworld_core.models.schedule import Sampler
from cycleworld_core.models.taehv import Taehv, TaehvConfig
from cycleworld_core.models.transformer import TransformerConfig
from cycleworld_core.models.world import Card, World
from cycleworld_core.worlds import catalogue, hub
from cycleworld_core.worlds.checkpoints import read_weights, wan_network
from cycleworld_core.worlds.lora import merge_lora, read_lora
from cycleworld_core.worlds.parts import assign, save_part
from cycleworld_core.worlds.saving import building, save_world

WAN = "Wan-AI/Wan2.1-T2V-1.3B-Diffusers"
TAEHV = "https://raw.githubusercontent.com/madebyollin/taehv/1f14a568f24bf8811e0a0ac601613e04fc1581e8/taew2_1.pth"
SAMPLERS = {
    "longlive": Sampler(),
    "self-forcing": Sampler(context_frames=21, sink_frames=0),
    "causvid": Sampler((1000.0, 757.0, 522.0), shift=8.0, context_frames=21, sink_frames=0),
}
EXAMPLES = (
    "A red kite climbs over a windy beach at sunset, its tail rippling, waves rolling in below. Steady wide shot.",
    "The red kite dives towards the beach and skims the wet sand, while gulls scatter. Steady wide shot.",
)
GB = {"generator": 5.7, "lora": 2.8, "wan": 23.3, "world": 3.2, "memory": 14.0}  # from parameter counts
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


def add_world(name: str, files: Files = Files(), like: str | None = None, licence: str | None = None) -> Path:
    """Add a published world, or under another name any generator file of the same family."""
    known, target = catalogue.PUBLISHED.get(name), catalogue.home() / name
    like = like or (name if known else "self-forcing")
    require(re.fullmatch(r"\w[\w.-]{0,63}", name), f"{name!r} cannot name a world. Use letters, digits and dashes.")
    require(
        name not in catalogue.installed(), f"The world {name} exists. To add it anew, delete {catalogue.find(name)}."
    )
    require(like in SAMPLERS, f"--like must be one of {', '.join(SAMPLERS)}, not {like!r}.")
    require(known or files.generator, f"{name} is not one of {', '.join(SAMPLERS)}. Give its weights with --generator.")
    for path in (files.generator, files.lora, files.wan, files.taehv):
        require(path is None or path.exists(), f"There is no file or folder {path}.")
    card = Card(
        name,
        licence or (known.licence if known else "that of the files it was made from"),
        known.description if known else f"A Wan2.1 generator, sampled like {like}",
        sampler=SAMPLERS[like],
        examples=EXAMPLES,
        needs_gpu=True,
        precision="bfloat16",
        space="wan2.1",
    )
    with claimed(catalogue.home()):
        files = _download(card, known, files)
        with building(target) as folder:
            _convert(card, files, folder)
    return target


def _download(card: Card, known: catalogue.Published | None, files: Files) -> Files:
    wanted = {"generator": not files.generator, "lora": known and known.lora and not files.lora, "wan": not files.wan}
    size = sum(GB[part] for part in wanted if wanted[part])
    log.warning("Adding %s, licensed %s. Up to %.0f GB will be downloaded.", card.name, card.licence, size)
    if size:
        _need(psutil.virtual_memory().total, GB["memory"], "memory")
        _need(shutil.disk_usage(catalogue.home()).free, GB["world"], f"free disk space in {catalogue.home()}")
        cache, room = hub.room([WAN, *([known.repository] if known else [])])
        shared = cache.stat().st_dev == catalogue.home().stat().st_dev
        _need(room, size + shared * GB["world"], f"disk space for downloads in {cache} (HF_HOME moves them)")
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


def _convert(card: Card, files: Files, folder: Path) -> None:
    from cycleworld_core.models.umt5 import Umt5, Umt5Config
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
    save_world(World(card, Umt5(Umt5Config(str(files.wan.absolute()))), generator, vae), folder, torch.bfloat16)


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

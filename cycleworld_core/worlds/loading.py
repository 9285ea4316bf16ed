"""From a name, a folder or a Hub repository to a World."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import torch
from torch import nn

from cycleworld_core import registry
from cycleworld_core.errors import parsed, require
from cycleworld_core.io.files import read_json
from cycleworld_core.models.codec import Codec, Size
from cycleworld_core.models.corrector import KINDS, Corrector, Pairing
from cycleworld_core.models.text import TextEncoder
from cycleworld_core.models.transformer import CausalWan
from cycleworld_core.models.world import Card, World
from cycleworld_core.sampling.calibration import measure_scales
from cycleworld_core.worlds import catalogue, hub, published
from cycleworld_core.worlds.acceleration import accelerate
from cycleworld_core.worlds.devices import choose_device, choose_dtype
from cycleworld_core.worlds.lora import merge_lora, read_lora
from cycleworld_core.worlds.parts import file_hash, load_part, part_hash
from cycleworld_core.worlds.saving import PAIRINGS, generator_id

log = logging.getLogger(__name__)


@torch.inference_mode(False)  # Guidance could not differentiate through weights that were loaded in that mode.
@torch.no_grad()
def load_world(
    source: str | Path = registry.DEFAULT_WORLD,
    *,
    variant: str | None = None,
    corrector: str | Path | None = None,
    lora: str | Path | None = None,
    size: Size | None = None,
    device: str | torch.device | None = None,
    decoder: Literal["fast", "full"] = "fast",
    steps: int | None = None,
    context: int | None = None,
    compile: bool = False,
) -> World:
    """Load a world, frozen and ready to run.

    corrector: the name of one that is stored with the world, or a folder that `cycleworld train corrector` wrote.
    lora: an adapter file, merged into the generator.
    size: width and height of the pictures.
    decoder: "full" takes the Wan VAE where a world also has the tiny decoder.
    steps, context: fewer denoising steps, or another attention span in latent frames. Both change the video.
    """
    folder = _locate(source, device)
    data = read_json(folder / catalogue.CARD, catalogue.FORMAT)
    card = adjusted(read_card(folder), steps, context)
    place = choose_device(device, card.needs_gpu)
    dtype = choose_dtype(place, card.precision)
    variants = parsed(dict[str, str], data.get("variants") or {"baseline": "generator"}, folder / catalogue.CARD)
    variant = variant or next(iter(variants))
    require(variant in variants, f"The world {card.name} has no variant {variant!r}. It has: {', '.join(variants)}.")
    require(decoder in ("fast", "full"), f"decoder must be 'fast' or 'full', not {decoder!r}.")
    tiny = decoder == "fast" and (folder / "fast_codec").is_dir()
    parts = {
        "generator": folder / Path(variants[variant]).name,
        "text_encoder": folder / "text_encoder",
        "codec": folder / ("fast_codec" if tiny else "codec"),
    }

    codec = load_part(parts["codec"], Codec, dtype, place)  # type: ignore[type-abstract]
    if size is not None:
        card = replace(card, size=codec.checked(size, card.size))
    adapter = None if lora is None else read_lora(Path(lora))
    generator = load_part(parts["generator"], CausalWan, dtype, place)
    text_encoder = load_part(parts["text_encoder"], TextEncoder)  # type: ignore[type-abstract]
    hashes = {name: part_hash(path) for name, path in parts.items()}
    if adapter:
        merge_lora(generator, adapter)
        hashes["lora"] = file_hash(adapter.file)
    world = World(card, text_encoder, generator, codec, None, variant, hashes, tuple(variants), folder)
    if corrector is not None or (folder / "corrector").is_dir():
        world = _with_corrector(world, _find_corrector(folder, corrector))
    accelerate(world, compile)
    if world.corrector and not world.corrector.pairing.scales:
        log.info("Measuring the step scale, since this corrector is new to this generator.")
        pairing = Pairing(measure_scales(world))
        world = replace(world, corrector=replace(world.corrector, pairing=pairing))
    return world


def read_card(folder: Path) -> Card:
    data = read_json(folder / catalogue.CARD, catalogue.FORMAT)
    if "domain" not in data:  # Release 0.1.0 named neither.
        parts = [read_json(folder / part / "config.json").get("_class_name", "") for part in ("codec", "text_encoder")]
        data["domain"] = next((n for n in registry.DOMAINS if registry.domain(n).recognises(data, parts)), "general")
        data["precision"] = "bfloat16" if data.get("needs_gpu") else "float32"
    return parsed(Card, data, folder / catalogue.CARD)


def _locate(source: str | Path, device: str | torch.device | None) -> Path:
    if folder := catalogue.find(source):
        return folder
    if source in catalogue.PUBLISHED:
        choose_device(device, needs_gpu=True)
        return published.obtain(str(source))
    if catalogue.is_hub_id(source):
        choose_device(device, read_json(hub.download(str(source), catalogue.CARD)).get("needs_gpu", False))
        return hub.snapshot(str(source), ["*.json", "*.safetensors"])
    raise catalogue.unknown(source)


def adjusted(card: Card, steps: int | None, context: int | None) -> Card:
    sampler, count = card.sampler, len(card.sampler.timesteps)
    if steps is not None:
        require(steps in range(1, count + 1), f"steps must be a whole number from 1 to {count}, not {steps!r}.")
        kept = torch.linspace(0, count - 1, steps).round().int()
        sampler = replace(sampler, timesteps=tuple(sampler.timesteps[i] for i in kept))
    if context is not None:
        require(
            context in range(1, 241), f"context must be a whole number of latent frames up to 240, not {context!r}."
        )
        require(
            context == sampler.context_frames or not sampler.fresh_context,
            f"{card.name} was trained with a context of {sampler.context_frames} only. Leave the context out.",
        )
        sampler = replace(sampler, context_frames=context)
    return replace(card, sampler=sampler)


@dataclass(frozen=True)
class _Pairings:
    space: str
    pairings: dict[str, Pairing]


def stored_correctors(folder: Path) -> dict[str, Path]:
    """A world's correctors by name. The default comes first, and is named after its kind."""
    default = {_kind(folder / "corrector"): folder / "corrector"} if (folder / "corrector").is_dir() else {}
    return default | {path.name.removeprefix("corrector-"): path for path in sorted(folder.glob("corrector-*/"))}


def _kind(folder: Path) -> str:
    name = read_json(folder / "config.json").get("_class_name")
    return next((corrector.kind for network, corrector in KINDS.items() if network.__name__ == name), "paper")


def _find_corrector(world: Path, corrector: str | Path | None) -> Path:
    if corrector is None:
        return world / "corrector"
    stored = stored_correctors(world)
    if isinstance(corrector, str) and corrector in stored:
        mine = any((path / PAIRINGS).is_file() for path in (Path(corrector), Path(corrector, "corrector")))
        require(
            not mine,
            f"{corrector!r} names both a corrector of this world and a folder here. "
            f"Write ./{corrector} for the folder, or {stored[corrector]} for the other.",
        )
        return stored[corrector]
    names = f"This world has: {', '.join(stored)}." if stored else "This world has none of its own."
    require(Path(corrector).is_dir(), f"There is no corrector or folder {str(corrector)!r}. {names}")
    return Path(corrector)


def _with_corrector(world: World, folder: Path) -> World:
    folder = next((path for path in (folder, folder / "corrector") if (path / PAIRINGS).is_file()), folder)
    record = parsed(_Pairings, read_json(folder / PAIRINGS, catalogue.FORMAT), folder / PAIRINGS)
    require(
        record.space == world.card.space,
        f"The corrector {folder} was fitted for another codec or text encoder ({record.space}) than those of "
        f"{world.card.name} ({world.card.space}). Fit one with `cycleworld train corrector`.",
    )
    # Our own kinds are there to be exact, and cost next to nothing in float32.
    dtype = world.generator.proj_out.weight.dtype if _kind(folder) == "paper" else torch.float32
    network = load_part(folder, nn.Module, dtype, world.device)
    require(isinstance(network, tuple(KINDS)), f"{folder} holds a {type(network).__name__}, not a corrector.")
    corrector = replace(Corrector.of(network), pairing=record.pairings.get(generator_id(world), Pairing()))
    return replace(world, corrector=corrector, hashes={**world.hashes, "corrector": part_hash(folder)})

"""From a name, a folder or a Hub repository to a World."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import torch

from cycleworld_core.errors import parsed, require
from cycleworld_core.io.files import read_json
from cycleworld_core.models.codec import Codec, Size
from cycleworld_core.models.corrector import Corrector, Pairing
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


def load_world(
    source: str | Path = "balls",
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

    corrector: a folder that `cycleworld train corrector` wrote, in place of the world's own.
    lora: an adapter file, merged into the generator.
    size: width and height of the pictures.
    decoder: "full" takes the Wan VAE where a world also has the tiny decoder.
    steps, context: fewer denoising steps, or another attention span in latent frames. Both change the video.
    """
    folder = _locate(source, device)
    data = read_json(folder / catalogue.CARD, catalogue.FORMAT)
    card = adjusted(parsed(Card, data, folder / catalogue.CARD), steps, context)
    place = choose_device(device, card.needs_gpu)
    dtype = choose_dtype(place, card.needs_gpu)
    variants = data.get("variants") or {"baseline": "generator"}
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
    world = World(card, text_encoder, generator, codec, None, variant, hashes, tuple(variants))
    if corrector is not None or (folder / "corrector").is_dir():
        world = _with_corrector(world, folder / "corrector" if corrector is None else Path(corrector))
    accelerate(world, compile)
    if world.corrector and not world.corrector.pairing.scales:
        log.info("Measuring the step scale, since this corrector is new to this generator.")
        pairing = Pairing(measure_scales(world))
        world = replace(world, corrector=replace(world.corrector, pairing=pairing))
    return world


def _locate(source: str | Path, device: str | torch.device | None) -> Path:
    if folder := catalogue.find(source):
        return folder
    if source in catalogue.PUBLISHED:
        choose_device(device, needs_gpu=True)
        return published.add_world(str(source))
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
    context_timestep: float
    pairings: dict[str, Pairing]


def _with_corrector(world: World, folder: Path) -> World:
    folder = next((path for path in (folder, folder / "corrector") if (path / PAIRINGS).is_file()), folder)
    record = parsed(_Pairings, read_json(folder / PAIRINGS, catalogue.FORMAT), folder / PAIRINGS)
    require(
        record.space == world.card.space,
        f"The corrector {folder} was fitted for another codec or text encoder ({record.space}) than those of "
        f"{world.card.name} ({world.card.space}). Fit one with `cycleworld train corrector`.",
    )
    network = load_part(folder, CausalWan, world.generator.proj_out.weight.dtype, world.device)
    corrector = Corrector(network, record.pairings.get(generator_id(world), Pairing()), record.context_timestep)
    return replace(world, corrector=corrector, hashes={**world.hashes, "corrector": part_hash(folder)})

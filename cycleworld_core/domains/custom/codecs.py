"""Choosing, fitting and judging the codec of a user's data."""

import math
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cycleworld_core.domains.custom.datasets import Dataset, moments
from cycleworld_core.errors import Refusal, require, require_number
from cycleworld_core.io.files import read_json
from cycleworld_core.models.codec import Codec, Size
from cycleworld_core.models.plain_codecs import (
    PatchCodec,
    PatchCodecConfig,
    PictureCodec,
    PictureCodecConfig,
    StateCodec,
    StateCodecConfig,
)
from cycleworld_core.models.taehv import Taehv, TaehvConfig
from cycleworld_core.worlds import catalogue, hub, published
from cycleworld_core.worlds.checkpoints import read_weights
from cycleworld_core.worlds.parts import WEIGHTS, assign

DEFAULT = "64"
BLOCK = 64  # pictures that are encoded at once
WARM_UP = 12  # latent frames that a codec with a memory sees again before each block
FORMS = "a number of components, whole:N, taehv, wan, or the Hub name or folder of a diffusers VAE"
Observations = Iterable[NDArray[Any]]


def unfitted_codec(choice: str | None, data: Dataset) -> Codec:
    """Checks the choice, and loads a pretrained codec."""
    if not data.has_pictures:
        require(choice is None, "States are standardised, and take no other codec. Leave --codec out.")
        return StateCodec(StateCodecConfig((0.0,) * data.size[0], (1.0,) * data.size[0], data.found.header.states))
    choice = choice or DEFAULT
    if match := re.fullmatch(r"(whole:)?([0-9]{1,9})", choice):
        require_number("The number of components", count := int(match[2]), 1, 768, whole=True)
        return PictureCodec(PictureCodecConfig(count, data.size)) if match[1] else PatchCodec(PatchCodecConfig(count))
    codec = _taehv(choice) if choice == "taehv" or Path(choice).is_file() else _vae(choice)
    return codec.eval().requires_grad_(False)


def fit_codec(codec: Codec, episodes: Iterable[Observations]) -> Codec:
    if isinstance(codec, StateCodec):
        mean, deviation = moments(np.stack(block) for each in episodes for block in _blocks(each))
        return StateCodec(StateCodecConfig(mean, deviation, codec.config.names))
    if isinstance(codec, PatchCodec | PictureCodec):
        blocks = (block[: len(block) // 4 * 4] for each in episodes for block in _blocks(each))
        codec.fit(_as_tensor(block) for block in blocks if block)
    return codec


def frame_count(codec: Codec, pictures: int) -> int:
    """How many latent frames `encoded` makes of so many pictures."""
    return max(0, pictures - codec.lone_first_picture) // codec.pictures_per_frame


@torch.no_grad()
def encoded(codec: Codec, observations: Observations, device: torch.device | str) -> Iterator[Tensor]:
    """An episode's latents [frames, channels, height, width], a block at a time."""
    held, seen, step = list[NDArray[Any]](), 0, codec.pictures_per_frame
    for block in _blocks(observations):
        held += block
        frames = frame_count(codec, len(held))
        if frames > seen:
            x = _as_tensor(held[: step * frames + codec.lone_first_picture])
            yield codec.encode(x.to(device))[0, seen:frames].float().cpu()
            seen = min(frames, WARM_UP) if codec.remembers else 0
            held = held[step * (frames - seen) :]


@torch.no_grad()
def round_trip(codec: Codec, pictures: list[NDArray[Any]], size: Size, device: torch.device | str) -> NDArray[Any]:
    """The first of these pictures, as they come back from the codec."""
    latents = torch.cat(list(encoded(codec, pictures, device)))[None]
    require(
        latents.shape[2:] == codec.latent_shape(size) and all(side == 1 or side % 2 == 0 for side in latents.shape[3:]),
        f"This codec makes latents {list(latents.shape[2:])} of this size, which cannot be used. Choose another.",
    )
    return codec.frames(latents.to(device), size, {})[0].cpu().numpy()


def psnr(pairs: Iterable[tuple[NDArray[Any], NDArray[Any]]]) -> float:
    """In dB, of 8-bit pictures and their copies."""
    error = np.mean([np.square(a.astype(float) - b).mean() for a, b in pairs])
    return 10 * math.log10(255**2 / error) if error else math.inf


def _blocks(observations: Observations) -> Iterator[list[NDArray[Any]]]:
    remaining = iter(observations)
    while block := list(islice(remaining, BLOCK)):
        yield block


def _as_tensor(block: list[NDArray[Any]]) -> Tensor:
    x = np.stack(block)[None]
    return torch.from_numpy(x.astype(float)) if x.ndim == 3 else torch.from_numpy(x).movedim(-1, -3) / 255


def _taehv(choice: str) -> Codec:
    path = Path(choice)
    if choice == "taehv" and not (path := catalogue.home() / "taew2_1.pth").exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with hub.fetching(published.TAEHV):
            torch.hub.download_url_to_file(published.TAEHV, str(path))
    codec = Taehv(TaehvConfig())
    assign(codec, codec.trimmed(read_weights(path)), path)
    return codec.float()


def _vae(choice: str) -> Codec:
    """A repository or folder that is a VAE, or holds one as `vae`."""
    from cycleworld_core.models.image_vae import ImageVae, ImageVaeConfig
    from cycleworld_core.models.wan_vae import WanVae, WanVaeConfig

    source = published.WAN if choice == "wan" else choice
    require(Path(source).is_dir() or catalogue.is_hub_id(source), f"--codec must be {FORMS}, not {choice!r}.")
    wanted = [f"{place}{file}" for place in ("", "vae/") for file in ("config.json", WEIGHTS)]
    folder = Path(source) if Path(source).is_dir() else hub.snapshot(source, wanted)
    folder = folder / "vae" if (folder / "vae").is_dir() else folder
    require((folder / WEIGHTS).is_file(), f"{choice} has no {WEIGHTS}. --codec must be {FORMS}.")
    config = read_json(folder / "config.json")
    kind = config.get("_class_name")
    require(
        kind in ("AutoencoderKL", "AutoencoderKLWan"), f"{choice} holds a {kind}, not an AutoencoderKL or Wan's VAE."
    )
    settings = {key: value for key, value in config.items() if not key.startswith("_")}
    codec = ImageVae(ImageVaeConfig(settings)) if kind == "AutoencoderKL" else WanVae(WanVaeConfig(settings))
    try:  # diffusers knows the names that older files give their weights.
        codec.vae = type(codec.vae).from_pretrained(folder, use_safetensors=True).float()
    except (OSError, ValueError, RuntimeError) as error:
        raise Refusal(f"The weights of {choice} are damaged, or do not fit its config.json.") from error
    return codec

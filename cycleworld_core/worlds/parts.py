"""A world's parts on disk, in diffusers' layout: a folder with a config.json and one safetensors file."""

import hashlib
import json
import shutil
from collections.abc import Mapping
from dataclasses import asdict
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar, get_type_hints

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from cycleworld_core import registry
from cycleworld_core.errors import Refusal, parsed, require
from cycleworld_core.io.files import read_json, replacing, write_json

CONFIG = "config.json"
WEIGHTS = "diffusion_pytorch_model.safetensors"
CLASSES = {  # The classes that a config.json can name, besides the domains' own, and their modules.
    "CausalWan": "transformer",
    "LocalNetwork": "local",
    "TrajectoryNetwork": "trajectory",
    "PatchCodec": "plain_codecs",
    "PictureCodec": "plain_codecs",
    "ImageVae": "image_vae",
    "StateCodec": "plain_codecs",
    "WanVae": "wan_vae",
    "Taehv": "taehv",
    "Vocabulary": "vocabulary",
    "Umt5": "umt5",
}
Part = TypeVar("Part", bound=nn.Module)


def save_part(part: Any, folder: Path, dtype: torch.dtype | None = None) -> None:
    """The config is written last, so a part that has one is whole."""
    folder.mkdir(parents=True, exist_ok=True)
    if state := part.state_dict():
        with replacing(folder / WEIGHTS) as partial:
            save_file({key: x.to("cpu", dtype, copy=True).contiguous() for key, x in state.items()}, partial)
    known = {*CLASSES, *registry.parts()}
    name = next(kind.__name__ for kind in type(part).__mro__ if kind.__name__ in known)
    write_json(folder / CONFIG, {"_class_name": name, **asdict(part.config)})
    if state:  # safetensors makes its file private, whatever the umask says.
        shutil.copymode(folder / CONFIG, folder / WEIGHTS)


def load_part(folder: Path, role: type[Part], dtype: torch.dtype = torch.float32, device: Any = "cpu") -> Part:
    """A frozen part, ready for use."""
    config = read_json(folder / CONFIG)
    name = str(config.pop("_class_name", "part without a name"))
    kind: Any = (
        getattr(import_module(f"cycleworld_core.models.{CLASSES[name]}"), name)
        if name in CLASSES
        else registry.parts().get(name)
    )
    require(kind, f"{folder} holds a {name}, which this release does not know. Upgrade Cycle-World.")
    require(issubclass(kind, role), f"{folder} holds a {name}, where a {role.__name__} belongs.")
    settings = parsed(get_type_hints(kind.__init__)["config"], config, folder / CONFIG)
    try:
        json.dumps(config, allow_nan=False)
        with torch.device("meta"):
            part: Part = kind(settings)
    except Refusal:
        raise
    except (ValueError, ArithmeticError, RuntimeError, TypeError, LookupError) as error:
        raise Refusal(f"{folder / CONFIG} is damaged: no {name} has these settings. Restore it from a copy.") from error
    if part.state_dict():
        assign(part, read_tensors(folder / WEIGHTS), folder / WEIGHTS)
    part = nn.Module.to(part, device, dtype).eval().requires_grad_(False)
    require_finite(part.state_dict(), folder / WEIGHTS)
    return part


def require_finite(tensors: Mapping[str, Tensor], source: object) -> None:
    for name, x in tensors.items():
        if x.numel() and x.is_floating_point() and not x.is_meta:
            finite = torch.stack(x.aminmax()).isfinite().all()  # Several times faster than testing each number.
            require(finite, f"{source} is damaged: {name} holds numbers that are not finite. Restore it from a copy.")


def read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        return load_file(path)
    except (SafetensorError, OSError) as error:
        raise Refusal(f"{path} is missing, cut short or damaged ({error}). Copy or download it again.") from error


def assign(part: nn.Module, state: dict[str, Tensor], source: object) -> None:
    """Give a module exactly the tensors that it expects."""
    expected = part.state_dict()
    faults = [
        *(f"{key} is missing" for key in expected if key not in state),
        *(f"{key} is unexpected" for key in state if key not in expected),
        *(
            f"{key} is {list(state[key].shape)}, not {list(x.shape)}"
            for key, x in expected.items()
            if key in state and state[key].shape != x.shape
        ),
        *(
            f"{key} holds {state[key].dtype}, not floating-point numbers"
            for key, x in expected.items()
            if key in state and x.is_floating_point() and not state[key].is_floating_point()
        ),
    ]
    require(
        not faults,
        f"{source} does not hold the weights of this {type(part).__name__}: {''.join(faults[:1])} "
        f"({len(faults)} mismatches in all). Check that it is the right file.",
    )
    part.load_state_dict(state, assign=True)


def part_hash(folder: Path) -> str:
    """SHA-256 of the part's weights, or of its config if it has none."""
    return file_hash(folder / WEIGHTS if (folder / WEIGHTS).exists() else folder / CONFIG)


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()

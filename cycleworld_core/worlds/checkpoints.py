"""Reading weight files in the layouts that Wan's descendants publish. No code from a file is ever run."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from diffusers.loaders.single_file_utils import convert_wan_transformer_to_diffusers
from torch import Tensor

from cycleworld_core.errors import Refusal, require
from cycleworld_core.models.transformer import CausalWan, TransformerConfig
from cycleworld_core.worlds.parts import assign, read_tensors

_WRAPPERS = re.compile(r"(?:_fsdp_wrapped_module|_checkpoint_wrapped_module|_orig_mod)\.")


def read_weights(path: Path, entries: Sequence[str] = ()) -> dict[str, Tensor]:
    """The tensors under the first of `entries` that the file has, or at its top level."""
    require(not path.is_dir(), f"{path} is a folder. Name a file of weights: .safetensors, .pt, .pth or .ckpt.")
    require(path.is_file(), f"There is no file {path}.")
    try:
        safe = path.suffix == ".safetensors"
        state: Any = read_tensors(path) if safe else torch.load(path, weights_only=True, mmap=True, map_location="cpu")
    except Refusal:
        raise
    except Exception as error:  # A damaged pickle can raise anything.
        raise Refusal(f"{path} is cut short, damaged, or more than plain weights. Download it again.") from error
    require(isinstance(state, Mapping), f"{path} holds no weights.")
    state = next((state[entry] for entry in entries if entry in state), state)
    require(
        state and all(isinstance(key, str) and isinstance(x, Tensor) for key, x in state.items()),
        f"{path} has none of the entries {', '.join(entries)}, but {', '.join(map(str, list(state)[:6]))}. "
        "Check that it is the right file, or name the entry with --entry.",
    )
    return {
        _WRAPPERS.sub("", key).removeprefix("model.").removeprefix("diffusion_model."): x for key, x in state.items()
    }


def diffusers_name(layer: str) -> str:
    """For a layer or a weight under Wan's own name, or already under diffusers'."""
    (name,) = convert_wan_transformer_to_diffusers({f"{layer}.": None})
    # The two swap norm2 and norm3, and in each only one of them has weights.
    return str(name).replace(".norm3.", ".norm2.").removesuffix(".")


def wan_network(state: dict[str, Tensor], config: TransformerConfig, source: object) -> CausalWan:
    """A frozen network from weights under Wan's own names, or under diffusers'."""
    with torch.device("meta"):
        network = CausalWan(config)
    assign(network, {diffusers_name(key): x for key, x in state.items()}, source)
    return network.eval().requires_grad_(False)

"""Users' adapters, merged into the generator so that they cost nothing to run."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor, nn

from cycleworld_core.errors import Refusal, require
from cycleworld_core.io.files import read_json
from cycleworld_core.worlds.checkpoints import read_weights

ADAPTER = "adapter_model.safetensors"


@dataclass(frozen=True)
class Lora:
    file: Path
    tensors: dict[str, Tensor]  # under the generator's module names
    scale: float  # alpha over rank


def read_lora(path: Path) -> Lora:
    """A peft folder, LongLive's file, or any Wan LoRA that diffusers converts."""
    from diffusers.loaders import WanLoraLoaderMixin

    file = path / ADAPTER if path.is_dir() else path
    state = read_weights(file, ["generator_lora"])
    require(not any("dora_scale" in key or "magnitude" in key for key in state), f"{file} is a DoRA, not a LoRA.")
    prefix = "diffusion_model." if any("self_attn" in key or "cross_attn" in key for key in state) else ""
    state = {key.replace("base_model.model.", prefix): x for key, x in state.items()}
    try:
        state = WanLoraLoaderMixin.lora_state_dict(state)
    except (ValueError, KeyError, IndexError) as error:
        raise Refusal(f"{file} is not a LoRA for Wan2.1 text-to-video: {str(error)[:160]}") from error
    return Lora(file, {key.removeprefix("transformer."): x for key, x in state.items()}, _scale(file))


def _scale(file: Path) -> float:
    settings = {}
    if file.name == ADAPTER:
        config = file.with_name("adapter_config.json")
        require(config.is_file(), f"{file.name} needs its adapter_config.json, which holds its strength.")
        settings = read_json(config)
    elif file.suffix == ".safetensors":
        with safe_open(file, "pt") as opened:
            stored = json.loads((opened.metadata() or {}).get("lora_adapter_metadata", "{}"))
        settings = {key.removeprefix("transformer."): value for key, value in stored.items()}
    uneven = settings.get("rank_pattern") or settings.get("alpha_pattern")
    require(not uneven, f"{file} sets a rank or alpha per layer, which is not supported. Merge it with peft.")
    return settings.get("lora_alpha", 1) / settings.get("r", 1) ** (0.5 if settings.get("use_rslora") else 1)


@torch.no_grad()
def merge_lora(network: nn.Module, lora: Lora) -> None:
    """W ← W + (alpha / rank)·B·A. Nothing changes unless every tensor fits."""
    left, updates = dict(lora.tensors), []
    for name, layer in network.named_modules():
        a, b = left.get(f"{name}.lora_A.weight"), left.get(f"{name}.lora_B.weight")
        if not isinstance(layer, nn.Linear) or a is None or b is None:
            continue
        if (*b.shape, *a.shape) == (layer.out_features, len(a), len(a), layer.in_features):
            del left[f"{name}.lora_A.weight"], left[f"{name}.lora_B.weight"]
            scale = float(left.pop(f"{name}.alpha", lora.scale * len(a))) / len(a)
            updates.append((layer, a, b, left.pop(f"{name}.lora_B.bias", None), scale))
    require(
        updates and not left,
        f"The LoRA {lora.file} does not fit this generator: {len(left)} of its {len(lora.tensors)} tensors "
        f"match no layer, such as {next(iter(left), '')}. It may be for another model size.",
    )
    for layer, a, b, bias, scale in updates:
        weight = layer.weight.float()
        layer.weight.copy_(weight.addmm(b.to(weight), a.to(weight), alpha=scale))
        if bias is not None:
            layer.bias.add_(bias.to(layer.bias), alpha=scale)

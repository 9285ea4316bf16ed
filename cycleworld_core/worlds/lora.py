"""Users' adapters, merged into the generator so that they cost nothing to run."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor, nn

from cycleworld_core.errors import Refusal, parsed, require, require_number
from cycleworld_core.io.files import read_json
from cycleworld_core.randomness import seed_for
from cycleworld_core.worlds.checkpoints import diffusers_name, read_weights
from cycleworld_core.worlds.parts import require_finite
from cycleworld_core.worlds.rounding import rounded

ADAPTER = "adapter_model.safetensors"
A, B, B_BIAS, ALPHA, DIFF, DIFF_BIAS = "lora_A.weight", "lora_B.weight", "lora_B.bias", "alpha", "diff", "diff_b"
ENDINGS = {  # What a tensor is, and how the trainers end its name. peft and DiffSynth put the adapter's own name in.
    A: r"lora_(?:A|down)(?:\.\w+)?\.weight",
    B: r"lora_(?:B|up)(?:\.\w+)?\.weight",
    B_BIAS: r"lora_(?:B|up)(?:\.\w+)?\.bias",
    ALPHA: "alpha",
    DIFF: "diff",
    DIFF_BIAS: "diff_b",
}
_WRAPPERS = re.compile(r"^(?:(?:base_model|model|diffusion_model|transformer|pipe|dit)\.)+")
_WORDS = re.compile(r"[a-z]+_(?:attn|embedding|projection)|norm_[qk]|[^_]+")


@dataclass(frozen=True)
class Lora:
    file: Path
    tensors: dict[str, Tensor]
    """As "layer.kind", with the generator's names for layers and the kinds of ENDINGS."""
    scale: float
    """Alpha over rank, for layers that have no alpha of their own."""
    names: Mapping[str, str] = field(default_factory=dict)
    """What the file calls each tensor."""


def read_lora(path: Path) -> Lora:
    """A peft folder, or a file as LongLive, diffusers, DiffSynth, ComfyUI or musubi-tuner write it."""
    file = path / ADAPTER if (path / ADAPTER).is_file() else path
    require(
        not file.is_dir(),
        f"{path} is a folder without peft's {ADAPTER}. Name the LoRA's .safetensors or .pt file itself.",
    )
    state = read_weights(file, ["generator_lora"])
    require(not any("dora_scale" in key or "magnitude" in key for key in state), f"{file} is a DoRA, not a LoRA.")
    names: dict[str, str] = {}
    for theirs in state:
        ours = _our_name(theirs, file)
        require(ours not in names, f"{file} holds two adapters for one layer: {names.get(ours)} and {theirs}.")
        names[ours] = theirs
    state = {key: x.float() if x.itemsize == 1 else x for key, x in state.items()}  # torch cannot compute in float8.
    require_finite(state, file)
    return Lora(file, {ours: state[theirs] for ours, theirs in names.items()}, _scale(file), names)


def _our_name(key: str, file: Path) -> str:
    for kind, ending in ENDINGS.items():
        if match := re.fullmatch(rf"(.+)\.{ending}", key):
            layer = _WRAPPERS.sub("", match[1])
            if layer.startswith("lora_unet_"):  # musubi-tuner writes underscores for dots.
                layer = ".".join(_WORDS.findall(layer.removeprefix("lora_unet_")))
            return f"{diffusers_name(layer)}.{kind}"
    raise Refusal(
        f"{file} holds {key}, which is neither part of a LoRA nor a difference of weights. "
        "If it is a whole generator, add it with `cycleworld worlds add`."
    )


@dataclass(frozen=True)
class _Settings:
    """peft's."""

    r: int = 1
    lora_alpha: float = 1
    use_rslora: bool | None = False
    rank_pattern: dict[str, int] | None = None
    alpha_pattern: dict[str, float] | None = None

    def __post_init__(self) -> None:
        require_number("r", self.r, 1, 10**6)
        require_number("lora_alpha", self.lora_alpha, -(10**6), 10**6)
        uneven = self.rank_pattern or self.alpha_pattern
        require(not uneven, "It sets a rank or alpha per layer, which is not supported. Merge it with peft.")


def _scale(file: Path) -> float:
    stated = {}
    if file.name == ADAPTER:
        config = file.with_name("adapter_config.json")
        require(config.is_file(), f"{file.name} needs its adapter_config.json, which holds its strength.")
        stated = read_json(config)
    elif file.suffix == ".safetensors":
        with safe_open(file, "pt") as opened:
            stored = json.loads((opened.metadata() or {}).get("lora_adapter_metadata", "{}"))
        stated = {key.removeprefix("transformer."): value for key, value in stored.items()}
    settings = parsed(_Settings, stated, file)
    return settings.lora_alpha / (math.sqrt(settings.r) if settings.use_rslora else settings.r)


@dataclass
class _Update:
    """Of one weight W: W + scale·B·A + differences."""

    product: tuple[Tensor, Tensor, float] | None = None
    differences: list[tuple[Tensor, float]] = field(default_factory=list)

    def applied(self, weight: Tensor) -> Tensor:
        if self.product:
            a, b, scale = self.product
            rows = weight.flatten(1).addmm(b.flatten(1).to(weight), a.flatten(1).to(weight), alpha=scale)
            weight = rows.view_as(weight)
        for difference, scale in self.differences:
            weight = weight.add(difference.to(weight), alpha=scale)
        return weight


@torch.no_grad()
def merge_lora(network: nn.Module, lora: Lora) -> None:
    """W ← W + (alpha / rank)·B·A, in float32 and rounded once. Nothing changes unless every tensor fits."""
    weights = dict(network.named_parameters())
    for name, update in _updates(lora, weights).items():
        weight = weights[name]
        weight.copy_(rounded(update.applied(weight.float()), weight.dtype, seed_for(name)))


def _updates(lora: Lora, weights: Mapping[str, Tensor]) -> dict[str, _Update]:
    updates: dict[str, _Update] = {}

    def misfit(key: str, reason: str) -> Refusal:
        return Refusal(f"The LoRA {lora.file} does not fit this generator: {lora.names.get(key, key)} {reason}.")

    def update_of(name: str, key: str, shape: tuple[int, ...]) -> _Update:
        if name not in weights:
            raise misfit(key, "matches no layer. It may be for another model, such as 14B or image-to-video")
        if shape != weights[name].shape:
            shapes = f"is for a weight of shape {list(shape)}, and the generator's is {list(weights[name].shape)}"
            raise misfit(key, f"{shapes}. It may be for another model size")
        return updates.setdefault(name, _Update())

    def factors(layer: str, key: str) -> tuple[Tensor, Tensor, float]:
        a, b = lora.tensors.get(f"{layer}.{A}"), lora.tensors.get(f"{layer}.{B}")
        if a is None or b is None:
            raise misfit(key, "lacks one of its layer's two matrices")
        if min(a.ndim, b.ndim) < 2 or not 0 < len(a) == math.prod(b.shape[1:]):
            raise misfit(key, f"belongs to matrices that cannot be multiplied, {list(b.shape)} and {list(a.shape)}")
        alpha = lora.tensors.get(f"{layer}.{ALPHA}")
        if alpha is not None and alpha.numel() != 1:
            raise misfit(f"{layer}.{ALPHA}", "is not one number")
        return a, b, lora.scale if alpha is None else float(alpha) / len(a)

    for key, x in lora.tensors.items():
        kind = next(kind for kind in ENDINGS if key.endswith(f".{kind}"))
        layer = key.removesuffix(f".{kind}")
        if kind == DIFF:
            update_of(layer if layer in weights else f"{layer}.weight", key, x.shape).differences.append((x, 1))
        elif kind == DIFF_BIAS:
            update_of(f"{layer}.bias", key, x.shape).differences.append((x, 1))
        elif kind == B_BIAS:
            update_of(f"{layer}.bias", key, x.shape).differences.append((x, factors(layer, key)[2]))
        else:
            a, b, scale = factors(layer, key)
            update_of(f"{layer}.weight", key, (len(b), *a.shape[1:])).product = a, b, scale
    return updates

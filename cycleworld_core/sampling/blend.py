"""Texts with weights."""

from collections.abc import Iterable, Mapping
from typing import Any

from cycleworld_core.errors import require, require_number

Blend = dict[str, float]
MAX_CHARACTERS = 20_000


def as_blend(prompt: str | Mapping[str, float]) -> Blend:
    """Texts with weights that sum to 1."""
    weights = {prompt: 1.0} if isinstance(prompt, str) else prompt
    require(isinstance(weights, Mapping), f"A prompt is a text or {{text: weight}}, not {type(prompt).__name__}.")
    for text, weight in weights.items():
        require(isinstance(text, str) and text.strip(), "A prompt is empty. Describe what the video should show.")
        require(len(text) <= MAX_CHARACTERS, f"A prompt is longer than {MAX_CHARACTERS:,} characters.")
        require_number("A prompt's weight", weight, 0, 10**9)
    total = sum(weights.values())
    require(total > 0, "A blend needs a prompt with a weight above 0.")
    total = 1 if abs(total - 1) < 1e-9 else total  # so that a blend passes through unchanged
    return {text: float(weight / total) for text, weight in weights.items() if weight}


def blend_to_json(blend: Blend) -> list[dict[str, Any]]:
    return [{"text": text, "weight": weight} for text, weight in blend.items()]


def blend_from_json(prompts: Iterable[Mapping[str, Any]]) -> Blend:
    blend: Blend = {}
    for prompt in prompts:
        weight = prompt.get("weight", 1)
        require_number("A prompt's weight", weight, 0, 10**9)
        blend[prompt["text"]] = blend.get(prompt["text"], 0) + weight
    return blend

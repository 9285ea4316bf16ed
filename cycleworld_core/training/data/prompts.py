"""Prompts to train with: the user's, or built-in ones."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from cycleworld_core.errors import require
from cycleworld_core.io.scripts import read_script
from cycleworld_core.io.text import located, read_prompts
from cycleworld_core.models.world import World
from cycleworld_core.sampling.prompts import Condition, as_rows

Story = tuple[str, ...]
"""A prompt, and optionally the one that follows it."""


def read_stories(world: World, path: Path | None) -> list[Story]:
    """A text file has one prompt per line. In LongLive's jsonl, a line's second prompt follows its first."""
    if path is None:
        return [(prompt,) for prompt in world.domain.prompts(world)]
    require(path.is_file(), f"There is no file {path}.")
    if path.suffix.lower() == ".jsonl":
        stories = [tuple(next(iter(s.prompts)) for s in video.segments[:2]) for video in read_script(path).videos]
    else:
        stories = [(prompt,) for prompt in read_prompts(path)]
    with located(path):
        for prompt in () if world.text_encoder.reads_anything else {prompt for story in stories for prompt in story}:
            world.text_encoder.read(prompt, opening=True)
    return list(dict.fromkeys(stories))


def embed(world: World, prompts: Sequence[str], opening: bool = False) -> Tensor:
    """No prompt at all is zero rows, which is how a small teacher learns its unconditional score."""
    if not any(prompts):
        return torch.zeros(len(prompts), 1, world.generator.config.text_dim)
    return Condition.of(world.text_encoder, as_rows(list(prompts), len(prompts)), opening).embedding(world.text_encoder)

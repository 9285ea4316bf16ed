"""Prompts to train with: the user's, or built-in ones."""

from pathlib import Path

from cycleworld_core.io.scripts import read_script
from cycleworld_core.io.text import located, read_prompts
from cycleworld_core.models.world import World
from cycleworld_core.training.stages.streams import Story


def read_stories(world: World, path: Path | None) -> list[Story]:
    """A text file has one prompt per line. In LongLive's jsonl, a line's second prompt follows its first."""
    if path is None:
        return [(prompt,) for prompt in world.domain.prompts(world)]
    if path.suffix.lower() == ".jsonl":
        stories = [tuple(next(iter(s.prompts)) for s in video.segments[:2]) for video in read_script(path).videos]
    else:
        stories = [(prompt,) for prompt in read_prompts(path)]
    with located(path):
        for prompt in () if world.text_encoder.reads_anything else {prompt for story in stories for prompt in story}:
            world.text_encoder.read(prompt, opening=True)
    return list(dict.fromkeys(stories))

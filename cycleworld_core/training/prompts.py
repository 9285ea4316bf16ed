"""Prompts to train with: the user's, or built-in ones."""

from itertools import combinations, product
from pathlib import Path

from cycleworld_core.io.scripts import read_script
from cycleworld_core.io.text import located, read_prompts
from cycleworld_core.models.lexicon import Lexicon, Scene
from cycleworld_core.models.world import World
from cycleworld_core.simulators.balls import COLOURS, GRAVITY
from cycleworld_core.training.streams import Story

EVENTS = (
    "A border collie sprints after a tennis ball",
    "A child on a scooter weaves between puddles",
    "A waiter carries a tray of glasses between tables",
    "Two dancers spin and change places",
    "A paper boat drifts and turns in a current",
    "A cyclist leans into a sharp bend",
    "A stack of wooden blocks topples over",
    "A horse trots past and tosses its mane",
    "Tea pours from a kettle into a glass cup",
    "A flock of pigeons lifts off and wheels around",
    "An old tram pulls away from its stop",
    "A basketball bounces twice and rolls to a halt",
    "A cat stretches, then jumps onto a wall",
    "Laundry flaps on a line in strong gusts",
    "A potter shapes a bowl on a spinning wheel",
    "A woman opens an umbrella and walks on",
)
PLACES = (
    "in a sunlit park",
    "on a rainy street at night",
    "in a snowy village square",
    "beside a harbour at dawn",
    "in a dusty desert town",
    "in a crowded market hall",
    "on a rooftop at sunset",
    "in a misty pine forest",
)
CAMERAS = ("Still wide shot.", "The camera follows slowly.", "Close-up with a blurred background.", "Seen from above.")


def read_stories(world: World, path: Path | None) -> list[Story]:
    """A text file has one prompt per line. In LongLive's jsonl, a line's second prompt follows its first."""
    if path is None:
        return [(prompt,) for prompt in _built_in(world)]
    if path.suffix.lower() == ".jsonl":
        stories = [tuple(next(iter(s.prompts)) for s in video.segments[:2]) for video in read_script(path).videos]
    else:
        stories = [(prompt,) for prompt in read_prompts(path)]
    with located(path):
        for prompt in () if world.card.needs_gpu else {prompt for story in stories for prompt in story}:
            world.text_encoder.read(prompt, opening=True)
    return list(dict.fromkeys(stories))


def _built_in(world: World) -> list[str]:
    if isinstance(world.text_encoder, Lexicon):
        casts = [cast for n in range(1, len(COLOURS) + 1) for cast in combinations(COLOURS, n)]
        return [str(Scene(*scene)) for scene in product(casts, GRAVITY)]
    if world.card.needs_gpu:
        return [f"{event} {place}. {camera}" for event, place, camera in product(EVENTS, PLACES, CAMERAS)]
    return list(world.card.examples)

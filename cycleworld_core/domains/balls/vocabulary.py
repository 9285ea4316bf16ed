"""The text encoder of the `balls` world: one row for gravity and one for each named colour."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from cycleworld_core.domains.balls import format_1
from cycleworld_core.domains.balls.simulator import COLOURS, GRAVITY
from cycleworld_core.errors import require
from cycleworld_core.models.grammar import Grammar, Meaning
from cycleworld_core.models.text import Reading, TextEncoder

TEXT_DIM = len(GRAVITY) + len(COLOURS)
TEXT_LEN = 1 + len(COLOURS)
SYNONYMS = {
    "red": "crimson scarlet",
    "blue": "azure",
    "yellow": "golden",
    "down": "downward downwards south",
    "up": "upward upwards north",
    "left": "leftward leftwards west",
    "right": "rightward rightwards east",
    "ball": "balls sphere spheres marble marbles circle circles",
    "gravity": "gravitation",
    "pulls": "pull pulling",
    "bounce": "bounces bouncing",
    "fall": "falls falling drop drops dropping sink sinks sinking",
    "rise": "rises rising",
    "float": "floats floating weightless weightlessness microgravity",
    "to": "toward towards",
}
PLACES = {"bottom|floor|ground": "down", "top|ceiling": "up"}


@dataclass(frozen=True)
class Scene:
    colours: tuple[str, ...]
    gravity: str

    @classmethod
    def of(cls, meaning: Meaning) -> "Scene":
        return cls(tuple(colour for colour in COLOURS if colour in meaning), meaning.get("gravity", "none"))

    def __str__(self) -> str:
        pull = "no gravity" if self.gravity == "none" else f"gravity pulls {self.gravity}"
        return ", ".join([*(f"a {colour} ball" for colour in self.colours), pull])


def _phrases() -> Iterator[tuple[str, Meaning]]:
    ways = [way for way in GRAVITY if way != "none"]
    motions = {"fall": "down", "rise": "up", "float": "none"} | {f"fall to? {way}": way for way in ways}
    motions |= {f"fall to {places}": way for places, way in PLACES.items()}
    for way in ways:
        yield way, {"gravity": way}
        yield f"gravity pulls|points|turns|goes|switches? to? {way}", {"gravity": way}
        yield f"pulls to? {way}", {"gravity": way}
    for places, way in PLACES.items():  # Only with "to": a ball with a floor says nothing of gravity.
        yield f"gravity? pulls to {places}", {"gravity": way}
    for weightless in ("in? no|zero|0|without gravity", "gravity is? off", "turn|switch gravity off"):
        yield weightless, {"gravity": "none"}
    for motion, way in motions.items():
        yield f"ball|they? {motion}", {"gravity": way}
    for colour in COLOURS:
        yield colour, {colour: "ball"}
        yield f"one? {colour} ball bounce?", {colour: "ball"}
        yield f"one? {colour} ball bounce? in box", {colour: "ball"}
        for motion, way in motions.items():
            yield f"one? {colour} ball {motion}", {colour: "ball", "gravity": way}


GRAMMAR = Grammar(
    "balls",
    dict(_phrases()),
    say=lambda meaning: str(Scene.of(meaning)),
    example="a red ball and a blue ball, gravity pulls down",
    synonyms=SYNONYMS,
    negated={"gravity": "none"},
)


@lru_cache(maxsize=4096)
def parse(prompt: str) -> Scene:
    return Scene.of(GRAMMAR.parse(prompt))


def embed(gravity: Tensor, colours: Tensor | None = None) -> Tensor:
    """Rows [..., length, TEXT_DIM] for gravity indices [...] and, in an opening, named colours [..., colours]."""
    rows = torch.eye(TEXT_DIM)
    first = rows[gravity][..., None, :]
    return first if colours is None else torch.cat([first, rows[len(GRAVITY) :] * colours[..., None]], -2)


@dataclass(frozen=True)
class LexiconConfig:
    pass


class Lexicon(TextEncoder):
    def __init__(self, config: LexiconConfig) -> None:
        super().__init__()
        self.config = config

    def read(self, prompt: str, opening: bool) -> Reading:
        """Colours count only in an opening: later, the balls are those that the video already holds."""
        scene = parse(self.recall(prompt))
        return Reading(str(scene)) if opening else Reading(str(Scene((), scene.gravity)), scene.colours)

    def check_switch(self, prompt: str) -> None:
        require(
            "gravity" in GRAMMAR.parse(self.recall(prompt)),
            f"{prompt[:80]!r} cannot follow another prompt: only the first chooses the balls, and a later one sets "
            'gravity. Try "gravity pulls down", or "no gravity".',
        )

    def reading_in_format_1(self, prompt: str) -> str:
        return str(Scene(*format_1.colours_and_gravity(prompt)))

    def embed(self, text: str) -> Tensor:
        scene = parse(text)
        named = torch.tensor([colour in scene.colours for colour in COLOURS])
        return embed(torch.tensor(list(GRAVITY).index(scene.gravity)), named)

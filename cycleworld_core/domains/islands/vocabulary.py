"""The text encoder of `islands`: one row, which holds the heading and, in an opening, the scenery."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import product

import torch
from torch import Tensor

from cycleworld_core.domains.islands.simulator import HEADINGS, SCENERIES
from cycleworld_core.errors import require
from cycleworld_core.models.grammar import Grammar, Meaning
from cycleworld_core.models.text import Reading, TextEncoder

HEADING_DIM, TEXT_DIM = 2, 2 + len(SCENERIES)
DIAGONALS = {f"{a}-{b}": (a, b) for a, b in product(("north", "south"), ("east", "west"))}
SYNONYMS = {
    "north": "northward northwards",
    "south": "southward southwards",
    "east": "eastward eastwards",
    "west": "westward westwards",
    "fly": "flies flying go head move pan glide",
    "hover": "hovers hovering stay",
    "over": "above across",
    "to": "toward towards",
    "islands": "archipelago isles",
    "continents": "continent",
    "desert": "deserts",
}
ABOUT_BALLS = re.compile(r"\b(balls?|gravity)\b", re.IGNORECASE)


def say(meaning: Meaning) -> str:
    way = meaning.get("way", "east")
    flight = way if way == "hover" else f"fly {way}"
    return f"{flight} over {meaning['scenery'].replace('desert', 'a desert')}" if "scenery" in meaning else flight


def _phrases() -> Iterator[tuple[str, Meaning]]:
    ways = {way: way for way in HEADINGS if way != "hover"}
    ways |= {gap.join(pair): way for way, pair in DIAGONALS.items() for gap in ("", " ")}
    for words, way in ways.items():
        yield words, {"way": way}
        yield f"camera? fly to? {words}", {"way": way}
    yield "camera? hover still?", {"way": "hover"}
    for scenery in SCENERIES:
        yield f"over? {scenery}", {"scenery": scenery}
        yield f"hover over {scenery}", {"way": "hover", "scenery": scenery}


GRAMMAR = Grammar("islands", dict(_phrases()), say, "fly east over islands", SYNONYMS, negated={"way": "hover"})


@lru_cache(maxsize=4096)
def parse(prompt: str) -> Meaning:
    require(
        not ABOUT_BALLS.search(prompt),
        f"{prompt[:80]!r} is a prompt for another world: pass --world balls, or load_world('balls'). "
        'The world islands takes prompts such as "fly east".',
    )
    meaning = GRAMMAR.parse(prompt)
    require("way" in meaning, f'{prompt[:80]!r} does not say where to fly. Try "{say(meaning)}", or "hover".')
    return meaning


@dataclass(frozen=True)
class FlightPromptsConfig:
    pass


class FlightPrompts(TextEncoder):
    def __init__(self, config: FlightPromptsConfig) -> None:
        super().__init__()
        self.config = config

    def read(self, prompt: str, opening: bool) -> Reading:
        """The scenery counts only in an opening: later, the map is the one that the video already holds."""
        meaning = parse(self.recall(prompt))
        if opening or "scenery" not in meaning:
            return Reading(say(meaning))
        return Reading(say({"way": meaning["way"]}), (meaning["scenery"],))

    def embed(self, text: str) -> Tensor:
        """A diagonal is an even blend of its two ways."""
        meaning = parse(text)
        ways = DIAGONALS.get(meaning["way"], (meaning["way"],))
        scenery = torch.tensor([name == meaning.get("scenery") for name in SCENERIES])
        return torch.cat([torch.tensor([HEADINGS[way] for way in ways]).mean(0), scenery])[None]

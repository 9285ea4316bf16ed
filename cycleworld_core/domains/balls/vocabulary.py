"""The word-level text encoder of the `balls` world: one row for gravity and one for each named colour."""

import re
import unicodedata
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from cycleworld_core.domains.balls.simulator import COLOURS, GRAVITY
from cycleworld_core.errors import Refusal, require
from cycleworld_core.models.text import Reading, TextEncoder

TEXT_DIM = len(GRAVITY) + len(COLOURS)
TEXT_LEN = 1 + len(COLOURS)
_SYNONYMS = {
    "red": "crimson scarlet ruby",
    "green": "lime emerald",
    "blue": "azure navy sapphire",
    "yellow": "gold golden lemon",
    "none": "weightless weightlessness weightlessly float floats floating microgravity",
    "down": "downward downwards bottom floor ground below south",
    "up": "upward upwards top ceiling above north",
    "left": "leftward leftwards west",
    "right": "rightward rightwards east",
    "falls": "fall falling drop drops dropping sink sinks sinking",
    "rises": "rise rising",
    "gravity": "gravitation pull pulls pulled pulling force attracts attracted",
    "not": "no zero 0 without off never nothing don't doesn't isn't stops gone disappears vanishes except",
    "ball": "balls sphere spheres marble marbles circle circles",
}
MEANING = {word: meaning for meaning, words in _SYNONYMS.items() for word in (meaning, *words.split())}
FILLER = frozenset(
    [
        "a",
        "an",
        "the",
        "and",
        "with",
        "of",
        "to",
        "toward",
        "towards",
        "in",
        "on",
        "is",
        "are",
        "it",
        "them",
        "they",
        "there",
        "now",
        "then",
        "that",
        "while",
        "under",
        "bounce",
        "bounces",
        "bouncing",
        "move",
        "moves",
        "moving",
        "around",
        "box",
        "points",
        "turns",
        "goes",
        "switches",
    ]
)
EXAMPLES = '"a red ball and a blue ball, gravity pulls down", "gravity pulls left" or "no gravity"'


def embed(gravity: Tensor, colours: Tensor | None = None) -> Tensor:
    """Rows [..., length, TEXT_DIM] for gravity indices [...] and, in an opening, named colours [..., colours]."""
    rows = torch.eye(TEXT_DIM)
    first = rows[gravity][..., None, :]
    return first if colours is None else torch.cat([first, rows[len(GRAVITY) :] * colours[..., None]], -2)


@dataclass(frozen=True)
class Scene:
    colours: tuple[str, ...]
    gravity: str
    ignored: tuple[str, ...] = ()

    def __str__(self) -> str:
        pull = "no gravity" if self.gravity == "none" else f"gravity pulls {self.gravity}"
        return ", ".join([*(f"a {colour} ball" for colour in self.colours), pull])


@lru_cache(maxsize=4096)
def parse(prompt: str, opening: bool = True) -> Scene:
    """Colours count only in an opening: later, the balls are those that the video already holds."""
    plain = unicodedata.normalize("NFKC", prompt).casefold().replace("’", "'")
    clauses = [re.findall(r"\w+(?:'\w+)?", part) for part in re.split(r"[,.;!?\n]|\bbut\b", plain)]
    words = [word for clause in clauses for word in clause]
    if not any(MEANING.get(word, "not") != "not" for word in words):
        raise Refusal(
            f"The small balls world knows none of the words in {prompt[:80]!r}. Try {EXAMPLES}. "
            "For any subject, use a full-size world: see `cycleworld worlds`."
        )
    meanings = [[MEANING[word] for word in clause if word in MEANING] for clause in clauses]
    asked = {m for clause in meanings for before, m in zip(["", *clause], clause, strict=False) if before != "not"}
    colours = tuple(colour for colour in COLOURS if colour in asked and opening)
    gravity = _gravity(meanings, prompt)
    unused = ({*COLOURS, *GRAVITY} - {*colours, gravity}) | {None}
    ignored = (word for word in words if word not in FILLER and MEANING.get(word) in unused)
    return Scene(colours, gravity, tuple(dict.fromkeys(ignored)))


def _gravity(clauses: list[list[str]], prompt: str) -> str:
    """A clause that speaks of gravity outranks one that merely holds a direction."""
    ranked: dict[int, set[str]] = {}
    for clause in clauses:
        for rank, direction in _claims(clause):
            ranked.setdefault(rank, set()).add(direction)
    best = ranked[max(ranked)] if ranked else {"none"}
    both = " and ".join(sorted(best)).replace("none", "no gravity")
    require(len(best) == 1, f"{prompt[:80]!r} asks for {both} at once. Give each its own prompt.")
    return best.pop()


def _claims(clause: list[str]) -> list[tuple[int, str]]:
    kept = [m for m, after in zip(clause, [*clause[1:], ""], strict=False) if m != "not" or after not in COLOURS]
    kept = [m for m in kept if m not in COLOURS and m != "ball"]
    named = [m for before, m in zip(["", *kept], kept, strict=False) if m in GRAVITY and before != "not"]
    forceful = bool({"gravity", "falls", "rises"} & {*kept})
    if "not" in kept and forceful and (kept[0] == "not" or not named):
        return [(2, "none")]
    if named:
        return [(3 if forceful else 2, direction) for direction in named]
    return [(1, "up" if "rises" in kept else "down")] if forceful else []


@dataclass(frozen=True)
class LexiconConfig:
    pass


class Lexicon(TextEncoder):
    def __init__(self, config: LexiconConfig) -> None:
        super().__init__()
        self.config = config

    def read(self, prompt: str, opening: bool) -> Reading:
        scene = parse(prompt, opening)
        return Reading(str(scene), scene.ignored)

    def embed(self, text: str) -> Tensor:
        scene = parse(text)
        named = torch.tensor([colour in scene.colours for colour in COLOURS])
        return embed(torch.tensor(list(GRAVITY).index(scene.gravity)), named)

"""How release 0.1.0 read a prompt. Its runs hold no readings, so they need this to repeat. It must never change."""

import re
import unicodedata

_COLOURS = ("red", "green", "blue", "yellow")
_DIRECTIONS = ("none", "down", "up", "left", "right")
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
_MEANING = {word: meaning for meaning, words in _SYNONYMS.items() for word in (meaning, *words.split())}


def colours_and_gravity(prompt: str) -> tuple[tuple[str, ...], str]:
    plain = unicodedata.normalize("NFKC", prompt).casefold().replace("’", "'")
    clauses = [
        [_MEANING[word] for word in re.findall(r"\w+(?:'\w+)?", part) if word in _MEANING]
        for part in re.split(r"[,.;!?\n]|\bbut\b", plain)
    ]
    asked = {word for clause in clauses for word in _affirmed(clause)}
    _, gravity = max((claim for clause in clauses for claim in _claims(clause)), default=(0, "none"))
    return tuple(colour for colour in _COLOURS if colour in asked), gravity


def _affirmed(words: list[str]) -> list[str]:
    return [word for before, word in zip(["", *words], words, strict=False) if before != "not"]


def _claims(clause: list[str]) -> list[tuple[int, str]]:
    """Directions with their ranks: a clause that speaks of gravity outranks one that merely holds a direction."""
    pairs = zip(clause, [*clause[1:], ""], strict=False)
    kept = [word for word, after in pairs if word != "not" or after not in _COLOURS]
    kept = [word for word in kept if word not in (*_COLOURS, "ball")]
    named = [word for word in _affirmed(kept) if word in _DIRECTIONS]
    forceful = bool({"gravity", "falls", "rises"} & {*kept})
    if "not" in kept and forceful and (kept[0] == "not" or not named):
        return [(2, "none")]
    if named:
        return [(3 if forceful else 2, direction) for direction in named]
    return [(1, "up" if "rises" in kept else "down")] if forceful else []

"""The prompts of a small world: a few phrases whose meaning is certain. The rest is refused, never guessed."""

import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping
from difflib import get_close_matches
from itertools import product

from cycleworld_core.errors import Refusal

Meaning = Mapping[str, str]
"""What a phrase settles, such as {"gravity": "left"}."""
Words = tuple[str, ...]

FILLER = frozenset(["a", "an", "the", "now", "please"])
NEGATION = re.compile(r"no|not|never|nothing|without|stop\w*|cannot|dont|doesnt|\w+n't")
_BETWEEN_CLAUSES = re.compile(r"[,.;:!?\n&]|\b(?:and|with)\b")
_WORD = re.compile(r"\w+(?:'\w+)?|[^\w\s'\"“”]")  # Any other sign counts as a word that nobody knows.
MAX_GUESSES = 100  # words of a refused prompt that the suggestion draws on


class Grammar:
    """A prompt is a row of phrases in any order. Case, articles, punctuation and "and" do not matter.

    world: its name, for refusals.
    phrases: patterns with their meanings. In "fly|go to? north", `|` offers a choice and `?` makes a word optional.
        A phrase of one word counts only as a whole clause, so that "a ball left" is not "a ball" and "left".
    say: the sentence for a meaning, which must parse as that meaning.
    example: a prompt that works.
    synonyms: for a word of the patterns, the others that stand for it, separated by spaces.
    negated: what to suggest for a clause that denies something, such as {"gravity": "none"}.
    """

    def __init__(
        self,
        world: str,
        phrases: Mapping[str, Meaning],
        say: Callable[[Meaning], str],
        example: str,
        synonyms: Mapping[str, str] | None = None,
        negated: Meaning | None = None,
    ) -> None:
        self.world, self.say, self.example, self.negated = world, say, example, negated or {}
        self.synonyms = {other: word for word, others in (synonyms or {}).items() for other in others.split()}
        self.phrases = {words: meaning for pattern, meaning in phrases.items() for words in _expand(pattern)}
        self.longest = max(map(len, self.phrases))
        self.words = sorted({word for words in self.phrases for word in words} | set(self.synonyms))

    def parse(self, prompt: str) -> dict[str, str]:
        """All that the prompt's phrases settle. Nothing may be settled twice."""
        settled: dict[str, str] = {}
        for clause in self._clauses(prompt):
            for meaning in self._meanings(clause):
                if meaning is None:
                    raise self._refusal(prompt, "is not sure what {} means")
                if settled.keys() & meaning.keys():
                    raise self._refusal(prompt, "cannot do all of {} at once")
                settled |= meaning
        if not settled:
            raise self._refusal(prompt, "is not sure what {} means")
        return settled

    def nearest(self, prompt: str) -> str | None:
        """A prompt that works, from the phrases that this one holds once its spelling is mended."""
        settled: dict[str, str] = {}
        budget = MAX_GUESSES
        for clause in self._clauses(prompt):
            clause, budget = clause[:budget], max(0, budget - len(clause))
            settled = self._guess(clause) | settled
        return self.say(settled) if settled else None

    def _guess(self, clause: Words) -> dict[str, str]:
        affirmed = tuple(self._respelled(word) for word in clause if not NEGATION.fullmatch(word))
        found = self._found(affirmed) or self._found(tuple(word for word in affirmed if word in self.words))
        if len(affirmed) < len(clause):
            return {slot: value for slot, value in self.negated.items() if slot in found or not found}
        return found

    def _found(self, clause: Words) -> dict[str, str]:
        """What the clause's phrases settle. The first has its way."""
        meanings = [meaning for meaning in self._meanings(clause) if meaning]
        return {slot: value for meaning in reversed(meanings) for slot, value in meaning.items()}

    def _respelled(self, word: str) -> str:
        best = next(iter(get_close_matches(word, self.words, 1, 0.75)), word)
        return self.synonyms.get(best, best)

    def _clauses(self, prompt: str) -> Iterator[Words]:
        plain = unicodedata.normalize("NFKC", prompt).casefold().replace("’", "'")
        for clause in _BETWEEN_CLAUSES.split(re.sub(r"(?<=\w)-(?=\w)", " ", plain)):
            yield tuple(self.synonyms.get(word, word) for word in _WORD.findall(clause) if word not in FILLER)

    def _meanings(self, clause: Words) -> Iterator[Meaning | None]:
        """Of the longest phrase at each place in turn, and None for a word that begins no phrase."""
        shortest, start = min(2, len(clause)), 0
        while start < len(clause):
            lengths = range(min(self.longest, len(clause) - start), shortest - 1, -1)
            length = next((n for n in lengths if clause[start : start + n] in self.phrases), None)
            yield self.phrases[clause[start : start + length]] if length else None
            start += length or 1

    def _refusal(self, prompt: str, cause: str) -> Refusal:
        if nearest := self.nearest(prompt):
            remedy = f'The nearest prompt that works is "{nearest}".'
        else:
            remedy = f'Try "{self.example}". For any subject, use a full-size world: see `cycleworld worlds`.'
        return Refusal(f"The small world {self.world} {cause.format(repr(prompt[:80]))}. {remedy}")


def _expand(pattern: str) -> Iterator[Words]:
    places = [place.replace("?", "|").split("|") for place in pattern.split()]
    for choice in product(*places):
        yield tuple(word for word in choice if word and word not in FILLER)

"""The text encoder of a world made from users' own data: one row for each word that its captions use."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from cycleworld_core.errors import require
from cycleworld_core.models.text import Reading, TextEncoder

MAX_WORDS, TEXT_LEN = 1024, 32
UNSPACED = re.compile(  # Thai, Lao, Burmese, Khmer, kana and Chinese characters
    r"[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\U00020000-\U000323af]"
)


def words_of(text: str, characters: bool) -> list[str]:
    text = unicodedata.normalize("NFKC", text).casefold()
    return list(dict.fromkeys(re.findall(r"\w+", UNSPACED.sub(r" \g<0> ", text) if characters else text)))


@dataclass(frozen=True)
class VocabularyConfig:
    words: tuple[str, ...] = ()
    characters: bool = False
    """Whether each character of a script without spaces is a word."""

    @classmethod
    def of(cls, captions: Iterable[str], characters: bool = True) -> "VocabularyConfig":
        counts = Counter(word for caption in captions for word in words_of(caption, characters))
        return cls(tuple(word for word, _ in counts.most_common(MAX_WORDS)), characters)


class Vocabulary(TextEncoder):
    """Word order is not read. A world without captions accepts any prompt, and ignores it."""

    def __init__(self, config: VocabularyConfig) -> None:
        super().__init__()
        self.config, self.index = config, {word: i for i, word in enumerate(config.words)}
        self.text_dim = len(config.words) + 1

    def read(self, prompt: str, opening: bool) -> Reading:
        words = words_of(prompt, self.config.characters)
        known = self.known(prompt)
        some = ", ".join(self.config.words[:12])
        require(known or not self.index, f"This world knows none of the words in {prompt[:80]!r}. It knows: {some}.")
        return Reading(" ".join(known), tuple(word for word in words if word not in known))

    def embed(self, text: str) -> Tensor:
        rows = [self.text_dim - 1, *(self.index[word] for word in self.known(text))]
        return F.one_hot(torch.tensor(rows), self.text_dim).float()

    def known(self, text: str) -> list[str]:
        return sorted([word for word in words_of(text, self.config.characters) if word in self.index][: TEXT_LEN - 1])

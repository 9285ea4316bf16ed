"""Wan's text encoder."""

import html
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import ftfy
import torch
from torch import Tensor

from cycleworld_core.errors import Refusal
from cycleworld_core.models.text import Reading, TextEncoder

TOKENS = 512


@dataclass(frozen=True)
class Umt5Config:
    folder: str
    """Holds `text_encoder` and `tokenizer`. All Wan worlds share these 23 GB, so they are not copied."""


class Umt5(TextEncoder):
    reads_anything = True

    def __init__(self, config: Umt5Config) -> None:
        super().__init__()
        self.config = config
        self._embed = lru_cache(maxsize=256)(self._encode)
        self._read = lru_cache(maxsize=256)(self._clean)

    def read(self, prompt: str, opening: bool) -> Reading:
        return self._read(prompt)

    def embed(self, text: str) -> Tensor:
        return self._embed(text)

    def _clean(self, prompt: str) -> Reading:
        """Wan's own cleaning. Words past the last token have no effect."""
        text = " ".join(html.unescape(html.unescape(ftfy.fix_text(prompt))).split())
        spans = self._tokenizer(text, return_offsets_mapping=True, add_special_tokens=False).offset_mapping
        return Reading(text, tuple(text[spans[TOKENS - 1][0] :].split()) if len(spans) >= TOKENS else ())

    @torch.no_grad()
    def _encode(self, text: str) -> Tensor:
        # The encoder masks its padding, so leaving the padding out gives the same rows for less work.
        tokens = self._tokenizer(text, truncation=True, max_length=TOKENS, return_tensors="pt").input_ids
        return self._model(tokens.to(self.device)).last_hidden_state[0].cpu()

    @cached_property
    def _tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        return self._load(AutoTokenizer, "tokenizer")

    @cached_property
    def _model(self) -> Any:
        from transformers import UMT5EncoderModel

        return self._load(UMT5EncoderModel, "text_encoder", dtype=torch.bfloat16, use_safetensors=True).to(self.device)

    def _load(self, kind: Any, part: str, **options: Any) -> Any:
        folder = Path(self.config.folder) / part
        try:
            return kind.from_pretrained(folder, local_files_only=True, **options)
        except Exception as error:  # Missing and damaged files raise many kinds.
            raise Refusal(
                f"{folder} is missing or damaged. Restore it, or delete the world and add it again."
            ) from error

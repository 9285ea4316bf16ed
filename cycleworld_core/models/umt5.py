"""Wan's text encoder."""

import html
import logging
import os
import threading
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import islice
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import ftfy
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cycleworld_core.errors import Refusal
from cycleworld_core.models.text import Reading, TextEncoder

WAN = "Wan-AI/Wan2.1-T2V-1.3B-Diffusers"
TOKENS = 512
REMEMBERED = 256  # prompts
_MODELS = WeakValueDictionary[tuple[Path, torch.device], nn.Module]()  # 11 GB each, so worlds share them
_BUSY = threading.Lock()
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Umt5Config:
    """Where Wan's `text_encoder` and `tokenizer` are. All Wan worlds use the same 23 GB, so they are not copied."""

    folder: str = ""
    """A local copy of Wan's repository. On a computer that lacks it, they come from the Hub."""
    revision: str | None = None


class Umt5(TextEncoder):
    reads_anything = True

    def __init__(self, config: Umt5Config) -> None:
        super().__init__()
        self.config = config
        self._read = lru_cache(REMEMBERED)(self._clean)
        self._encode_once = lru_cache(REMEMBERED)(self._encode)
        self._embed = lru_cache(REMEMBERED)(self._encode_in_turn)  # A known text waits for no other.
        self._upcoming = deque[str]()

    def read(self, prompt: str, opening: bool) -> Reading:
        return self._read(prompt)

    def embed(self, text: str) -> Tensor:
        return self._embed(text)

    def encode_ahead(self, prompts: Iterable[str]) -> None:
        """On a CPU a prompt takes seconds, so a second thread encodes these while the video goes on."""
        self._upcoming.clear()
        self._upcoming = upcoming = deque(islice(dict.fromkeys(prompts), REMEMBERED // 2))

        def work() -> None:
            with suppress(Exception):  # A failure comes up again, and is reported, when the prompt is due.
                while upcoming and threading.main_thread().is_alive():
                    self.embed(self.read(upcoming.popleft(), opening=False).text)

        threading.Thread(target=work, name="encode ahead").start()

    def _clean(self, prompt: str) -> Reading:
        """Wan's own cleaning. Words past the last token have no effect."""
        text = " ".join(html.unescape(html.unescape(ftfy.fix_text(prompt))).split())
        spans = self._tokenizer(text, return_offsets_mapping=True, add_special_tokens=False).offset_mapping
        return Reading(text, tuple(text[spans[TOKENS - 1][0] :].split()) if len(spans) >= TOKENS else ())

    def _encode_in_turn(self, text: str) -> Tensor:
        with _BUSY:
            return self._encode_once(text)

    @torch.inference_mode(False)
    @torch.no_grad()
    def _encode(self, text: str) -> Tensor:
        # The encoder masks its padding, so leaving the padding out gives the same rows for less work.
        *words, end = self._tokenizer(text).input_ids
        tokens = torch.tensor([[*words[: TOKENS - 1], end]], device=self.device)
        return self._model(tokens).last_hidden_state[0].cpu()

    @cached_property
    def _tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        return _load(AutoTokenizer, self._folder / "tokenizer")

    @cached_property
    def _model(self) -> nn.Module:
        from transformers import UMT5EncoderModel

        folder = (self._folder / "text_encoder").resolve()
        if (model := _MODELS.get((folder, self.device))) is None:
            model = _load(UMT5EncoderModel, folder, dtype=torch.bfloat16, use_safetensors=True).to(self.device)
            if self.device.type == "cpu" and not cpu_has_bfloat16():
                for layer in model.modules():
                    if isinstance(layer, nn.Linear):
                        layer.__class__ = WideLinear
            _MODELS[folder, self.device] = model
        return model

    @cached_property
    def _folder(self) -> Path:
        from huggingface_hub import snapshot_download

        if named := os.environ.get("CYCLEWORLD_WAN"):
            return Path(named)
        if self.config.folder:
            if Path(self.config.folder).is_dir():
                return Path(self.config.folder)
            log.warning("There is no folder %s, so the text encoder (23 GB) comes from %s.", self.config.folder, WAN)
        try:
            wanted = ["text_encoder/*", "tokenizer/*"]
            return Path(snapshot_download(WAN, revision=self.config.revision, allow_patterns=wanted))
        except Exception as error:  # The client raises its HTTP library's errors as well as its own.
            raise Refusal(
                f"Cannot download the text encoder from {WAN}. Check the network and the disk space, "
                "or set CYCLEWORLD_WAN to a local copy of that repository."
            ) from error


class WideLinear(nn.Linear):
    """Multiplies in float32, which is faster than emulated bfloat16. The weights stay in half the memory."""

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x.float(), self.weight.float()).to(x.dtype)


def cpu_has_bfloat16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


def _load(kind: Any, folder: Path, **options: Any) -> Any:
    try:
        return kind.from_pretrained(folder, local_files_only=True, **options)
    except Exception as error:  # Missing and damaged files raise many kinds.
        raise Refusal(f"{folder} is missing or damaged. Restore it, or set CYCLEWORLD_WAN to a whole copy.") from error

"""A part of the encoded data: random clips for training, and windows that share no picture for scores."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import cast

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from cycleworld_core.domain import Trial
from cycleworld_core.domains.custom.store import Span, Store
from cycleworld_core.errors import require
from cycleworld_core.models.text import TextEncoder
from cycleworld_core.models.vocabulary import Vocabulary
from cycleworld_core.sampling.timeline import Timeline
from cycleworld_core.training.data.clips import Clips

LONG = 4  # chunks: a horizon is not cut below this to make more windows
Place = tuple[int, int]  # an episode, and a row of it


class Footage:
    def __init__(self, store: Store, spans: Sequence[Span], captions: Sequence[str], encoder: TextEncoder) -> None:
        self.store, self.captions, self.encoder = store, captions, cast(Vocabulary, encoder)
        self.embed = lru_cache(256)(encoder.embed)
        self.chunk_frames = store.card.sampler.chunk_frames
        self.chunk_seconds = self.chunk_frames * store.codec.pictures_per_frame / store.card.fps
        frames = [store.frames(span) for span in spans]
        self.episodes = torch.tensor([span.episode for span in spans], dtype=torch.long)
        self.firsts = torch.tensor([each.start for each in frames], dtype=torch.long) * store.rows_per_frame
        self.lengths = torch.tensor([len(each) for each in frames], dtype=torch.long) * store.rows_per_frame
        self.chunk_rows = self.chunk_frames * store.rows_per_frame

    def clips(self, step: int, batch: int, chunks: int, steady: bool = False) -> Clips:
        return self._clips(self._draw(batch, chunks), chunks)

    def openings(self, step: int, batch: int) -> Clips:
        places = self._draw(batch, 1)
        if self.store.codec.lone_first_picture:  # Only an episode's first frame is coded like a video's.
            places = [(episode, 0) for episode, _ in places]
        return self._clips(places, 1)

    def actions(self, batch: int, chunks: int) -> Tensor:
        """Each chunk's are drawn on their own, since a rollout may be longer than any episode."""
        return self.store.read(self._draw(batch * chunks, 1), self.chunk_frames)[1].unflatten(0, (batch, chunks))

    def horizon(self, seconds: float, windows: int) -> int:
        """The most chunks, up to these seconds, of which there are that many windows. Below 2 there is no truth."""
        lengths = self.lengths // self.chunk_rows
        longest = min(max(2, math.ceil(seconds / self.chunk_seconds - 1e-6)), max(lengths.tolist(), default=0))
        return next((n for n in range(longest, LONG, -1) if (lengths // n).sum() >= windows), min(longest, LONG))

    def windows(self, chunks: int) -> list[Place]:
        """Every episode's first window comes before any second one, since those of one episode are alike."""
        if chunks < 2:
            return []
        rows = chunks * self.chunk_rows
        spans = zip(self.episodes.tolist(), self.firsts.tolist(), self.lengths.tolist(), strict=True)
        ranked = sorted((n, e, first + n * rows) for e, first, length in spans for n in range(length // rows))
        return [(episode, row) for _, episode, row in ranked]

    def trial(self, places: Sequence[Place], chunks: int) -> Trial:
        """An episode without a known word in its caption is played under the world's first example."""
        card, codec = self.store.card, self.store.codec
        latents, actions = self.store.read(places, chunks * self.chunk_frames)
        prompts = [" ".join(self.encoder.known(self.captions[episode])) or card.examples[0] for episode, _ in places]
        timelines = [Timeline({0: prompt}, chunks * self.chunk_seconds) for prompt in prompts]
        between = codec.picture_count(chunks * self.chunk_frames) - 1
        return Trial(timelines, latents.unflatten(1, (chunks, -1)), actions[:, -between:] if card.actions else None)

    def _draw(self, batch: int, chunks: int) -> list[Place]:
        """Every start is as likely as any other."""
        starts = (self.lengths - chunks * self.chunk_rows + 1).clamp(min=0)
        require(starts.any(), f"No episode that is trained on has {chunks} chunks of this codec. Give longer ones.")
        spans = torch.multinomial(starts.float(), batch, replacement=True)
        rows = self.firsts[spans] + (torch.rand(batch, dtype=torch.float64) * starts[spans]).long()
        return list(zip(self.episodes[spans].tolist(), rows.tolist(), strict=True))

    def _clips(self, places: Sequence[Place], chunks: int) -> Clips:
        latents, actions = self.store.read(places, chunks * self.chunk_frames)
        text = pad_sequence([self.embed(self.captions[episode]) for episode, _ in places], batch_first=True)
        text = text.repeat_interleave(chunks, 0)
        if space := self.store.card.actions:
            text = space.embed(text, actions.reshape(len(text), -1, space.size))
        return Clips(latents.unflatten(1, (chunks, -1)), text.unflatten(0, (-1, chunks)))

"""Keeping the generator's cache in step with a rollout's history."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from cycleworld_core.models.cache import Past, Prefix
from cycleworld_core.models.transformer import Text
from cycleworld_core.models.world import World
from cycleworld_core.sampling.prompts import Condition


@dataclass(frozen=True)
class Ready:
    chunk: int
    condition: Condition
    text: Text


class Context:
    """The context pass of a chunk waits until the next one is asked for.

    Pictures therefore leave sooner, a switch wastes no pass, and a branch needs only the history.
    """

    ready: Ready
    """Which chunk the cache is ready for, under which prompt."""

    def __init__(self, world: World, batch: int) -> None:
        self.world, self.sampler = world, world.card.sampler
        size = world.chunk_shape[2:]
        self.cache = world.generator.new_cache(batch, size, self.sampler.context_frames, self.sampler.sink_frames)
        self._whole = False

    @torch.no_grad()
    def prepare(self, latents: Sequence[Tensor], conditions: Sequence[Condition]) -> None:
        """Make the cache what the chunk after `latents` sees. `conditions` has one more entry, for that chunk."""
        n = len(latents)
        ready = self.ready if self._whole else None
        self._whole = False  # If this is interrupted, the next call starts over.
        if ready is None or ready.chunk > n or any(ready.condition.changed(conditions[ready.chunk])):
            self.cache.clear()
            first = max(n - 1, 0) if self.sampler.fresh_context else 0
            ready = Ready(first, conditions[first], self.read(conditions[first]))
        for i in range(ready.chunk + 1, n + 1):
            condition = conditions[i]
            switched = condition.changed(ready.condition)
            text = self.read(condition) if any(switched) or self.world.generator.training else ready.text
            if self.sampler.fresh_context:
                self._encode_afresh(latents, i, text)
            elif all(switched):
                self._recache(latents, i, text)
            elif any(switched):
                self._recache_rows(latents, i, text, switched)
            else:
                self._remember(latents, i - 1, i, text)
            ready = Ready(i, condition, text)
        self.ready, self._whole = ready, True

    def read(self, condition: Condition) -> Text:
        return self.world.generator.read(condition.embedding(self.world.text_encoder, self.world.card.actions))

    def for_training(self, latents: Sequence[Tensor], text: Text) -> Past:
        """What the next chunk sees. The gradient reaches a context that is encoded afresh, but no rolling one."""
        if not (self.sampler.fresh_context and latents):
            return self.cache.snapshot(self.sampler.chunk_frames)
        return self._remember(latents, self._oldest(len(latents)), len(latents), text, Prefix())

    def _remember(self, latents: Sequence[Tensor], first: int, end: int, text: Text, past: Past | None = None) -> Past:
        x, start = torch.cat(list(latents[first:end]), 1).to(self.world.device), first * self.sampler.chunk_frames
        return self.world.generator.remember(x, self.sampler.context_timestep, text, start, past or self.cache)

    def _encode_afresh(self, latents: Sequence[Tensor], end: int, text: Text) -> None:
        self.cache.clear()
        self._remember(latents, self._oldest(end), end, text)

    def _oldest(self, chunk: int) -> int:
        return max(0, chunk + 1 - self.sampler.context_frames // self.sampler.chunk_frames)

    def _recache(self, latents: Sequence[Tensor], end: int, text: Text) -> None:
        """LongLive's switch: one pass over the recent frames with the new text."""
        sampler = self.sampler
        keep_sink = sampler.global_sink and end * sampler.chunk_frames > sampler.context_frames
        chunks = (sampler.context_frames - (sampler.sink_frames if keep_sink else 0)) // sampler.chunk_frames
        self.cache.clear(keep_sink)
        self._remember(latents, max(0, end - chunks), end, text)

    def _recache_rows(self, latents: Sequence[Tensor], end: int, text: Text, switched: list[bool]) -> None:
        """A switch in some batch rows must leave the others as they would be without it."""
        self._remember(latents, end - 1, end, text)
        others = [row for row, switch in enumerate(switched) if not switch]
        kept = self.cache.rows(others)
        self._recache(latents, end, text)
        self.cache.restore_rows(others, kept)

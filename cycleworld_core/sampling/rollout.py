"""One video in the making. The app, the command line, evaluation and training all drive this class."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cycleworld_core.cycle.guidance import Guide, Step, check_guidance
from cycleworld_core.cycle.reverse import cycle_discrepancy
from cycleworld_core.errors import require, require_number
from cycleworld_core.models.corrector import Reverse
from cycleworld_core.models.world import World
from cycleworld_core.randomness import keyed_noise
from cycleworld_core.sampling.blend import Blend
from cycleworld_core.sampling.chunk import Chunk
from cycleworld_core.sampling.context import Context
from cycleworld_core.sampling.disturbance import Disturbance
from cycleworld_core.sampling.prompts import Condition, Prompt, as_rows

log = logging.getLogger(__name__)


class Rollout:
    """A video that grows by one chunk per `step`. It keeps latents and inputs, never pictures.

    seed: a number, or a list of them for a batch.
    start: latents [batch, frames, channels, height, width] to continue from, in whole chunks.
    noise: [chunks, steps, batch, frames, channels, height, width], in place of the seeded denoising noise.
    monitor: measure each chunk's discrepancy.
    decode: turn each chunk into pictures.
    """

    def __init__(
        self,
        world: World,
        seed: int | Sequence[int] = 0,
        *,
        start: Tensor | None = None,
        noise: Tensor | None = None,
        monitor: bool = True,
        decode: bool = True,
    ) -> None:
        self.world, self.seed, self.given_noise, self.monitor, self.decode = world, seed, noise, monitor, decode
        self.batched = isinstance(seed, Iterable)
        seeds = list(seed) if isinstance(seed, Iterable) else [seed]
        require(seeds, "Give at least one seed.")
        for each in seeds:
            require_number("A seed", each, 0, 2**63, whole=True)
        self.seeds = [int(each) for each in seeds]
        self.history: list[Chunk] = []
        self._latents: list[Tensor] = []
        self._conditions: list[Condition] = []  # of the generated chunks
        self._context: Context | None = None
        self._reverse: tuple[Condition, Reverse] | None = None
        self._decoder: tuple[int, dict[str, Any]] = (0, {})
        for latent in () if start is None else self._cut(start):
            self.commit(Chunk(len(self), len(self) * world.chunk_seconds, latent))

    def __len__(self) -> int:
        return len(self.history)

    def __bool__(self) -> bool:
        return True

    @property
    def latents(self) -> Tensor:
        """The whole video so far: [batch, frames, channels, height, width]."""
        return torch.cat([torch.empty(len(self.seeds), 0, *self.world.chunk_shape[1:]), *self._latents], 1)

    def step(
        self, prompt: Prompt | Sequence[Prompt], guidance: Guide | None = None, disturbance: Disturbance | None = None
    ) -> Chunk:
        """Make the next chunk. A prompt that differs from the last one is a switch."""
        began = time.perf_counter()
        with torch.inference_mode(False), torch.no_grad():
            chunk = self.denoise(prompt, guidance, disturbance)
            require(
                chunk.latent.isfinite().all(), "The generator gave numbers that are not finite. Lower eta or scale."
            )
            if self.monitor and self.world.corrector and self.history:
                measured = self.measure(chunk.prompts, "monitor")(chunk.latent).tolist()
                chunk = replace(chunk, discrepancy=measured if self.batched else measured[0])
            frames = self.frames(chunk) if self.decode else chunk.frames
            chunk = self.commit(replace(chunk, compute_seconds=time.perf_counter() - began))
        if chunk.dropped:
            log.warning("Chunk %d: dropped %d guidance updates that were not finite.", chunk.index, chunk.dropped)
        return replace(chunk, frames=frames)

    @torch.inference_mode(False)
    def denoise(
        self,
        prompt: Prompt | Sequence[Prompt],
        guidance: Guide | None = None,
        disturbance: Disturbance | None = None,
        *,
        last_step: int | None = None,
        gradient: bool = False,
    ) -> Chunk:
        """The first half of `step`: propose the next chunk, its latent still on the device.

        Training may stop at `last_step`, counted from 1, and with `gradient` keep that step's graph.
        """
        world, n = self.world, len(self)
        check_guidance(world, guidance)
        rows = as_rows(prompt, len(self.seeds))
        context = self.prepare(rows)
        frames = world.card.sampler.chunk_frames
        scales = world.corrector.pairing.scales if world.corrector else {}

        def generator(z: Tensor, t: float, sigma: float, train: bool) -> Tensor:
            words = context.read(context.ready.condition) if train else context.ready.text
            past = context.cache.snapshot(frames) if train else context.cache
            x0 = world.generator.denoise(z, t, sigma, words, n * frames, past)
            return disturbance.apply(world, x0, self.noise("disturbance")) if disturbance else x0

        x0, dropped = torch.zeros((), device=world.device), list[Tensor]()
        steps = world.card.sampler.steps(opening=n == 0)[:last_step]
        for j, (t, sigma) in enumerate(steps, 1):
            z = self._step_noise(j) if j == 1 else torch.lerp(x0, self._step_noise(j), sigma)
            with torch.set_grad_enabled(train := gradient and j == len(steps)):
                denoise = partial(generator, t=t, sigma=sigma, train=train)
                if guidance is None or n == 0:
                    x0 = denoise(z)
                else:
                    x0 = guidance(z, Step(j, denoise, self.measure(rows, "guidance", j), scales, dropped))
        count: Any = torch.stack(dropped).sum() if dropped else 0  # Reading it waits for the device, so `commit` does.
        return Chunk(n, n * world.chunk_seconds, x0, rows, guidance, disturbance, dropped=count)

    @torch.inference_mode(False)
    def prepare(self, prompt: Prompt | Sequence[Prompt]) -> Context:
        """Run the context pass or the switch that the next chunk needs. `denoise` does it when it is due."""
        rows = as_rows(prompt, len(self.seeds))
        conditions = [*self._conditions, Condition.of(self.world.text_encoder, rows, opening=not self.history)]
        self._context = self._context or Context(self.world, len(self.seeds))
        # Given chunks count as made under the first prompt.
        self._context.prepare(self._latents, conditions[:1] * (len(self) + 1 - len(conditions)) + conditions)
        return self._context

    def commit(self, chunk: Chunk) -> Chunk:
        """The second half of `step`: add a chunk to the history."""
        require(chunk.index == len(self), f"Chunk {chunk.index} cannot follow chunk {len(self) - 1}.")
        chunk = replace(
            chunk, latent=chunk.latent.detach().float().cpu(), dropped=int(chunk.dropped), frames=np.empty(0)
        )
        if chunk.prompts:
            self._conditions.append(Condition.of(self.world.text_encoder, chunk.prompts, opening=chunk.index == 0))
        self.history.append(chunk)
        self._latents.append(chunk.latent)
        return chunk

    def branch(self, at: int) -> "Rollout":
        """An independent rollout that keeps the first `at` chunks."""
        require_number("at", at, 0, len(self), whole=True)
        other = Rollout(self.world, self.seed, noise=self.given_noise, monitor=self.monitor, decode=self.decode)
        for chunk in self.history[:at]:
            other.commit(chunk)
        return other

    def replay(self) -> Iterator[Chunk]:
        """The chunks so far, decoded again."""
        for chunk in self.history[:]:
            yield replace(chunk, frames=self.frames(chunk))

    def release(self, decoder: bool = True) -> None:
        """Free the caches. The next step rebuilds them."""
        self._context, self._reverse = None, None
        self._decoder = (0, {}) if decoder else self._decoder

    def noise(self, *purpose: object) -> Tensor:
        """Gaussian noise in the shape of a chunk, keyed by seed, the next chunk's index and purpose."""
        rows = [keyed_noise(self.world.chunk_shape, seed, len(self), *purpose) for seed in self.seeds]
        return torch.stack(rows).to(self.world.device)

    def reverse(self, prompts: Sequence[Blend | Tensor]) -> Reverse:
        """R, under the prompt that the last chunk was made with. If that chunk was given, `prompts` stand in."""
        encoder, corrector = self.world.text_encoder, self.world.need_corrector()
        condition = Condition.of(encoder, self.history[-1].prompts or prompts, opening=False)
        if self._reverse is None or any(self._reverse[0].changed(condition)) or corrector.network.training:
            with torch.no_grad():
                self._reverse = condition, corrector.given(condition.embedding(encoder))
        return self._reverse[1]

    def measure(self, prompts: Sequence[Blend | Tensor], *purpose: object) -> Callable[[Tensor], Tensor]:
        """D of candidates for the next chunk, with one ε drawn for this purpose."""
        noise = cache(partial(self.noise, *purpose))

        def discrepancy(x: Tensor) -> Tensor:
            skip = int(len(self) == 1 and self.world.codec.lone_first_picture)
            return cycle_discrepancy(self.reverse(prompts), x, self._latents[-1].to(x.device), noise(), skip)

        return discrepancy

    def _step_noise(self, step: int) -> Tensor:
        if self.given_noise is None:
            return self.noise("denoise", step)
        made = len(self._conditions)
        chunks, steps, *shape = self.given_noise.shape
        require(
            made < chunks and step <= steps and shape == [len(self.seeds), *self.world.chunk_shape],
            f"The given noise has no {[len(self.seeds), *self.world.chunk_shape]} for step {step} of chunk {made}.",
        )
        return self.given_noise[made, step - 1].to(self.world.device)

    @torch.no_grad()
    def frames(self, chunk: Chunk) -> NDArray[Any]:
        """Decode a chunk as the continuation of the history before it."""
        world, (decoded, state) = self.world, self._decoder
        if decoded > chunk.index:
            decoded, state = 0, {}
        self._decoder = 0, {}  # until the stream is whole again
        missed = self._latents[decoded : chunk.index] if world.codec.remembers else []
        for latent in (*missed, chunk.latent):
            frames = world.codec.frames(latent.to(world.device), world.card.size, state)
        self._decoder = chunk.index + 1, state
        return (frames if self.batched else frames[0]).cpu().numpy()

    def _cut(self, start: Tensor) -> Sequence[Tensor]:
        frames, *shape = self.world.chunk_shape
        require(
            list(start.shape[2:]) == shape and len(start) in (1, len(self.seeds)) and start.shape[1] % frames == 0,
            f"Start latents must be [batch, a multiple of {frames} frames, {str(shape)[1:]}, not {list(start.shape)}.",
        )
        require(start.isfinite().all(), "The start latents hold numbers that are not finite.")
        return start.expand(len(self.seeds), -1, -1, -1, -1).clone().split(frames, 1) if start.shape[1] else ()

"""One video in the making. The app, the command line, evaluation and training all drive this class."""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from cycleworld_core.cycle.guidance import Guide, Step
from cycleworld_core.cycle.reverse import cycle_discrepancy
from cycleworld_core.errors import Refusal, require, require_number
from cycleworld_core.models.corrector import Reverse, TrajectoryCorrector
from cycleworld_core.models.world import World
from cycleworld_core.randomness import keyed_noise
from cycleworld_core.sampling.blend import Blend
from cycleworld_core.sampling.chunk import Chunk
from cycleworld_core.sampling.context import Context
from cycleworld_core.sampling.disturbance import Disturbance
from cycleworld_core.sampling.guiding import check_guidance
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
        self._lock = threading.RLock()  # Threads take turns, since they share the cache.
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
        self,
        prompt: Prompt | Sequence[Prompt],
        guidance: Guide | None = None,
        disturbance: Disturbance | None = None,
        actions: ArrayLike | Tensor | None = None,
    ) -> Chunk:
        """Make the next chunk. A prompt that differs from the last one is a switch.

        actions: [pictures, size], in a world that takes them. Each leads to one picture of this chunk.
        """
        with self._lock, torch.inference_mode(False), torch.no_grad():
            began = time.perf_counter()
            chunk = self.denoise(prompt, guidance, disturbance, actions)
            require(
                chunk.latent.isfinite().all(), "The generator gave numbers that are not finite. Lower eta or scale."
            )
            if self.monitor and self.world.corrector and self.history:
                measured = self.measure(chunk.prompts, "monitor", actions=chunk.actions)(chunk.latent).tolist()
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
        actions: ArrayLike | Tensor | None = None,
        *,
        last_step: int | None = None,
        gradient: bool = False,
    ) -> Chunk:
        """The first half of `step`: propose the next chunk, its latent still on the device.

        Training may stop at `last_step`, counted from 1, and with `gradient` keep that step's graph.
        """
        world, sampler = self.world, self.world.card.sampler
        check_guidance(world, guidance)
        rows, moves = as_rows(prompt, len(self.seeds)), self._checked(actions)

        def generator(z: Tensor, t: float, sigma: float, train: bool) -> Tensor:
            words = context.read(context.ready.condition) if train else context.ready.text
            past = context.for_training(self._latents, words) if train else context.cache
            x0 = world.generator.denoise(z, t, sigma, words, n * sampler.chunk_frames, past)
            return disturbance.apply(world, x0, self.noise("disturbance")) if disturbance else x0

        with self._lock:
            n, context = len(self), self.prepare(rows, moves)
            x0, dropped = torch.zeros((), device=world.device), list[Tensor]()
            steps = sampler.steps(opening=n == 0)[:last_step]
            guide = guidance if n else None
            previous = self._latents[-1].to(world.device, copy=True) if guide else None
            for j, (t, sigma) in enumerate(steps, 1):
                z = self._step_noise(j) if j == 1 else torch.lerp(x0, self._step_noise(j), sigma)
                with torch.set_grad_enabled(train := gradient and j == len(steps)):
                    denoise = partial(generator, t=t, sigma=sigma, train=train)
                    if guide is None:
                        x0 = denoise(z)
                        continue
                    discrepancy, noise = self.measure(rows, "guidance", j, actions=moves), partial(self.noise, "own", j)
                    x0 = guide(
                        z, Step(j, denoise, discrepancy, self._scales, dropped, t, sigma, previous, noise, self._costly)
                    )
                    gave = list(x0.shape) if isinstance(x0, Tensor) else type(x0).__name__
                    require(gave == list(z.shape), f"Guidance must return a latent {list(z.shape)}, and gave {gave}.")
                    x0 = x0.to(z)
        count: Any = torch.stack(dropped).sum() if dropped else 0  # Reading it waits for the device, so `commit` does.
        return Chunk(n, n * world.chunk_seconds, x0, rows, guidance, disturbance, dropped=count, actions=moves)

    @torch.inference_mode(False)
    def prepare(self, prompt: Prompt | Sequence[Prompt], actions: ArrayLike | Tensor | None = None) -> Context:
        """Run the context pass or the switch that the next chunk needs. `denoise` does it when it is due."""
        rows, moves = as_rows(prompt, len(self.seeds)), self._checked(actions)
        with self._lock:
            self._check_switch(rows)
            conditions = [*self._conditions, Condition.of(self.world.text_encoder, rows, not self.history, moves)]
            self._context = self._context or Context(self.world, len(self.seeds))
            given = len(self) - len(self._conditions)  # They count as made under the first prompt.
            self._context.prepare(self._latents, [conditions[0]] * given + conditions)
            return self._context

    def commit(self, chunk: Chunk) -> Chunk:
        """The second half of `step`: add a chunk to the history."""
        shape = [len(self.seeds), *self.world.chunk_shape]
        require(list(chunk.latent.shape) == shape, f"A chunk's latent must be {shape}, not {list(chunk.latent.shape)}.")
        chunk = replace(
            chunk, latent=chunk.latent.detach().float().cpu(), dropped=int(chunk.dropped), frames=np.empty(0)
        )
        with self._lock:
            require(chunk.index == len(self), f"Chunk {chunk.index} cannot follow chunk {len(self) - 1}.")
            if chunk.prompts:
                encoder = self.world.text_encoder
                self._conditions.append(Condition.of(encoder, chunk.prompts, chunk.index == 0, chunk.actions))
            self.history.append(chunk)
            self._latents.append(chunk.latent)
        return chunk

    def note_actions(self, moves: Tensor) -> None:
        """Tell the given chunks which actions [batch, chunks, pictures, size] led to their pictures."""
        with self._lock:
            for chunk, actions in zip(self.history, moves.unbind(1), strict=False):
                if chunk.actions is None:
                    self.history[chunk.index] = replace(chunk, actions=actions)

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
        with self._lock:
            self._context, self._reverse = None, None
            self._decoder = (0, {}) if decoder else self._decoder

    def noise(self, *purpose: object) -> Tensor:
        """Gaussian noise in the shape of a chunk, keyed by seed, the next chunk's index and purpose."""
        rows = [keyed_noise(self.world.chunk_shape, seed, len(self), *purpose) for seed in self.seeds]
        return torch.stack(rows).to(self.world.device)

    def reverse(self, prompts: Sequence[Blend | Tensor], actions: Tensor | None = None) -> Reverse:
        """R for a next chunk with these inputs. The paper's R reads those of the last chunk, unless that was given."""
        encoder, corrector, last = self.world.text_encoder, self.world.need_corrector(), self.history[-1]
        space = self.world.card.actions
        if isinstance(corrector, TrajectoryCorrector) and (space is None or last.actions is not None):
            new = Condition.of(encoder, prompts, False, actions)
            earlier = Condition.of(encoder, last.prompts or prompts, False, last.actions)
            return corrector.whole(new.embedding(encoder, space), earlier.embedding(encoder, space))
        if corrector.kind != "local" and last.prompts:
            prompts, actions = last.prompts, last.actions
        condition = Condition.of(encoder, prompts, False, actions)
        if self._reverse is None or any(self._reverse[0].changed(condition)) or corrector.network.training:
            with torch.no_grad():
                self._reverse = condition, corrector.given(condition.embedding(encoder, space))
        return self._reverse[1]

    def measure(
        self, prompts: Sequence[Blend | Tensor], *purpose: object, actions: Tensor | None = None
    ) -> Callable[[Tensor], Tensor]:
        """D of candidates for the next chunk, with one ε drawn for this purpose."""
        world = self.world

        @cache
        def inputs() -> tuple[Reverse, Tensor, Tensor, int]:
            previous = self._latents[-1].to(world.device)
            if world.need_corrector().kind == "local":  # It takes no noise, and never sees the video's first frame.
                return self.reverse(prompts, actions), previous, previous, 0
            return self.reverse(prompts, actions), previous, self.noise(*purpose), self.lone_frames

        def discrepancy(x: Tensor) -> Tensor:
            reverse, previous, noise, skip = inputs()
            return cycle_discrepancy(reverse, x, previous, noise, skip)

        return discrepancy

    @property
    def lone_frames(self) -> int:
        """How many leading frames of the last chunk are coded unlike all others, so that R cannot predict them."""
        return int(len(self) == 1 and self.world.codec.lone_first_picture and self.world.chunk_shape[0] > 1)

    @property
    def _scales(self) -> Mapping[str, float]:
        return self.world.corrector.pairing.scales if self.world.corrector else {}

    @property
    def _costly(self) -> bool:
        corrector = self.world.corrector
        return bool(corrector and corrector.kind == "paper" and self.world.generator.config.full_size)

    def _check_switch(self, rows: Sequence[Blend | Tensor]) -> None:
        first = next((chunk.prompts for chunk in self.history if chunk.prompts), rows)
        for row, opening in zip(rows, first, strict=True):
            if isinstance(row, dict) and isinstance(opening, dict):
                for text in row.keys() - opening.keys():
                    self.world.text_encoder.check_switch(text)

    def _checked(self, actions: ArrayLike | Tensor | None) -> Tensor | None:
        world, space = self.world, self.world.card.actions
        if space is None:
            require(actions is None, f"The world {world.card.name} was trained without actions, and takes none.")
            return None
        shape = f"[{world.chunk_pictures}, {space.size}]"
        if actions is None:
            raise Refusal(f"The world {world.card.name} was trained with actions. Give each chunk an array {shape}.")
        moves = space.checked(actions, len(self.seeds))
        require(moves.shape[1] == world.chunk_pictures, f"A chunk takes actions {shape}, not {list(moves.shape[1:])}.")
        return moves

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

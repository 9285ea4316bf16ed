"""A corrector for any generator, fitted on that generator's own short rollouts."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import torch

from cycleworld_core import registry
from cycleworld_core.errors import require
from cycleworld_core.evaluation.appearance import compare_appearance
from cycleworld_core.evaluation.trials import Protocol
from cycleworld_core.evaluation.tuning import TUNING, with_pairing
from cycleworld_core.models.corrector import Corrector
from cycleworld_core.models.local import LocalConfig, LocalNetwork
from cycleworld_core.models.transformer import CausalWan
from cycleworld_core.models.world import World
from cycleworld_core.processes import processes, rank, together
from cycleworld_core.randomness import seed_for
from cycleworld_core.sampling.guiding import preferred_guidance
from cycleworld_core.sampling.rollout import Rollout
from cycleworld_core.training.data.clips import LatentDataset, require_actions
from cycleworld_core.training.data.prompts import embed, read_stories
from cycleworld_core.training.data.shards import Shard, make_shards
from cycleworld_core.training.finishing import as_loaded, holds, pair, weights_hash, write_once
from cycleworld_core.training.fitting import held_out_errors
from cycleworld_core.training.folder import Compute, TrainingFolder, open_folder, runs_on_gpu
from cycleworld_core.training.job import Job
from cycleworld_core.training.learner import Optimiser
from cycleworld_core.training.settings import Count, Range, Settings
from cycleworld_core.training.stages.denoising import Denoising, pair_loss, train_denoiser
from cycleworld_core.training.stages.local import LocalFitting, condition_columns, local_loss, train_local
from cycleworld_core.worlds.loading import load_world
from cycleworld_core.worlds.saving import generator_id, save_corrector

CHUNKS = 7  # the first 5 s, before a generator drifts
LONG_VIDEOS = 8  # at most, for the report on a full-size world
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CorrectorRecipe(Settings):
    """Settings left at None take a value that suits the world's size."""

    world: str = registry.DEFAULT_WORLD
    variant: str | None = None
    lora: Path | None = None
    kind: Literal["light", "full", "local"] = "light"
    """A small transformer; an adapter on a copy of the generator, saved merged; or a small ConvNet."""
    data: Path | None = None
    """Prompts, one per line. By default, built-in ones."""
    videos: Count | None = None
    steps: Annotated[int, Range(1, 10**8)] | None = None
    batch: Count | None = None
    width: Annotated[int, Range(1, 4096)] | None = None
    """Of a local corrector's ConvNet."""
    depth: Annotated[int, Range(0, 64)] | None = None
    """Its layers. Latents that wrap round have a convolution over the whole frame, and by default no ConvNet."""
    tuning: Protocol = TUNING
    """The long videos on which guidance is tuned or, where there is no truth, described."""
    compute: Compute = Compute()

    def train(self, out: Path) -> Path:
        """Train, or go on training, and return the corrector's folder."""
        with open_folder(out, "a corrector", self.compute, runs_on_gpu(self.world)) as folder:
            world = load_world(self.world, variant=self.variant, lora=self.lora, device=folder.job.device)
            world, large = replace(world, corrector=None), world.generator.config.full_size
            folder.job = replace(folder.job, recompute=folder.job.recompute or large)
            prompts = [story[0] for story in read_stories(world, self.data)]
            start, config = self._start(folder, world), self.fitting(large)
            shards = self._sample(folder, world, prompts, start, config)
            held_out = _dataset(world, shards[::10])
            training = _dataset(world, [shard for i, shard in enumerate(shards) if i % 10])
            folder.note("kind", self.kind)
            folder.note("network", start.config)
            train: Any = train_local if self.kind == "local" else partial(train_denoiser, reverse=True)
            corrector = Corrector.of(folder.stage("fitting", train, start, config, source=training))
            if rank() == 0:
                self._finish(folder, world, corrector, held_out, prompts)
            together()
            return folder.path / "corrector"

    def fitting(self, large: bool) -> Denoising | LocalFitting:
        if self.kind == "local":
            return LocalFitting(self.steps or (8000 if large else 3000), self.batch or 16, lag_decay=2)
        if self.kind == "light":
            steps, batch, lora_rank, optimiser = 8000, 4, 0, Optimiser(lr=1e-3)
        else:
            steps, batch, lora_rank, optimiser = 2000, 1, 64, Optimiser(lr=1e-4, muon=False)
        if not large:
            steps, batch, optimiser = 3000, 64, replace(optimiser, lr=3e-3)
        return Denoising(
            self.steps or steps,
            batch=self.batch or batch,
            pure_noise_share=1.0,  # R is only ever asked at the first timestep.
            context_noise=0.3,
            lora_rank=lora_rank,
            optimiser=optimiser,
        )

    def _start(self, folder: TrainingFolder, world: World) -> Any:
        if self.kind == "local":
            return folder.fresh("fitting", lambda: LocalNetwork(local_config(world, self.width, self.depth)))
        if self.kind == "light":
            return folder.fresh("fitting", lambda: CausalWan(world.generator.config.light()))
        return world.generator

    def _sample(self, folder: TrainingFolder, world: World, prompts: list[str], start: Any, config: Any) -> list[Shard]:
        """The generator's own videos, in pieces."""
        large = world.generator.config.full_size
        videos = self.videos or (384 if large else 640 if self.kind == "local" else 4096)
        batch = 1 if large else min(64, math.ceil(videos / 10))
        count = max(2, math.ceil(videos / batch))
        source: Any = world.domain.clips(world) if world.card.actions else None
        require_actions(world, source)

        def make(number: int) -> Shard:
            texts = [prompts[i] for i in torch.randint(len(prompts), (batch,))]
            seeds = [seed_for(self.compute.seed, number, row) for row in range(batch)]
            rollout = Rollout(world, seeds, decode=False)
            for actions in source.actions(batch, CHUNKS).unbind(1) if source else [None] * CHUNKS:
                rollout.step(texts, actions=actions)
            return {"latents": rollout.latents, "text": _chunk_texts(rollout) if source else embed(world, texts)}

        made_from = {"generator": generator_id(world), "prompts": seed_for(prompts), "shards": count, "videos": batch}
        job = folder.enter("rollouts", made_from)
        if not (folder.path / "fitting" / "result").exists():
            _estimate(job, world, make, count, start, config)
        return make_shards(job, count, make)

    def _finish(
        self, folder: TrainingFolder, world: World, corrector: Corrector, held_out: LatentDataset, prompts: list[str]
    ) -> None:
        target, dtype = folder.path / "corrector", world.generator.proj_out.weight.dtype

        def write(partial: Path) -> None:
            loaded = as_loaded(corrector, world, dtype)
            errors = held_out_errors(loaded, held_out, folder.job.device)
            log.warning("R's held-out error is %.3g. That of mere repetition is %.3g.", *errors)
            pairing = pair(folder, world, corrector, self.tuning, dtype, "noisy" if self.kind == "full" else "clean")
            if not world.domain.scores and world.has_pictures and not world.card.actions:
                self._describe(with_pairing(world, loaded, pairing), prompts, folder.path)
            save_corrector(loaded, world.card, {generator_id(world): pairing}, partial)

        contents = weights_hash(corrector.network), generator_id(world), self.tuning
        write_once(target, contents, write, lambda: holds(target, corrector.network))

    def _describe(self, world: World, prompts: list[str], out: Path) -> None:
        """With no truth, the user has to judge whether CGI helps."""
        seeds = min(self.tuning.seeds, LONG_VIDEOS) if world.generator.config.full_size else self.tuning.seeds
        report = compare_appearance(world, preferred_guidance(world), prompts, replace(self.tuning, seeds=seeds))
        report.save(out, "appearance", overwrite=True)
        log.warning("%r\n\nNo truth shows that CGI helps here, so it stays off until you pass --cgi.", report)


def local_config(
    world: World, width: int | None = None, depth: int | None = None, together: int | None = None
) -> LocalConfig:
    """A local corrector that fits the world's latents, prompts and actions. `together` pictures step back as one."""
    _, channels, rows, columns = world.chunk_shape
    pictures = world.codec.pictures_per_frame // together if together else world.codec.separable_pictures
    periodic = world.codec.periodic
    words, actions = condition_columns(world, pictures * world.card.sampler.chunk_frames)
    require(periodic or depth != 0, "A local corrector for this world needs a depth of 1 or more.")
    return LocalConfig(
        channels,
        pictures,
        text_dim=0 if world.text_encoder.reads_anything else words,  # A sum of rows says little about a sentence.
        action_dim=actions,
        width=width or (64 if world.generator.config.full_size or rows * columns == 1 else 16),
        depth=(0 if periodic else 2) if depth is None else depth,
        kernel=3 if rows * columns > 1 else 1,
        periodic=(rows, columns) if periodic else None,
    )


def _chunk_texts(rollout: Rollout) -> torch.Tensor:
    """[batch, chunks, length, text_dim], with each chunk's actions."""
    return torch.stack([chunk.embedding(rollout.world) for chunk in rollout.history], 1)


def _dataset(world: World, shards: Sequence[Shard]) -> LatentDataset:
    latents, texts = ([row for shard in shards for row in shard[key]] for key in ("latents", "text"))
    return LatentDataset(latents, texts, world.card.sampler.chunk_frames, stride=world.card.sampler.chunk_frames)


def _estimate(job: Job, world: World, make: Callable[[int], Shard], shards: int, start: Any, config: Any) -> None:
    """Time one piece of sampling and one batch of fitting."""
    began = time.perf_counter()
    clips = _dataset(world, [make(0)])
    sampling = (time.perf_counter() - began) * shards / processes()
    if isinstance(config, LocalFitting):
        loss = local_loss(job, job.trainee(start), clips, config)
    else:
        loss = pair_loss(replace(job, compile=False), job.trainee(start, config.lora_rank), clips, config)
    for _ in range(2):  # The first is a warm-up.
        began = time.perf_counter()
        (value := loss(0)).backward()
        value.item()
    fitting = (time.perf_counter() - began) * config.steps
    log.warning("From the start, this takes about %.0f min to sample and %.0f min to fit.", sampling / 60, fitting / 60)

"""A corrector for any generator, fitted on that generator's own short rollouts."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import torch

from cycleworld_core.errors import require
from cycleworld_core.evaluation.trials import Protocol
from cycleworld_core.evaluation.tuning import TUNING
from cycleworld_core.models.corrector import PaperCorrector
from cycleworld_core.models.transformer import CausalWan
from cycleworld_core.models.world import World
from cycleworld_core.processes import processes, rank
from cycleworld_core.randomness import seed_for
from cycleworld_core.sampling.rollout import Rollout
from cycleworld_core.training.data.clips import LatentDataset
from cycleworld_core.training.data.prompts import embed, read_stories
from cycleworld_core.training.data.shards import Shard, make_shards
from cycleworld_core.training.finishing import pair
from cycleworld_core.training.folder import Compute, open_folder
from cycleworld_core.training.job import Job
from cycleworld_core.training.learner import Optimiser
from cycleworld_core.training.stages.denoising import Denoising, pair_loss, train_denoiser
from cycleworld_core.worlds.loading import load_world
from cycleworld_core.worlds.saving import building, generator_id, save_corrector

CHUNKS = 7  # the first 5 s, before a generator drifts
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CorrectorRecipe:
    """Settings left at None take a value that suits the world's size."""

    world: str = "balls"
    variant: str | None = None
    lora: Path | None = None
    kind: Literal["light", "full"] = "light"
    """A small network trained from scratch, or an adapter on a copy of the generator, saved merged."""
    data: Path | None = None
    """Prompts, one per line. By default, built-in ones."""
    videos: int | None = None
    steps: int | None = None
    batch: int | None = None
    tuning: Protocol = TUNING
    compute: Compute = Compute()

    def train(self, out: Path) -> Path:
        """Train, or go on training, and return the corrector's folder."""
        require(
            all(n is None or n > 0 for n in (self.videos, self.steps, self.batch)),
            "videos, steps and batch must be above 0.",
        )
        world = load_world(self.world, variant=self.variant, lora=self.lora, device=self.compute.device)
        world, large = replace(world, corrector=None), world.card.needs_gpu
        prompts = [story[0] for story in read_stories(world, self.data)]
        together = 1 if large else min(64, math.ceil((self.videos or 640) / 10))
        shards = max(2, math.ceil((self.videos or (384 if large else 4096)) / together))
        config, compute = self.denoising(large), replace(self.compute, recompute=self.compute.recompute or large)

        def make(number: int) -> Shard:
            texts = [prompts[i] for i in torch.randint(len(prompts), (together,))]
            rollout = Rollout(
                world, [seed_for(self.compute.seed, number, row) for row in range(together)], decode=False
            )
            for _ in range(CHUNKS):
                rollout.step(texts)
            return {"latents": rollout.latents, "text": embed(world, texts)}

        with open_folder(out, "a corrector", compute, large) as shop:
            world.generator.to(shop.job.device).fuse()
            light = world.generator.config.light()
            start = shop.fresh("fitting", lambda: CausalWan(light)) if self.kind == "light" else world.generator
            source = {
                "generator": generator_id(world),
                "prompts": seed_for(prompts),
                "shards": shards,
                "videos": together,
            }
            job = shop.enter("rollouts", source)
            _estimate(job, make, shards, start, config)
            pieces = make_shards(job, shards, make)
            _held_out, training = (
                _bank(world, part) for part in (pieces[::10], [p for i, p in enumerate(pieces) if i % 10])
            )
            shop.note("kind", self.kind)
            network = shop.stage("fitting", train_denoiser, start, config, source=training, reverse=True)
            if rank() == 0:
                corrector = PaperCorrector(network.to(world.generator.proj_out.weight))
                pairing = pair(shop, world, corrector, self.tuning, torch.float32)
                with building(out / "corrector") as folder:
                    save_corrector(corrector, world.card, {generator_id(world): pairing}, folder)
        return out / "corrector"

    def denoising(self, large: bool) -> Denoising:
        light = self.kind == "light"
        steps, batch = ((8000, 4) if light else (2000, 1)) if large else (3000, 64)
        return Denoising(
            self.steps or steps,
            batch=self.batch or batch,
            pure_noise_share=1.0,  # R is only ever asked at the first timestep.
            context_noise=0.3,
            lora_rank=0 if light else 64,
            optimiser=Optimiser(lr=1e-3 if large else 3e-3)
            if light
            else Optimiser(lr=1e-4 if large else 3e-3, muon=False),
        )


def _bank(world: World, shards: list[Shard]) -> LatentDataset:
    latents, texts = ([row for shard in shards for row in shard[key]] for key in ("latents", "text"))
    return LatentDataset(latents, texts, world.card.sampler.chunk_frames, stride=world.card.sampler.chunk_frames)


def _estimate(job: Job, make: Callable[[int], Shard], shards: int, start: CausalWan, config: Denoising) -> None:
    """Time one piece of sampling and one batch of fitting."""
    began = time.perf_counter()
    shard = make(0)
    sampling = (time.perf_counter() - began) * shards / processes()
    bank = LatentDataset(list(shard["latents"]), list(shard["text"]))
    loss = pair_loss(replace(job, compile=False), job.trainee(start, config.lora_rank), bank, config)
    for _ in range(2):  # The first is a warm-up.
        began = time.perf_counter()
        (value := loss(0)).backward()
        value.item()
    fitting = (time.perf_counter() - began) * config.steps
    log.warning("From the start, this takes about %.0f min to sample and %.0f min to fit.", sampling / 60, fitting / 60)

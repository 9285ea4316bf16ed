"""The bidirectional teacher: trained for a small world, and Wan2.1 itself at full size."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from cycleworld_core.errors import require
from cycleworld_core.models.transformer import CausalWan, Text, Time
from cycleworld_core.training.data.clips import Source
from cycleworld_core.training.job import Job
from cycleworld_core.training.learner import Learner, Optimiser
from cycleworld_core.training.loop import fit_one
from cycleworld_core.training.stages.denoising import draw_sigma, noised
from cycleworld_core.training.stages.streams import Story
from cycleworld_core.worlds import hub
from cycleworld_core.worlds.checkpoints import read_weights, wan_network
from cycleworld_core.worlds.published import wan_config


@dataclass(frozen=True)
class Teaching:
    steps: int = 0
    batch: int = 64
    text_dropout: float = 0.1
    optimiser: Optimiser = Optimiser(lr=1e-3)


@dataclass(frozen=True)
class Faculty:
    """What distillation learns from."""

    teacher: CausalWan
    critic: CausalWan
    """The critic's starting weights."""
    stories: Sequence[Story]
    window_chunks: int
    negative: str = ""
    source: Source | None = None


def guided(
    teacher: CausalWan, x: Tensor, t: Time, sigma: Tensor | float, text: Text, negative: Text, weight: float
) -> Tensor:
    """The clean estimate with classifier-free guidance: cond + weight·(cond − uncond)."""
    conditional = teacher.denoise(x, t, sigma, text)
    return conditional + weight * (conditional - teacher.denoise(x, t, sigma, negative)) if weight else conditional


def _loss(model: CausalWan, noisy: Tensor, sigma: Tensor, embedding: Tensor, clean: Tensor) -> Tensor:
    """Squared, since only the mean of the clean latent gives the true score."""
    return F.mse_loss(model.denoise(noisy, 1000 * sigma, sigma.view(-1, 1, 1, 1, 1), model.read(embedding)), clean)


def train_teacher(job: Job, start: CausalWan, source: Source, chunks: int, config: Teaching) -> CausalWan:
    model, loss_of = job.trainee(start), job.compiled(_loss)

    def loss(step: int) -> Tensor:
        clips = source.clips(step, config.batch, chunks, steady=True)
        clean = clips.latents.flatten(1, 2).to(job.device).contiguous()
        text = clips.text[:, 0] * (torch.rand(config.batch, 1, 1) >= config.text_dropout)
        sigma = draw_sigma(clean, pure_noise_share=0)
        with job.autocast():
            return loss_of(model, noised(clean, sigma), sigma, text.to(job.device), clean)

    fit_one(job, config.steps, Learner(model, config.optimiser), loss)
    return job.result(model, start)


def load_wan(source: str) -> CausalWan:
    """The transformer of a Wan2.1 diffusers repository or folder, in bfloat16."""
    folder = (Path(source) if Path(source).is_dir() else hub.snapshot(source, ["transformer/*"])) / "transformer"
    shards = sorted(folder.glob("*.safetensors"))
    require(shards, f"{folder} holds no safetensors file. Give a Wan2.1 folder in diffusers' layout.")
    state = {key: x.bfloat16() for shard in shards for key, x in read_weights(shard).items()}
    return wan_network(state, wan_config(folder), folder)

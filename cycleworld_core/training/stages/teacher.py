"""The bidirectional teacher: trained for a small world, and Wan2.1 itself at full size."""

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
from cycleworld_core.training.settings import Count, Settings, Share, Steps
from cycleworld_core.training.stages.denoising import Pairs, draw_sigma, noised
from cycleworld_core.worlds import hub
from cycleworld_core.worlds.checkpoints import read_weights, wan_network
from cycleworld_core.worlds.published import wan_config


@dataclass(frozen=True)
class Teaching(Settings):
    steps: Steps = 0
    batch: Count = 64
    text_dropout: Share = 0.1
    optimiser: Optimiser = Optimiser(lr=1e-3)


def classifier_free(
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
        clips = source.clips(step, config.batch, chunks, steady=True).to(job.device)
        clean = clips.latents.flatten(1, 2).contiguous()
        text = clips.text[:, 0] * (torch.rand(config.batch, 1, 1, device=job.device) >= config.text_dropout)
        sigma = draw_sigma(clean, Pairs(pure_noise_share=0))
        with job.autocast():
            return loss_of(model, noised(clean, sigma), sigma, text, clean)

    fit_one(job, config.steps, Learner(model, config.optimiser), loss)
    return job.result(model, start)


def load_wan(source: str) -> CausalWan:
    """The transformer of a Wan2.1 diffusers repository or folder, mapped from disk and so shared by all processes."""
    folder = (Path(source) if Path(source).is_dir() else hub.snapshot(source, ["transformer/*"])) / "transformer"
    shards = sorted(folder.glob("*.safetensors"))
    require(shards, f"{folder} holds no safetensors file. Give a Wan2.1 folder in diffusers' layout.")
    state = {key: x for shard in shards for key, x in read_weights(shard).items()}
    return wan_network(state, wan_config(folder), folder)

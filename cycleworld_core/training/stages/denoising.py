"""The plain denoising stage: predict a chunk from its neighbour. Forward it trains G; flipped it trains R."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from einops import reduce, repeat
from torch import Tensor

from cycleworld_core.errors import require
from cycleworld_core.models.schedule import shifted
from cycleworld_core.models.transformer import CausalWan
from cycleworld_core.training.data.clips import Source
from cycleworld_core.training.job import Job
from cycleworld_core.training.learner import Learner, Optimiser
from cycleworld_core.training.loop import fit_one

HUBER = 0.05


@dataclass(frozen=True, kw_only=True)
class Pairs:
    """How a batch of chunk pairs is drawn."""

    batch: int = 128
    openings: int = 0
    """Further samples in each batch that have no context: a video's first chunk."""
    pure_noise_share: float = 0.3
    """Share of samples at the first timestep, where the context is all there is to go by."""
    context_noise: float = 0.2
    """Largest standard deviation added to the context, which in use is a network's imperfect output."""
    context_dimming: float = 0.0
    """Largest share by which a patch of the context is dimmed, so that the network learns to restore it."""

    def __post_init__(self) -> None:
        require(self.batch > 0, "batch must be 1 or more.")


@dataclass(frozen=True)
class Denoising(Pairs):
    steps: int
    lora_rank: int = 0
    """Train an adapter of this rank instead of all weights."""
    optimiser: Optimiser = Optimiser()

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.steps >= 0, "steps cannot be negative.")


def noised(clean: Tensor, sigma: Tensor) -> Tensor:
    return torch.lerp(clean, torch.randn_like(clean), sigma.view(-1, 1, 1, 1, 1))


def draw_sigma(like: Tensor, pure_noise_share: float) -> Tensor:
    """One noise level per batch row, spread as in Wan's shifted schedule."""
    u = like.new_empty(len(like)).uniform_(0.05, 1)
    return torch.where(torch.rand_like(u) < pure_noise_share, 1, shifted(u, 5.0))


def corrupt(context: Tensor, config: Pairs, patch: int) -> Tensor:
    batch, frames, _, height, width = context.shape
    severity = context.new_empty(batch, 1, 1, 1, 1).uniform_() ** 2
    ends = context.new_empty(2, batch, 1, 1, height // patch, width // patch).uniform_(-1, 0.3)
    ramp = torch.lerp(ends[0], ends[1], torch.linspace(0, 1, frames).to(ends).view(-1, 1, 1, 1))
    change = config.context_dimming * repeat(ramp, "b f 1 h w -> b f 1 (h p) (w q)", p=patch, q=patch)
    return context + severity * (change * context + config.context_noise * torch.randn_like(context))


def denoising_loss(
    model: CausalWan, context: Tensor | None, noisy: Tensor, sigma: Tensor, embedding: Tensor, clean: Tensor
) -> Tensor:
    """A pseudo-Huber loss per token: a squared one spends the network on collisions that nobody can predict."""
    text = model.read(embedding)
    past = None if context is None else model.remember(context, 0.0, text)
    start = 0 if context is None else context.shape[1]
    estimate = model.denoise(noisy, 1000 * sigma, sigma.view(-1, 1, 1, 1, 1), text, start, past)
    p = model.config.patch
    error = reduce((estimate - clean) ** 2, "b f c (h p) (w q) -> b f h w", "mean", p=p, q=p)
    return (error + HUBER**2).sqrt().mean()


def pair_loss(
    job: Job, model: CausalWan, source: Source, config: Pairs, reverse: bool = False
) -> Callable[[int], Tensor]:
    """The loss of a fresh batch, as a function of the step."""
    loss_of = job.compiled(denoising_loss)

    def term(context: Tensor | None, clean: Tensor, text: Tensor, pure_noise_share: float) -> Tensor:
        clean, text = clean.to(job.device).contiguous(), text.to(job.device).contiguous()
        sigma = draw_sigma(clean, pure_noise_share)
        if context is not None:
            context = corrupt(context.to(job.device), config, model.config.patch)
        with job.autocast():
            return loss_of(model, context, noised(clean, sigma), sigma, text, clean)

    def loss(step: int) -> Tensor:
        clips = source.clips(step, config.batch, 2)
        if reverse:  # R is given the prompt of the chunk that it predicts, as G is.
            clips = clips.flipped()
        total = term(clips.latents[:, 0], clips.latents[:, 1], clips.text[:, 1], config.pure_noise_share)
        if config.openings:
            first = source.openings(step, config.openings)
            # Openings are mostly guesswork, and at full weight their gradient would drown the physics.
            total = total + config.openings / config.batch / 2 * term(None, first.latents[:, 0], first.text[:, 0], 0.05)
        return total

    return loss


def train_denoiser(job: Job, start: CausalWan, source: Source, config: Denoising, reverse: bool = False) -> CausalWan:
    model = job.trainee(start, config.lora_rank)
    fit_one(job, config.steps, Learner(model, config.optimiser), pair_loss(job, model, source, config, reverse))
    return job.result(model, start)

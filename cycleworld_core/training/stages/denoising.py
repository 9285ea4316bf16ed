"""The plain denoising stage: predict a chunk from its neighbour. Forward it trains G; flipped it trains R."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated

import torch
from einops import reduce, repeat
from torch import Tensor

from cycleworld_core.errors import require
from cycleworld_core.models.schedule import shifted
from cycleworld_core.models.transformer import CausalWan
from cycleworld_core.training.data.clips import Clips, Source
from cycleworld_core.training.job import Job
from cycleworld_core.training.learner import Learner, Optimiser
from cycleworld_core.training.loop import fit_one
from cycleworld_core.training.settings import Count, Positive, Range, Rank, Settings, Share, Steps, Weight

OPENING_PURE_NOISE = 0.05  # An opening has no context, so pure noise teaches it little.


@dataclass(frozen=True, kw_only=True)
class Pairs(Settings):
    """How a batch of chunk pairs is drawn and scored."""

    batch: Count = 128
    openings: Annotated[int, Range(0, 10**6)] = 0
    """Further samples in each batch that have no context: a video's first chunk."""
    opening_weight: Weight = 0.5
    """Of one opening in the loss, where a pair has 1."""
    huber: Positive = 0.05
    """A token's loss is squared below this error, and linear above it."""
    noise_range: tuple[Share, Share] = (0.05, 1.0)
    """Noise levels are drawn evenly from this range, and then shifted."""
    noise_shift: Positive = 5.0
    """As in Wan's schedule: above 1 it favours high noise, and 1 changes nothing."""
    pure_noise_share: Share = 0.3
    """Share of samples at the first timestep, where the context is all there is to go by."""
    context_noise: Weight = 0.2
    """Largest standard deviation added to the context, which in use is a network's imperfect output."""
    context_dimming: Share = 0.0
    """Largest share by which a patch of the context is dimmed, so that the network learns to restore it."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.noise_range[0] <= self.noise_range[1], "noise_range must give its lower end first.")


@dataclass(frozen=True)
class Denoising(Pairs):
    steps: Steps
    lora_rank: Rank = 0
    """Train an adapter of this rank instead of all weights."""
    optimiser: Optimiser = Optimiser()


def noised(clean: Tensor, sigma: Tensor) -> Tensor:
    return torch.lerp(clean, torch.randn_like(clean), sigma.view(-1, 1, 1, 1, 1))


def draw_sigma(like: Tensor, config: Pairs) -> Tensor:
    """One noise level per batch row."""
    u = like.new_empty(len(like)).uniform_(*config.noise_range)
    return torch.where(torch.rand_like(u) < config.pure_noise_share, 1, shifted(u, config.noise_shift))


def corrupt(context: Tensor, config: Pairs, patch: int) -> Tensor:
    batch, frames, _, height, width = context.shape
    severity = context.new_empty(batch, 1, 1, 1, 1).uniform_() ** 2
    ends = context.new_empty(2, batch, 1, 1, height // patch, width // patch).uniform_(-1, 0.3)
    ramp = torch.lerp(ends[0], ends[1], torch.linspace(0, 1, frames, device=ends.device).view(-1, 1, 1, 1))
    change = config.context_dimming * repeat(ramp, "b f 1 h w -> b f 1 (h p) (w q)", p=patch, q=patch)
    return context + severity * (change * context + config.context_noise * torch.randn_like(context))


def denoising_loss(
    model: CausalWan,
    context: Tensor | None,
    noisy: Tensor,
    sigma: Tensor,
    embedding: Tensor,
    clean: Tensor,
    huber: float,
) -> Tensor:
    """A pseudo-Huber loss per token, so that what nobody can predict does not use up the network."""
    text = model.read(embedding)
    past = None if context is None else model.remember(context, 0.0, text)
    start = 0 if context is None else context.shape[1]
    estimate = model.denoise(noisy, 1000 * sigma, sigma.view(-1, 1, 1, 1, 1), text, start, past)
    p = model.config.patch
    error = reduce((estimate - clean) ** 2, "b f c (h p) (w q) -> b f h w", "mean", p=p, q=p)
    return (error + huber**2).sqrt().mean()


def pair_loss(
    job: Job, model: CausalWan, source: Source, config: Pairs, reverse: bool = False
) -> Callable[[int], Tensor]:
    """The loss of a fresh batch, as a function of the step."""
    loss_of, for_openings = job.compiled(denoising_loss), replace(config, pure_noise_share=OPENING_PURE_NOISE)

    def term(context: Tensor | None, clean: Tensor, text: Tensor, levels: Pairs) -> Tensor:
        clean, text, sigma = clean.contiguous(), text.contiguous(), draw_sigma(clean, levels)
        if context is not None:
            context = corrupt(context, config, model.config.patch)
        with job.autocast():
            return loss_of(model, context, noised(clean, sigma), sigma, text, clean, config.huber)

    def opening_term(first: Clips) -> Tensor:
        clean, text = first.latents[:, 0], first.text[:, 0]
        if first.noise is None:
            return term(None, clean, text, for_openings)
        with job.autocast():
            return loss_of(model, None, first.noise[:, 0], clean.new_ones(len(clean)), text, clean, config.huber)

    def loss(step: int) -> Tensor:
        clips = source.clips(step, config.batch, 2).to(job.device)
        if reverse:  # R is given the prompt of the chunk that it predicts, as G is.
            clips = clips.flipped()
        total = term(clips.latents[:, 0], clips.latents[:, 1], clips.text[:, 1], config)
        if config.openings:
            first = source.openings(step, config.openings).to(job.device)
            weight = config.opening_weight * config.openings / config.batch
            total = total + weight * opening_term(first)
        return total

    return loss


def train_denoiser(job: Job, start: CausalWan, source: Source, config: Denoising, reverse: bool = False) -> CausalWan:
    """Train G, or with `reverse` the paper's R."""
    model = job.trainee(start, config.lora_rank)
    fit_one(job, config.steps, Learner(model, config.optimiser), pair_loss(job, model, source, config, reverse))
    return job.result(model, start)

"""Distribution matching (Eq. 4). Random draws are arguments, so these are plain functions of tensors."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from cycleworld_core.models.schedule import shifted, sigma_at
from cycleworld_core.models.transformer import CausalWan
from cycleworld_core.training.stages.teacher import classifier_free


@dataclass(frozen=True)
class Noising:
    """Self-Forcing noises with the shift-5 table but turns flow into a clean estimate with the shift-8 one."""

    t: Tensor
    noise: Tensor
    sigma: Tensor
    sigma_of_estimate: Tensor

    @classmethod
    def of(cls, draws: Tensor, noise: Tensor) -> "Noising":
        """draws: one integer from 0 to 999 per batch row."""
        t = (1000 * shifted(draws / 1000, 5.0)).clamp(20, 980)
        return cls(t, noise, *(sigma_at(t, shift).view(-1, 1, 1, 1, 1) for shift in (5.0, 8.0)))

    @classmethod
    def random(cls, like: Tensor) -> "Noising":
        return cls.of(torch.randint(1000, (len(like),), device=like.device), torch.randn_like(like))

    def __call__(self, latents: Tensor) -> Tensor:
        return torch.lerp(latents, self.noise, self.sigma)


@dataclass(frozen=True)
class Scorers:
    teacher: CausalWan
    critic: CausalWan
    negative: Tensor
    cfg_weight: float
    """Of the teacher's classifier-free guidance, away from the `negative` embedding."""


def generator_loss(latents: Tensor, scorers: Scorers, text: Tensor, noising: Noising) -> Tensor:
    """Its gradient with respect to the latents is the critic's estimate minus the teacher's, normalised."""
    with torch.no_grad():
        teacher, critic = scorers.teacher, scorers.critic
        x, t, sigma = noising(latents), noising.t, noising.sigma_of_estimate
        negative = teacher.read(scorers.negative)
        real = classifier_free(teacher, x, t, sigma, teacher.read(text), negative, scorers.cfg_weight)
        fake = critic.denoise(x, t, sigma, critic.read(text))
        gradient = ((fake - real) / (latents - real).abs().mean((1, 2, 3, 4), keepdim=True)).nan_to_num()
    return 0.5 * F.mse_loss(latents, (latents - gradient).detach())


def critic_loss(latents: Tensor, critic: CausalWan, text: Tensor, noising: Noising) -> Tensor:
    """The critic learns to denoise the generator's samples, in the terms that it predicts."""
    estimate = critic.denoise(noising(latents), noising.t, noising.sigma_of_estimate, critic.read(text))
    weight = 1 / noising.sigma if critic.config.predicts == "flow" else 1
    return (weight * (latents - estimate)).square().mean()

"""The codec stage of `balls`.

The encoder is taught a known code, a blurred map per colour, instead of inventing one. That code is smooth
in position, which makes motion easy to learn, and clips can be coded straight from the simulator. The
decoder also meets faint and doubled spots, and must draw them as shrunken and doubled balls: it may not
hide a generator's faults.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from cycleworld_core.domains.balls.clips import STEPS_PER_POOL, simulate_pool
from cycleworld_core.domains.balls.codec import FIELD, LAYERS, MAP, PICTURES, BallCodec, to_latents
from cycleworld_core.domains.balls.drawing import BLUR, PEAK, colour_maps, render, shading
from cycleworld_core.domains.balls.simulator import RADIUS
from cycleworld_core.training.job import Job
from cycleworld_core.training.learner import Learner, Optimiser
from cycleworld_core.training.loop import fit_one
from cycleworld_core.training.settings import Count, Settings, Steps, Weight

RIM = math.exp(-0.5 * (RADIUS / BLUR) ** 2)  # a spot's height at the ball's rim, over that at its centre


@dataclass(frozen=True)
class BallCodecTraining(Settings):
    steps: Steps
    batch: Count = 12
    """Latent frames for the decoder. The encoder gets a quarter as many."""
    scenes: Count = 4096
    latent_noise: Weight = 0.3
    optimiser: Optimiser = Optimiser(lr=2e-3, weight_decay=0.02, muon=False, decay=0.9)


def encoder_loss(codec: BallCodec, position: Tensor, present: Tensor, device: str) -> Tensor:
    code = to_latents(colour_maps(position, present, MAP))
    return F.mse_loss(codec.encode(render(position, present, 4 * FIELD).to(device)), code.to(device)).sqrt()


def decoder_loss(codec: BallCodec, batch: int, noise: float, device: str) -> Tensor:
    """Each map gets a spot anywhere, sometimes faint, and now and then a second one."""
    shape = (batch, PICTURES, LAYERS)
    position = torch.empty(2, *shape, 2).uniform_(0.7 * RADIUS, 1 - 0.7 * RADIUS)
    first = torch.where(torch.rand(shape) < 0.2, torch.rand(shape) ** 2, 1 + 0.15 * torch.randn(shape))
    strength = torch.stack([first, (torch.rand(shape) < 0.05) * torch.rand(shape)])
    maps = colour_maps(position, strength, MAP).sum(0)
    maps += noise * torch.rand(*shape, 1, 1) ** 2 * torch.randn_like(maps)
    outline, brightness = codec.fields(to_latents(maps).to(device)).cpu().unbind(-3)

    # A ball is whole above 0.6 of its strength, and has shrunk to nothing at 0.3.
    spots = (
        colour_maps(
            position, torch.minimum(strength / 0.3 * RIM, RIM + (1 - RIM) * (strength / 0.3 - 1)).clamp(0, 1), FIELD
        )
        / PEAK
    )
    height, nearest = spots.max(0)
    near = torch.sigmoid(12 * (height - RIM + 0.2))
    shade = shading(position, FIELD).gather(0, nearest[None])[0].clamp(min=0)
    error = (0.03 + near) * (outline - 4 * (height - RIM)) ** 2 + near * (height > 0.5) * (brightness - shade) ** 2
    return (error.mean((-2, -1)) + 1e-5).sqrt().mean()


def train_ball_codec(job: Job, codec: BallCodec, config: BallCodecTraining) -> BallCodec:
    codec.to(job.device)

    def loss(step: int) -> Tensor:
        pool = simulate_pool(step // STEPS_PER_POOL, config.scenes, 1, False)
        scene = torch.randint(config.scenes, (math.ceil(config.batch / 4), PICTURES))
        position = pool.position[scene, 0, torch.randint_like(scene, pool.position.shape[2])]
        coding = encoder_loss(codec, position, pool.present[scene], job.device)
        return coding + decoder_loss(codec, config.batch, config.latent_noise, job.device)

    fit_one(job, config.steps, Learner(codec, config.optimiser), loss)
    return codec

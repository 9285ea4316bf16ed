"""The named recipes. Any field can be changed on the command line, or with `dataclasses.replace`."""

from dataclasses import replace

from cycleworld_core.domains.balls.clips import BallClips
from cycleworld_core.domains.balls.codec_training import BallCodecTraining
from cycleworld_core.domains.custom.recipe import CustomRecipe, PendulumRecipe
from cycleworld_core.evaluation.trials import Protocol
from cycleworld_core.training.corrector import CorrectorRecipe
from cycleworld_core.training.folder import Compute
from cycleworld_core.training.learner import Optimiser
from cycleworld_core.training.pipeline import Recipe
from cycleworld_core.training.plan import Network
from cycleworld_core.training.stages.denoising import Denoising, Pairs
from cycleworld_core.training.stages.ode import OdeRegression, OdeSampling
from cycleworld_core.training.stages.self_forcing import ADAM, SelfForcing
from cycleworld_core.training.stages.teacher import Teaching
from cycleworld_core.worlds.published import WAN

_TINY_FORCING = SelfForcing(4, batch=2, critic_updates=2, guidance=1.0, optimiser=replace(ADAM, lr=1e-4, ema=0.5))
TINY = Recipe(
    network=Network(32, 2, 64, 2),
    clips=BallClips(scenes=8, chunks=12),
    codec=BallCodecTraining(6, batch=4, scenes=8),
    generator=Denoising(6, batch=4, openings=2),
    corrector=Denoising(4, batch=4),
    teacher=Teaching(4, batch=4),
    window_chunks=2,
    ode_pairs=OdeSampling(8, batch=4, solver_steps=4, guidance=1.0),
    ode_forward=OdeRegression(4, batch=4),
    ode_reverse=OdeRegression(4, batch=4),
    dmd_forward=_TINY_FORCING,
    dmd_reverse=_TINY_FORCING,
    ccl=replace(_TINY_FORCING, windows=4, lora_rank=2, cycle_weight=0.1),
    tuning=Protocol(seeds=2, seconds=1.5, first_seed=0),
    compute=Compute(precision="float32", save_every=2),
)

BALLS = Recipe(
    codec=BallCodecTraining(20_000),
    generator=Denoising(20_000, openings=32, context_dimming=0.6),
    corrector=Denoising(1500, pure_noise_share=1.0, context_noise=1.0, optimiser=Optimiser(lr=4e-4)),
    # A teacher of this size knows less physics than G, so the cycle loss joins the denoising loss instead of DMD.
    ccl=SelfForcing(
        400,
        batch=16,
        windows=27,
        lora_rank=8,
        dmd_weight=0,
        cycle_weight=0.1,
        cycle_scale=3,
        anchor_weight=1,
        anchor=Pairs(batch=64, openings=16, context_dimming=0.6),
        optimiser=Optimiser(lr=2e-4, weight_decay=0, muon=False),
    ),
    default_variant="baseline",
    compute=Compute(compile=True),
)

_FORCING = SelfForcing(
    900,
    batch=32,
    critic_updates=3,
    guidance=0,
    optimiser=Optimiser(lr=2e-4, betas=(0.5, 0.99), weight_decay=0, decay=0, ema=0.9),
    critic_optimiser=Optimiser(lr=5e-4, betas=(0.5, 0.99), weight_decay=0, decay=0),
)
DISTILLED = Recipe(
    codec=BALLS.codec,
    teacher=Teaching(8000, optimiser=Optimiser()),
    window_chunks=2,
    ode_pairs=OdeSampling(8192, batch=128, solver_steps=16),
    ode_forward=OdeRegression(1000, batch=64, optimiser=Optimiser(lr=1e-3)),
    ode_reverse=OdeRegression(1000, batch=64, optimiser=Optimiser(lr=1e-3)),
    dmd_forward=_FORCING,
    dmd_reverse=_FORCING,
    ccl=replace(_FORCING, steps=450, windows=40, lora_rank=16, cycle_weight=0.1),
    compute=Compute(compile=True),
)

# Batches are per process: with four, CCL has the paper's batch of 4. docs/training.md gives the sources.
PAPER = Recipe(
    world="longlive",
    wan_teacher="Wan-AI/Wan2.1-T2V-14B-Diffusers",
    wan_student=WAN,
    negative="A frozen, blurry, washed-out picture with compression marks, captions, and misshapen hands and faces.",
    window_chunks=7,
    ode_pairs=OdeSampling(1500, batch=1, solver_steps=50, guidance=5.0),
    ode_reverse=OdeRegression(3000, batch=1, optimiser=replace(ADAM, betas=(0.9, 0.999))),
    dmd_reverse=SelfForcing(700),
    ccl=SelfForcing(
        3000,
        windows=12,
        lora_rank=256,
        cycle_weight=0.1,
        optimiser=replace(ADAM, lr=1e-5),
        critic_optimiser=replace(ADAM, lr=2e-6),
    ),
    baseline=False,
    compute=Compute(recompute=True, save_every=50),
)

PENDULUM = PendulumRecipe(
    name="pendulum",
    description="A frictionless pendulum, as an array of angles and their rates",
    licence="Apache-2.0",
    network=Network(64, 2, 192, 3),
    generator=Denoising(4000, batch=64, openings=16, context_noise=0.1),
    corrector=Denoising(2000, batch=64, pure_noise_share=1.0, context_noise=0.1),
)

RECIPES: dict[str, Recipe | CorrectorRecipe | CustomRecipe] = {
    "tiny": TINY,
    "balls": BALLS,
    "distilled": DISTILLED,
    "paper": PAPER,
    "corrector": CorrectorRecipe(),
    "custom": CustomRecipe(),
    "pendulum": PENDULUM,
}

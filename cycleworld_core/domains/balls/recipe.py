"""Worlds of balls: a codec, G and R on simulated clips, and then the paper's pipeline."""

import copy
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from cycleworld_core.domains.balls.clips import BallClips
from cycleworld_core.domains.balls.codec import MAP, PICTURES, BallCodec, BallCodecConfig
from cycleworld_core.domains.balls.codec_training import BallCodecTraining, train_ball_codec
from cycleworld_core.domains.balls.vocabulary import TEXT_DIM, TEXT_LEN, Lexicon, LexiconConfig
from cycleworld_core.errors import require
from cycleworld_core.evaluation.trials import Protocol
from cycleworld_core.models.corrector import PaperCorrector
from cycleworld_core.models.transformer import CausalWan
from cycleworld_core.models.world import Card, World
from cycleworld_core.training.finishing import finish
from cycleworld_core.training.folder import Compute, TrainingFolder, open_folder
from cycleworld_core.training.learner import Optimiser
from cycleworld_core.training.pipeline import PaperRecipe
from cycleworld_core.training.plan import SMALL_SAMPLER, Network
from cycleworld_core.training.stages.ccl import ANCHORED
from cycleworld_core.training.stages.denoising import Denoising, Pairs, train_denoiser
from cycleworld_core.training.stages.ode import OdeRegression, OdeSampling
from cycleworld_core.training.stages.self_forcing import ADAM, SelfForcing
from cycleworld_core.training.stages.teacher import Teaching, train_teacher
from cycleworld_core.worlds.parts import part_hash

CARD = Card(
    "balls",
    "Apache-2.0",
    "One to four elastic balls in a box, under a gravity that the prompt sets",
    (256, 256),
    sampler=SMALL_SAMPLER,
    examples=(
        "a red ball, a blue ball and a yellow ball bounce, gravity pulls down",
        "gravity pulls left",
        "no gravity",
        "gravity pulls up",
    ),
    domain="balls",
)


@dataclass(frozen=True)
class BallsRecipe(PaperRecipe):
    network: Network = Network()
    clips: BallClips = BallClips()
    codec: BallCodecTraining = BallCodecTraining(0)
    generator: Denoising = Denoising(0)
    """Without this stage, G and R start from the teacher, as in the paper."""
    corrector: Denoising = Denoising(0)
    teacher: Teaching = Teaching()

    def train(self, out: Path) -> Path:
        """Train, or go on training, and return the world's folder."""
        if self.world or self.variant:
            from_scratch = any(stage.steps for stage in (self.codec, self.generator, self.corrector, self.teacher))
            require(not from_scratch, "To tune a world, give the codec, generator, corrector and teacher 0 steps.")
            return super().train(out)
        require(
            self.codec.steps and (self.generator.steps or self.ode_forward.steps),
            "A new world needs codec steps, and generator or ode_forward steps.",
        )
        require(not (self.wan_teacher or self.wan_student), "A new world of balls trains its own teacher, not Wan.")
        require(self.window_chunks <= self.clips.chunks, "window_chunks cannot be more than clips.chunks.")
        with open_folder(out, "a world of balls", self.compute) as folder:
            world = self._untrained(folder)
            self.check(world, self.clips, self.teacher.steps > 0, self.generator.steps + self.corrector.steps > 0)
            world = self._pretrain(folder, world)
            supervision = self.supervision(folder, world, self.clips)
            teacher = folder.stage(
                "teacher", train_teacher, world.generator, self.teacher, source=self.clips, chunks=self.window_chunks
            )
            world = world if self.generator.steps else replace(world, generator=teacher)
            world, variants = self.distil(folder, world, replace(supervision, teacher=teacher))
            return finish(folder, world, self.tuning, variants, guidance=self.default_guidance)

    def _untrained(self, folder: TrainingFolder) -> World:
        config, card = self.network.config(PICTURES, MAP, 4, TEXT_DIM, TEXT_LEN), CARD
        if not self.generator.steps:  # A distilled G knows only the timesteps of its trajectories.
            card = replace(card, sampler=replace(card.sampler, opening_timesteps=None))
        codec = folder.fresh("codec", lambda: BallCodec(BallCodecConfig()))
        return World(card, Lexicon(LexiconConfig()), folder.fresh("generator", lambda: CausalWan(config)), codec)

    def _pretrain(self, folder: TrainingFolder, world: World) -> World:
        codec = folder.stage("codec", train_ball_codec, world.codec, self.codec)
        card = replace(world.card, space=f"balls-{part_hash(folder.path / 'codec' / 'result')[:12]}")
        folder.note("network", self.network)
        folder.note("clips", self.clips)
        g = folder.stage("generator", train_denoiser, world.generator, self.generator, source=self.clips)
        world = replace(world, card=card, generator=g, codec=codec)
        folder.sample("generator", world)
        r = folder.stage("corrector", train_denoiser, mirrored(g), self.corrector, source=self.clips, reverse=True)
        return replace(world, corrector=PaperCorrector(r)) if self.generator.steps or self.corrector.steps else world


@torch.no_grad()
def mirrored(generator: CausalWan) -> CausalWan:
    """R's start. The balls' physics is reversible, so G with each frame's pictures reversed is nearly R."""
    network = copy.deepcopy(generator)
    network.patch_embedding.weight.copy_(network.patch_embedding.weight.flip(1))
    for p in network.proj_out.parameters():
        p.copy_(p.unflatten(0, (-1, PICTURES)).flip(1).flatten(0, 1))
    return network


_TINY_FORCING = SelfForcing(4, batch=2, critic_updates=2, cfg_weight=1.0, optimiser=replace(ADAM, lr=1e-4, ema=0.5))
TINY = BallsRecipe(
    network=Network(32, 2, 64, 2),
    clips=BallClips(scenes=8, chunks=12),
    codec=BallCodecTraining(6, batch=4, scenes=8),
    generator=Denoising(6, batch=4, openings=2),
    corrector=Denoising(4, batch=4),
    teacher=Teaching(4, batch=4),
    window_chunks=2,
    ode_pairs=OdeSampling(8, batch=4, solver_steps=4, cfg_weight=1.0),
    ode_forward=OdeRegression(4, batch=4),
    ode_reverse=OdeRegression(4, batch=4),
    dmd_forward=_TINY_FORCING,
    dmd_reverse=_TINY_FORCING,
    ccl=replace(_TINY_FORCING, windows=4, lora_rank=2, cycle_weight=0.1),
    tuning=Protocol(seeds=2, seconds=1.5, first_seed=0),
    compute=Compute(precision="float32", save_every=2),
)

# A squared loss would spend the network on collisions that nobody can predict. Openings are mostly guesswork, and at
# full weight their gradient would drown the physics.
BALLS = BallsRecipe(
    codec=BallCodecTraining(20_000),
    generator=Denoising(20_000, openings=32, context_dimming=0.6, huber=0.05, opening_weight=0.5),
    corrector=Denoising(1500, pure_noise_share=1.0, context_noise=1.0, huber=0.05, optimiser=Optimiser(lr=4e-4)),
    # A teacher of this size knows less physics than G, so there is none.
    ccl=replace(ANCHORED, cycle_scale=3, anchor=Pairs(batch=64, openings=16, context_dimming=0.6)),
    default_variant="baseline",
    compute=Compute(compile=True),
)

_FORCING = SelfForcing(
    900,
    batch=32,
    critic_updates=3,
    cfg_weight=0,
    optimiser=Optimiser(lr=2e-4, betas=(0.5, 0.99), weight_decay=0, decay=0, ema=0.9),
    critic_optimiser=Optimiser(lr=5e-4, betas=(0.5, 0.99), weight_decay=0, decay=0),
)
DISTILLED = BallsRecipe(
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

RECIPES = {"tiny": TINY, "balls": BALLS, "distilled": DISTILLED}

"""`islands`: G and both kinds of corrector on simulated flights, and then CCL."""

import copy
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from cycleworld_core.domains.islands.clips import FlightClips
from cycleworld_core.domains.islands.codec import PICTURES, MapCodec, MapCodecConfig
from cycleworld_core.domains.islands.simulator import FIELDS, SIDE
from cycleworld_core.domains.islands.vocabulary import HEADING_DIM, TEXT_DIM, FlightPrompts, FlightPromptsConfig
from cycleworld_core.evaluation.trials import Protocol
from cycleworld_core.models.corrector import LocalCorrector, PaperCorrector
from cycleworld_core.models.local import LocalConfig, LocalNetwork
from cycleworld_core.models.transformer import CausalWan
from cycleworld_core.models.world import Card, World
from cycleworld_core.training.finishing import finish
from cycleworld_core.training.folder import Compute, TrainingFolder, open_folder
from cycleworld_core.training.learner import Optimiser
from cycleworld_core.training.plan import SMALL_SAMPLER, Network
from cycleworld_core.training.settings import Count, Settings
from cycleworld_core.training.stages.ccl import ANCHORED, train_ccl
from cycleworld_core.training.stages.denoising import Denoising, Pairs, train_denoiser
from cycleworld_core.training.stages.local import EXACT, LocalFitting, train_local
from cycleworld_core.training.stages.self_forcing import SelfForcing, Supervision

PATCH = 4  # A token is a place: this many cells square, in four pictures.
CARD = Card(
    "islands",
    "Apache-2.0",
    "A flight over a small planet, whose whole map is in view",
    (384, 384),
    sampler=replace(SMALL_SAMPLER, opening_timesteps=(1000.0,)),
    examples=("fly east over islands", "fly north", "fly west", "fly south"),
    space="islands",
    domain="islands",
)
LOCAL = LocalConfig(PICTURES * FIELDS, PICTURES, HEADING_DIM, depth=0, periodic=(SIDE, SIDE))
PAIRS = Pairs(batch=12, openings=4, huber=0.02, context_noise=0.3)


@dataclass(frozen=True)
class IslandsRecipe(Settings):
    network: Network = Network(96, 4, 192, 3)
    generator: Denoising = Denoising(
        8000, batch=24, openings=8, huber=0.02, context_noise=0.3, optimiser=Optimiser(lr=4e-3)
    )
    local: LocalFitting = LocalFitting(2000, batch=8, lag_decay=2, optimiser=replace(EXACT, lr=5e-3))
    corrector: Denoising = Denoising(
        100, batch=12, huber=0.02, pure_noise_share=1.0, context_noise=0.05, optimiser=Optimiser(lr=3e-4)
    )
    """The paper's R, which is stored under the name `paper`."""
    ccl: SelfForcing = replace(
        ANCHORED,
        steps=200,
        batch=8,
        windows=24,
        lora_rank=0,
        cycle_scale=1000,
        anchor=PAIRS,
        optimiser=Optimiser(lr=2e-4),
    )
    window_chunks: Count = 1
    """Chunks that one CCL update generates."""
    tuning: Protocol = Protocol(seeds=5, seconds=15, first_seed=0)
    compute: Compute = Compute()

    def train(self, out: Path) -> Path:
        """Train, or go on training, and return the world's folder."""
        with open_folder(out, "a world of islands", self.compute) as folder:
            clips, world = FlightClips(folder.job.device), self.untrained(folder)
            self.ccl.check(world, clips, has_teacher=False, has_corrector=True)
            local = folder.stage(
                "local", train_local, LocalNetwork(LOCAL), self.local, source=replace(clips, detail=0.3)
            )
            g = folder.stage("generator", train_denoiser, world.generator, self.generator, source=clips)
            world = replace(world, generator=g, corrector=LocalCorrector(local))
            folder.sample("generator", world)
            r = folder.stage("corrector", train_denoiser, mirrored(g), self.corrector, source=clips, reverse=True)
            world, variants = train_ccl(folder, world, self.ccl, self.supervision(world, clips), default="baseline")
            return finish(folder, world, self.tuning, variants, {"paper": PaperCorrector(r)})

    def supervision(self, world: World, clips: FlightClips) -> Supervision:
        return Supervision([(prompt,) for prompt in world.domain.prompts(world)], clips, self.window_chunks)

    def untrained(self, folder: TrainingFolder) -> World:
        folder.note("network", self.network)
        config = self.network.config(PICTURES * FIELDS, PATCH, (SIDE // PATCH) ** 2, TEXT_DIM, text_len=1)
        generator = folder.fresh("generator", lambda: CausalWan(config))
        return World(CARD, FlightPrompts(FlightPromptsConfig()), generator, MapCodec(MapCodecConfig()))


@torch.no_grad()
def mirrored(generator: CausalWan) -> CausalWan:
    """The paper's R starts as G with time reversed: each frame's pictures in the other order, and the opposite way."""
    network = copy.deepcopy(generator)
    embedding = network.patch_embedding.weight
    embedding.copy_(embedding.unflatten(1, (PICTURES, FIELDS)).flip(1).flatten(1, 2))
    for p in network.proj_out.parameters():
        p.copy_(p.unflatten(0, (-1, PICTURES, FIELDS)).flip(1).flatten(0, 2))
    network.condition_embedder.text_embedder.linear_1.weight[:, :HEADING_DIM] *= -1
    return network


RECIPES = {"islands": IslandsRecipe()}

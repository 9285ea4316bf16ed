"""The pendulum: G and R on simulated swings."""

from dataclasses import dataclass, replace
from pathlib import Path

from cycleworld_core.domains.pendulum.domain import DOMAIN, SPACE_OF_0_1_0
from cycleworld_core.domains.pendulum.simulator import training_swings
from cycleworld_core.evaluation.trials import Protocol
from cycleworld_core.evaluation.tuning import TUNING
from cycleworld_core.models.corrector import PaperCorrector
from cycleworld_core.models.plain_codecs import StateCodec, StateCodecConfig
from cycleworld_core.models.transformer import CausalWan
from cycleworld_core.models.vocabulary import TEXT_LEN, Vocabulary, VocabularyConfig
from cycleworld_core.models.world import Card, World
from cycleworld_core.training.finishing import finish
from cycleworld_core.training.folder import Compute, open_folder
from cycleworld_core.training.plan import SMALL_SAMPLER, Network
from cycleworld_core.training.stages.ccl import ANCHORED, train_ccl
from cycleworld_core.training.stages.denoising import Denoising, Pairs, train_denoiser
from cycleworld_core.training.stages.self_forcing import SelfForcing, Supervision


@dataclass(frozen=True)
class PendulumRecipe:
    name: str = "pendulum"
    description: str = "A frictionless pendulum, as an array of angles and their rates"
    licence: str = "Apache-2.0"
    network: Network = Network(64, 2, 192, 3)
    generator: Denoising = Denoising(4000, batch=64, openings=16, context_noise=0.1)
    corrector: Denoising = Denoising(2000, batch=64, pure_noise_share=1.0, context_noise=0.1)
    ccl: SelfForcing = replace(ANCHORED, steps=0, anchor=Pairs(batch=64, openings=16, context_noise=0.1))
    tuning: Protocol = TUNING
    compute: Compute = Compute()

    def train(self, out: Path) -> Path:
        """Train, or go on training, and return the world's folder."""
        rows = training_swings().reshape(-1, 2)
        codec = StateCodec(StateCodecConfig(tuple(rows.mean(0).tolist()), tuple(rows.std(0).tolist())))
        encoder = Vocabulary(VocabularyConfig())
        config = self.network.config(codec.latent_shape((2, 1))[0], 1, 1, encoder.text_dim, TEXT_LEN)
        card = Card(self.name, self.licence, self.description, (2, 1), sampler=SMALL_SAMPLER, examples=("go",))
        card = replace(card, space=SPACE_OF_0_1_0, domain="pendulum")

        with open_folder(out, "a world from data", self.compute) as folder:
            folder.note("data", card.space)
            folder.note("network", self.network)
            world = World(card, encoder, folder.fresh("generator", lambda: CausalWan(config)), codec)
            clips = DOMAIN.clips(world)
            self.ccl.check(world, clips, has_teacher=False, has_corrector=True)
            g = folder.stage("generator", train_denoiser, world.generator, self.generator, source=clips)
            r = folder.stage("corrector", train_denoiser, g, self.corrector, source=clips, reverse=True)
            world = replace(world, generator=g, corrector=PaperCorrector(r))
            world, variants = train_ccl(folder, world, self.ccl, Supervision([card.examples], clips))
            return finish(folder, world, self.tuning, variants)


RECIPES = {"pendulum": PendulumRecipe()}

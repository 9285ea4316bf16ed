"""A world from users' own data (the paper's Appendix L)."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

from torch import Tensor

from cycleworld_core.domains.custom.datasets import Dataset, array_dataset, read_dataset
from cycleworld_core.domains.pendulum import simulator as pendulum
from cycleworld_core.errors import require
from cycleworld_core.evaluation.trials import Protocol
from cycleworld_core.evaluation.tuning import TUNING
from cycleworld_core.models.codec import Size, VideoCodec
from cycleworld_core.models.corrector import PaperCorrector
from cycleworld_core.models.transformer import CausalWan
from cycleworld_core.models.vocabulary import TEXT_LEN, Vocabulary, VocabularyConfig
from cycleworld_core.models.world import Card, World
from cycleworld_core.randomness import seed_for
from cycleworld_core.training.data.clips import Bank
from cycleworld_core.training.folder import Compute, open_workshop
from cycleworld_core.training.pipeline import BALLS
from cycleworld_core.training.plan import Network
from cycleworld_core.training.stages.denoising import Denoising, train_denoiser

PAIR = 6  # latent frames


@dataclass(frozen=True)
class CustomRecipe:
    data: Path | None = None
    """A folder of videos, or arrays of states as .npy, .npz or CSV. A .txt of the same name is a caption."""
    size: Size | None = None
    """Width and height to crop and scale videos to. By default the longer side becomes 96."""
    name: str = "custom"
    description: str = ""
    licence: str = "that of its training data"
    network: Network = Network(128, 4, 384, 4)
    generator: Denoising = Denoising(4000, batch=32, openings=8, context_noise=0.1)
    corrector: Denoising = Denoising(2000, batch=32, pure_noise_share=1.0, context_noise=0.1)
    tuning: Protocol = TUNING
    compute: Compute = Compute()

    domain: ClassVar[str] = "custom"

    def dataset(self) -> Dataset:
        require(self.data, "Give the data to learn from: --data PATH.")
        return read_dataset(Path(str(self.data)), self.size)

    def train(self, out: Path) -> Path:
        """Train, or go on training, and return the world's folder."""
        data = self.dataset()
        encoder, space = (
            Vocabulary(VocabularyConfig.of(data.captions)),
            f"custom-{seed_for(data.identity, data.size):x}",
        )
        channels, height, width = data.codec.latent_shape(data.size)
        patch = 2 if isinstance(data.codec, VideoCodec) else 1
        config = self.network.config(channels, patch, height * width // patch**2, encoder.text_dim, TEXT_LEN)
        training, _held_out = _split(data, [encoder.embed(caption) for caption in data.captions])
        examples = tuple(dict.fromkeys(c for c in data.captions if len(encoder.embed(c)) > 1))[:64] or ("go",)
        card = Card(
            self.name,
            self.licence,
            self.description,
            data.size,
            sampler=BALLS.sampler,
            examples=examples,
            space=space,
            domain=self.domain,
        )

        with open_workshop(out, "a world from data", self.compute, needs_gpu=False) as shop:
            shop.note("data", space)
            shop.note("network", self.network)
            g = shop.fresh("generator", lambda: CausalWan(config))
            g = shop.stage("generator", self.generator, g, lambda job: train_denoiser(job, g, training, self.generator))
            world = World(card, encoder, g, data.codec)
            shop.sample("generator", world)
            r = shop.stage(
                "corrector", self.corrector, g, lambda job: train_denoiser(job, g, training, self.corrector, True)
            )
            return shop.finish(replace(world, corrector=PaperCorrector(r)), self.tuning)


@dataclass(frozen=True)
class PendulumRecipe(CustomRecipe):
    domain = "pendulum"

    def dataset(self) -> Dataset:
        require(self.data is None, "The pendulum is simulated. For your own data, use the recipe `custom`.")
        return array_dataset(list(pendulum.swings(2000, 120, seed=0)), [""] * 2000, "pendulum")


def _split(data: Dataset, texts: list[Tensor]) -> tuple[Bank, Bank]:
    """Hold out every tenth video. Of fewer than ten, hold out the end of each that is long enough."""
    videos = list(zip(data.latents, texts, strict=True))
    if len(videos) >= 10:
        parts = [v for i, v in enumerate(videos) if i % 10], videos[::10]
    else:
        cuts = [len(x) - max(PAIR, len(x) // 10) if len(x) >= 2 * PAIR else len(x) for x, _ in videos]
        pieces = [((x[:cut], text), (x[cut:], text)) for (x, text), cut in zip(videos, cuts, strict=True)]
        parts = [head for head, _ in pieces], [tail for _, tail in pieces if len(tail[0])]
    require(parts[1], "There is too little data to hold any out. Give ten clips, or one of 48 pictures or states.")
    training, held_out = (Bank([x for x, _ in part], [text for _, text in part]) for part in parts)
    return training, held_out

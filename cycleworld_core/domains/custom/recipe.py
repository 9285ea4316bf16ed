"""A world from users' own data (the paper's Appendix L)."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from cycleworld_core.domains.custom.codecs import unfitted_codec
from cycleworld_core.domains.custom.corrector import StepFitting, train_steps
from cycleworld_core.domains.custom.datasets import Dataset, read_dataset
from cycleworld_core.domains.custom.footage import Footage
from cycleworld_core.domains.custom.preparing import prepare
from cycleworld_core.domains.custom.store import ENCODED, Store
from cycleworld_core.domains.custom.summary import summarise
from cycleworld_core.domains.custom.truth import read_index
from cycleworld_core.errors import require
from cycleworld_core.evaluation.trials import Protocol
from cycleworld_core.evaluation.tuning import TUNING
from cycleworld_core.io.files import read_json
from cycleworld_core.io.states import Columns
from cycleworld_core.models.codec import Codec, Size
from cycleworld_core.models.corrector import Corrector, LocalCorrector, PaperCorrector, TrajectoryCorrector
from cycleworld_core.models.local import LocalNetwork
from cycleworld_core.models.trajectory import TrajectoryNetwork
from cycleworld_core.models.transformer import CausalWan, TransformerConfig
from cycleworld_core.models.vocabulary import TEXT_LEN, Vocabulary, VocabularyConfig
from cycleworld_core.models.world import Card, World
from cycleworld_core.processes import rank, together
from cycleworld_core.randomness import seed_for
from cycleworld_core.training.finishing import finish
from cycleworld_core.training.folder import SETTINGS, Compute, TrainingFolder, open_folder
from cycleworld_core.training.plan import SMALL_SAMPLER, Network
from cycleworld_core.training.settings import Range, Settings
from cycleworld_core.training.stages.ccl import ANCHORED, train_ccl
from cycleworld_core.training.stages.denoising import Denoising, Pairs, train_denoiser
from cycleworld_core.training.stages.self_forcing import SelfForcing, Supervision
from cycleworld_core.training.stages.trajectory import TrajectoryFitting, train_trajectory
from cycleworld_core.worlds.loading import load_world
from cycleworld_core.worlds.parts import load_part, save_part


@dataclass(frozen=True)
class CustomRecipe(Settings):
    data: Path | None = None
    """A folder of videos, a LeRobot data set, or states as .npy, .npz, CSV or Parquet."""
    size: Size | None = None
    """Width and height to crop and scale videos to. By default the longer side becomes 96."""
    codec: str | None = None
    """For pictures: a number of components per block (64), whole:N per picture, taehv, wan, or a VAE's Hub name."""
    columns: tuple[str, ...] = ()
    """The columns, array or camera to learn. By default, all columns but times, episodes and actions."""
    actions: tuple[str, ...] = ()
    """The columns or array that hold the actions. By default, those whose name begins with `action`."""
    fps: Annotated[float, Range(1, 240)] | None = None
    """Pictures or states a second. By default 16, or the own rate of videos with actions."""
    held_out: Annotated[float, Range(0.001, 0.5)] = 0.2
    """Share of the data that is not trained on: half for tuning the guidance, and half for the report."""
    name: str = "custom"
    description: str = ""
    licence: str = "that of its training data"
    network: Network = Network(128, 4, 384, 4)
    generator: Denoising = Denoising(4000, batch=32, openings=8, context_noise=0.1)
    corrector: StepFitting = StepFitting(4000)
    """The local corrector."""
    paper_corrector: Denoising = Denoising(0, batch=32, pure_noise_share=1.0, context_noise=0.1)
    """The paper's corrector, which the world keeps under the name `paper`. 2000 steps are usual."""
    trajectory_corrector: TrajectoryFitting = TrajectoryFitting(0)
    """For states or whole:N. With steps, of which 20000 are usual, it becomes the world's default corrector."""
    ccl: SelfForcing = replace(
        ANCHORED, steps=0, windows=4, true_start=True, anchor=Pairs(batch=32, openings=8, context_noise=0.1)
    )
    """With steps, the world gets the variants ccl, baseline (its twin at λ = 0) and untuned."""
    tuning: Protocol = TUNING
    compute: Compute = Compute()

    def train(self, out: Path) -> Path:
        """Train, or go on training, and return the world's folder."""
        require(self.data, "Give the data to learn from: --data PATH.")
        require(self.tuning.tuning, "tuning.first_seed must lie below 1,000,000, where the reported videos begin.")
        data = read_dataset(Path(str(self.data)), self.size, Columns(self.columns, self.actions), self.fps)
        begun = _settings(Path(out), "generator")
        old = bool(begun) and "held_out" not in begun
        recipe = self._as_in_0_1_0(Path(out), data) if old else self
        codec = unfitted_codec(recipe.codec, data)
        with open_folder(out, "a world from data", self.compute) as folder:
            data.announce()
            world, clips = recipe._untrained(folder, data, codec, old)
            path = recipe._train(folder, world, clips)
            if rank() == 0:
                summarise(load_world(path, device=folder.job.device), self.tuning, folder.path)
            return path

    def _untrained(self, folder: TrainingFolder, data: Dataset, codec: Codec, old: bool) -> tuple[World, Footage]:
        files, columns = data.hashes(), Columns(self.columns, self.actions)
        reading = () if old else (self.codec, columns, data.fps, self.held_out)
        space = f"custom-{seed_for(files, data.size, *reading):x}"
        before = _settings(folder.path, "generator").get("data", space)
        require(
            before == space,
            f"The data, or the way to read it, has changed since {folder.path} was begun: data was {before} and is "
            f"now {space}. Restore it, or train into a new folder.",
        )
        folder.note("data", space)
        folder.note("network", self.network)
        if not old:
            folder.note("held_out", self.held_out)

        captions = [episode.caption for episode in data.episodes]
        encoder = Vocabulary(VocabularyConfig.of(captions, characters=not old))
        examples = tuple(dict.fromkeys(caption for caption in captions if encoder.known(caption)))[:64] or ("go",)
        card = Card(self.name, self.licence, self.description, data.size, data.fps, SMALL_SAMPLER, examples)
        card = replace(card, space=space, domain="custom", actions=data.actions)

        place, every = folder.path / ENCODED / space, round(1 / self.held_out)
        if rank() == 0 and not read_index(place):
            if old and (finished := folder.path / "world" / "codec").is_dir():
                save_part(load_part(finished, type(codec)), place / "codec")
            hashes = [digest for digest, _ in files]
            prepare(Store(place, card, codec), data, columns, hashes, every, old, folder.job.device)
        together()
        codec, index = load_part(place / "codec", type(codec)), read_index(place)
        assert index
        generator = folder.fresh("generator", lambda: CausalWan(self._transformer(card, codec, encoder)))
        clips = Footage(Store(place, card, codec), index.split.training, index.captions, encoder)
        return World(card, encoder, generator, codec), clips

    def _transformer(self, card: Card, codec: Codec, encoder: Vocabulary) -> TransformerConfig:
        channels, height, width = codec.latent_shape(card.size)
        patch = 1 if height == width == 1 else 2
        positions = 0 if codec.size_step else height * width // patch**2
        if not card.actions:
            return self.network.config(channels, patch, positions, encoder.text_dim, TEXT_LEN)
        columns = card.sampler.chunk_frames * codec.pictures_per_frame * card.actions.width
        rows = min(TEXT_LEN, encoder.text_dim)  # Rows of padding would draw attention away from the actions.
        return self.network.config(channels, patch, positions, encoder.text_dim + columns, rows)

    def _train(self, folder: TrainingFolder, world: World, clips: Footage) -> Path:
        fitting = self.trajectory_corrector
        self.ccl.check(world, clips, False, bool(self.corrector.steps or self.paper_corrector.steps or fitting.steps))
        trajectory = fitting.network(world) if fitting.steps else None
        local = folder.fresh("local", lambda: LocalNetwork(self.corrector.network(world)))
        g = folder.stage("generator", train_denoiser, world.generator, self.generator, source=clips)
        world = replace(world, generator=g)
        folder.sample("generator", world)

        correctors: list[Corrector] = []
        if self.corrector.steps:
            correctors.append(LocalCorrector(folder.stage("local", train_steps, local, self.corrector, source=clips)))
        if self.paper_corrector.steps:
            r = folder.stage("corrector", train_denoiser, g, self.paper_corrector, source=clips, reverse=True)
            correctors.append(PaperCorrector(r))
        if trajectory:
            start = folder.fresh("trajectory", lambda: TrajectoryNetwork(trajectory))
            network = folder.stage("trajectory", train_trajectory, start, fitting, source=clips)
            correctors.insert(0, TrajectoryCorrector(network))
        world = replace(world, corrector=correctors[0] if correctors else None)
        stories = [(prompt,) for prompt in world.card.examples]
        world, variants = train_ccl(folder, world, self.ccl, Supervision(stories, clips))
        return finish(folder, world, self.tuning, variants, {each.kind: each for each in correctors[1:]})

    def _as_in_0_1_0(self, out: Path, data: Dataset) -> "CustomRecipe":
        """A folder of that release keeps its codec and its split, and the paper's corrector if it has begun one."""
        require(
            data.found.whole and not (data.actions or self.codec or self.fps),
            f"{out} was begun by release 0.1.0, which had one codec and took every column and array for states. "
            "Use a new folder. To go on instead, leave --codec and --fps out, and name all columns in --columns.",
        )
        recipe = replace(self, codec="16" if data.has_pictures else None, held_out=0.1)
        if begun := _settings(out, "corrector"):
            paper = replace(self.paper_corrector, steps=begun["corrector.steps"], batch=begun["corrector.batch"])
            return replace(recipe, corrector=replace(self.corrector, steps=0), paper_corrector=paper)
        return recipe


def _settings(out: Path, stage: str) -> dict[str, Any]:
    """Those that a stage was begun with."""
    return read_json(out / stage / SETTINGS) if (out / stage / SETTINGS).exists() else {}


RECIPES = {"custom": CustomRecipe()}

"""The paper's training pipeline (section 3.2 and Appendix D). A stage without steps is skipped."""

import copy
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal, cast

import torch

from cycleworld_core.cycle.guidance import Guidance
from cycleworld_core.errors import require
from cycleworld_core.evaluation.trials import has_physics
from cycleworld_core.models.ball_codec import MAP, PICTURES, BallCodec, BallCodecConfig
from cycleworld_core.models.corrector import Corrector
from cycleworld_core.models.lexicon import TEXT_DIM, TEXT_LEN, Lexicon, LexiconConfig
from cycleworld_core.models.schedule import Sampler, shifted
from cycleworld_core.models.transformer import CausalWan, TransformerConfig
from cycleworld_core.models.world import Card, World
from cycleworld_core.randomness import seed_for
from cycleworld_core.training import ode
from cycleworld_core.training.ball_clips import BallClips
from cycleworld_core.training.ball_codec import BallCodecTraining, train_ball_codec
from cycleworld_core.training.denoising import Denoising, train_denoiser
from cycleworld_core.training.job import Job
from cycleworld_core.training.prompts import read_stories
from cycleworld_core.training.self_forcing import SelfForcing, train_self_forcing
from cycleworld_core.training.streams import Story
from cycleworld_core.training.teacher import Faculty, Teaching, load_wan, train_teacher
from cycleworld_core.training.workshop import Compute, Workshop, open_workshop
from cycleworld_core.worlds import catalogue
from cycleworld_core.worlds.devices import choose_dtype
from cycleworld_core.worlds.loading import load_world
from cycleworld_core.worlds.parts import load_part, part_hash

BALLS = Card(
    "balls",
    "Apache-2.0",
    "One to four elastic balls in a box, under a gravity that the prompt sets",
    (256, 256),
    sampler=Sampler(
        opening_timesteps=tuple(round(t, 1) for t in (1000 * shifted(torch.linspace(1, 0.1, 12), 5.0)).tolist()),
        context_frames=6,
        sink_frames=0,
        fresh_context=True,
    ),
    examples=(
        "a red ball, a blue ball and a yellow ball bounce, gravity pulls down",
        "gravity pulls left",
        "no gravity",
        "gravity pulls up",
    ),
)


@dataclass(frozen=True)
class Network:
    dim: int = 128
    num_heads: int = 4
    ffn_dim: int = 512
    num_layers: int = 5

    def config(self, channels: int, patch: int, tokens: int, text_dim: int, text_len: int) -> TransformerConfig:
        require(
            min(vars(self).values()) > 0 and self.dim % (2 * self.num_heads) == 0 and self.dim >= 6 * self.num_heads,
            "The network's sizes must be above 0, and each head's share of dim even and at least 6.",
        )
        sizes = {"channels": channels, "patch": patch, "text_dim": text_dim, "text_len": text_len}
        return TransformerConfig(**vars(self), **sizes, freq_dim=64, predicts="clean", learned_positions=tokens)


@dataclass(frozen=True)
class Recipe:
    world: str | None = None
    """The world to tune. With none, a world of balls is made from scratch."""
    variant: str | None = None
    """Which of that world's generators to tune."""
    data: Path | None = None
    """Prompts for ODE sampling and self-forcing, one per line. By default, built-in ones."""
    network: Network = Network()
    clips: BallClips = BallClips()
    codec: BallCodecTraining = BallCodecTraining(0)
    generator: Denoising = Denoising(0)
    """Without this stage, G and R start from the teacher, as in the paper."""
    corrector: Denoising = Denoising(0)
    teacher: Teaching = Teaching()
    wan_teacher: str | None = None
    """A Wan2.1 diffusers repository or folder to take as the teacher."""
    wan_student: str | None = None
    """One that the critic and R start from."""
    negative: str = ""
    """The prompt that classifier-free guidance steers away from."""
    window_chunks: int = 3
    """What the teacher sees at once."""
    ode_pairs: ode.OdeSampling = ode.OdeSampling()
    ode_forward: ode.OdeRegression = ode.OdeRegression()
    ode_reverse: ode.OdeRegression = ode.OdeRegression()
    dmd_forward: SelfForcing = SelfForcing()
    dmd_reverse: SelfForcing = SelfForcing()
    ccl: SelfForcing = SelfForcing()
    baseline: bool = True
    """Also run the CCL stage at λ = 0, for the variant `baseline`."""
    sweep: tuple[float, ...] = ()
    """Further values of λ, each for a variant `ccl-λ`."""
    default_variant: Literal["ccl", "baseline", "untuned"] = "ccl"
    default_guidance: Guidance | None = None
    compute: Compute = Compute()

    def train(self, out: Path) -> Path:
        """Train, or go on training, and return the world's folder."""
        self._check()
        making = "a tuned world" if self.world else "a world of balls"
        with open_workshop(out, making, self.compute, needs_gpu=bool(self.wan_teacher)) as shop:
            world = self._tuned_world(shop) if self.world else self._untrained_world(shop)
            self._check_against(world)
            stories = read_stories(world, self.data)
            require(len(stories) > 1 or not self._distilling, "Self-forcing needs two different prompts or more.")
            world = world if self.world else self._pretrain(shop, world)
            world, variants = self._distil(shop, world, stories) if self._distilling else (world, {})
            return shop.finish(world, lambda _: self.default_guidance, variants)

    @property
    def _forcing(self) -> list[SelfForcing]:
        return [stage for stage in (self.dmd_forward, self.dmd_reverse, self.ccl) if stage.steps]

    @property
    def _regressing(self) -> bool:
        return bool(self.ode_forward.steps or self.ode_reverse.steps)

    @property
    def _distilling(self) -> bool:
        return bool(self._regressing or self._forcing)

    @property
    def _distilling_r(self) -> bool:
        return bool(self.ode_reverse.steps or self.dmd_reverse.steps)

    def _check(self) -> None:
        """Refuse at the start what a later stage would stumble over."""
        pretraining = self.codec.steps or self.generator.steps or self.corrector.steps or self.teacher.steps
        taught = self._regressing or any(stage.dmd_weight for stage in self._forcing)
        require(
            self.world or (self.codec.steps and (self.generator.steps or self.ode_forward.steps)),
            "A new world needs codec steps, and generator or ode_forward steps.",
        )
        require(
            not (self.world and pretraining),
            "The codec, generator, corrector and teacher stages train on simulated balls, and cannot tune a world.",
        )
        require(
            self.wan_teacher or self.teacher.steps or not taught,
            f"The ODE and DMD losses need a teacher. {'Name a' if self.world else 'Set teacher.steps, or name a'} "
            "wan_teacher.",
        )
        require(
            self.ode_pairs.pairs > 0 or self.ode_pairs.causvid or not self._regressing,
            "The ODE stages need ode_pairs.pairs above 0, or ode_pairs.causvid.",
        )
        require(not self.wan_teacher or self.data, "This recipe needs prompts: pass --data FILE, with one per line.")
        require(self.data is None or self.data.is_file(), f"There is no file {self.data}.")
        require(self.window_chunks > 0, "window_chunks must be 1 or more.")
        require(self.baseline or self.default_variant != "baseline", "The default variant is not being trained.")
        require(all(x > 0 and self.ccl.steps for x in self.sweep), "sweep needs values above 0, and ccl.steps.")
        require(
            not (self.dmd_forward.alternate or self.dmd_reverse.alternate or (self.ccl.alternate and self.sweep)),
            "A world keeps one corrector, so only the ccl stage can alternate, and not in a sweep.",
        )

    def _check_against(self, world: World) -> None:
        require(
            has_physics(world) or not any(stage.anchor_weight or stage.alternate for stage in self._forcing),
            "anchor_weight and alternate need training data, which only a world of balls has.",
        )
        require(
            world.corrector
            or self.generator.steps
            or self.corrector.steps
            or self._distilling_r
            or not any(stage.cycle_weight for stage in self._forcing),
            "The cycle loss needs a corrector, and there is none. Set ode_reverse.steps or dmd_reverse.steps.",
        )

    def _tuned_world(self, shop: Workshop) -> World:
        # On the CPU, since the stages put their own copies on the device and need all of its memory.
        world = load_world(str(self.world), variant=self.variant, device="cpu", decoder="full")
        world.generator.to(choose_dtype(torch.device(shop.job.device), world.card.needs_gpu))
        shop.inherited += folder.glob("fast_codec") if (folder := catalogue.find(str(self.world))) else []
        shop.note("world", dict(world.hashes))
        return replace(world, card=replace(world.card, name=f"{world.card.name}-tuned"))

    def _untrained_world(self, shop: Workshop) -> World:
        config, card = self.network.config(PICTURES, MAP, 4, TEXT_DIM, TEXT_LEN), BALLS
        if not self.generator.steps:  # A distilled G knows only the timesteps of its trajectories.
            card = replace(card, sampler=replace(card.sampler, opening_timesteps=None))
        codec = shop.fresh("codec", lambda: BallCodec(BallCodecConfig()))
        return World(card, Lexicon(LexiconConfig()), shop.fresh("generator", lambda: CausalWan(config)), codec)

    def _pretrain(self, shop: Workshop, world: World) -> World:
        g, codec = world.generator, cast(BallCodec, world.codec)
        codec = shop.stage("codec", self.codec, codec, partial(train_ball_codec, codec=codec, config=self.codec))
        card = replace(world.card, space=f"balls-{part_hash(shop.job.folder / 'codec' / 'result')[:12]}")

        shop.note("network", self.network)
        shop.note("clips", self.clips)
        g = shop.stage("generator", self.generator, g, lambda job: train_denoiser(job, g, self.clips, self.generator))
        world = replace(world, card=card, generator=g, codec=codec)
        shop.sample("generator", world)

        r = mirrored(g)
        r = shop.stage(
            "corrector", self.corrector, r, lambda job: train_denoiser(job, r, self.clips, self.corrector, True)
        )
        return replace(world, corrector=Corrector(r)) if self.generator.steps or self.corrector.steps else world

    def _distil(self, shop: Workshop, world: World, stories: list[Story]) -> tuple[World, dict[str, CausalWan]]:
        shop.note(
            "teaching",
            {
                "prompts": seed_for(stories),
                "negative": self.negative,
                "window_chunks": self.window_chunks,
                "wan_teacher": self.wan_teacher,
                "wan_student": self.wan_student,
            },
        )
        teacher = load_wan(self.wan_teacher) if self.wan_teacher else world.generator
        teacher = shop.stage(
            "teacher",
            self.teacher,
            teacher,
            lambda job: train_teacher(job, teacher, self.clips, self.window_chunks, self.teacher),
        )
        student = load_wan(self.wan_student) if self.wan_student else teacher
        faculty = Faculty(
            teacher, student, stories, self.window_chunks, self.negative, self.clips if has_physics(world) else None
        )
        g = world.generator if self.world or self.generator.steps else teacher
        r = world.corrector.network if world.corrector else student

        if self._regressing:
            pairs = ode.trajectories(shop.enter("ode_pairs", self.ode_pairs), world, faculty, self.ode_pairs)
            regress = partial(ode.train_ode, sampler=world.card.sampler, data=pairs)
            g = shop.stage("ode_forward", self.ode_forward, g, partial(regress, start=g, config=self.ode_forward))
            shop.sample("ode_forward", replace(world, generator=g))
            r = shop.stage(
                "ode_reverse", self.ode_reverse, r, partial(regress, start=r, config=self.ode_reverse, reverse=True)
            )

        def force(name: str, start: CausalWan, config: SelfForcing, reverse: bool = False) -> CausalWan:
            def train(job: Job) -> CausalWan:
                job = job if name.startswith("dmd") else replace(job, draws="ccl")  # Its arms differ in λ alone.
                return train_self_forcing(
                    job, replace(world, generator=start, corrector=Corrector(r)), faculty, config, reverse
                )

            result = shop.stage(name, config, start, train)
            if not reverse:
                shop.sample(name, replace(world, generator=result))
            return result

        g = force("dmd_forward", g, self.dmd_forward)
        r = force("dmd_reverse", r, self.dmd_reverse, reverse=True)
        world = replace(world, corrector=Corrector(r)) if world.corrector or self._distilling_r else world
        if not self.ccl.steps:
            return replace(world, generator=g), {}
        variants = {"untuned": g, "ccl": force("ccl", g, self.ccl)}
        if self.baseline:
            variants["baseline"] = force("baseline", g, replace(self.ccl, cycle_weight=0, alternate=False))
        for weight in self.sweep:
            variants[f"ccl-{weight:g}"] = force(f"ccl-{weight:g}", g, replace(self.ccl, cycle_weight=weight))
        if self.ccl.alternate:
            world = replace(world, corrector=Corrector(load_part(shop.job.folder / "ccl" / "corrector", CausalWan)))
        chosen = variants.pop(self.default_variant)
        return replace(world, generator=chosen, variant=self.default_variant), variants


@torch.no_grad()
def mirrored(generator: CausalWan) -> CausalWan:
    """R's start. The balls' physics is reversible, so G with each frame's pictures reversed is nearly R."""
    network = copy.deepcopy(generator)
    network.patch_embedding.weight.copy_(network.patch_embedding.weight.flip(1))
    for p in network.proj_out.parameters():
        p.copy_(p.unflatten(0, (-1, PICTURES)).flip(1).flatten(0, 1))
    return network

"""The paper's training pipeline (section 3.2 and Appendix D). A stage without steps is skipped."""

import copy
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import cast

import torch

from cycleworld_core.domains.balls.codec import MAP, PICTURES, BallCodec, BallCodecConfig
from cycleworld_core.domains.balls.codec_training import train_ball_codec
from cycleworld_core.domains.balls.vocabulary import TEXT_DIM, TEXT_LEN, Lexicon, LexiconConfig
from cycleworld_core.errors import require
from cycleworld_core.models.corrector import PaperCorrector
from cycleworld_core.models.schedule import Sampler, shifted
from cycleworld_core.models.transformer import CausalWan
from cycleworld_core.models.world import Card, World
from cycleworld_core.randomness import seed_for
from cycleworld_core.training.data.prompts import read_stories
from cycleworld_core.training.folder import Workshop, open_workshop
from cycleworld_core.training.job import Job
from cycleworld_core.training.plan import Plan
from cycleworld_core.training.stages import ode
from cycleworld_core.training.stages.denoising import train_denoiser
from cycleworld_core.training.stages.self_forcing import SelfForcing, train_self_forcing
from cycleworld_core.training.stages.streams import Story
from cycleworld_core.training.stages.teacher import Faculty, load_wan, train_teacher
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
    domain="balls",
)


@dataclass(frozen=True)
class Recipe(Plan):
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
            return shop.finish(world, self.tuning, variants)

    def _tuned_world(self, shop: Workshop) -> World:
        # On the CPU, since the stages put their own copies on the device and need all of its memory.
        world = load_world(str(self.world), variant=self.variant, device="cpu", decoder="full")
        world.generator.to(choose_dtype(torch.device(shop.job.device), world.card.precision))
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
        return replace(world, corrector=PaperCorrector(r)) if self.generator.steps or self.corrector.steps else world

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
            teacher,
            student,
            stories,
            self.window_chunks,
            self.negative,
            self.clips if world.card.domain == BALLS.domain else None,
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

        def force(
            name: str, start: CausalWan, config: SelfForcing, reverse: bool = False, draws: str | None = None
        ) -> CausalWan:
            def train(job: Job) -> CausalWan:
                trainee = replace(world, generator=start, corrector=PaperCorrector(r))
                return train_self_forcing(replace(job, draws=draws), trainee, faculty, config, reverse)

            result = shop.stage(name, config, start, train)
            if not reverse:
                shop.sample(name, replace(world, generator=result))
            return result

        g = force("dmd_forward", g, self.dmd_forward)
        r = force("dmd_reverse", r, self.dmd_reverse, reverse=True)
        world = replace(world, corrector=PaperCorrector(r)) if world.corrector or self._distilling_r else world
        if not self.ccl.steps:
            return replace(world, generator=g), {}
        arms = {"ccl": self.ccl}
        if self.baseline:
            arms["baseline"] = replace(self.ccl, cycle_weight=0, alternate=False)
        arms |= {f"ccl-{weight:g}": replace(self.ccl, cycle_weight=weight) for weight in self.sweep}
        # With the same draws, the arms differ in λ alone.
        variants = {"untuned": g, **{name: force(name, g, arm, draws="ccl") for name, arm in arms.items()}}
        if self.ccl.alternate:
            world = replace(
                world, corrector=PaperCorrector(load_part(shop.job.folder / "ccl" / "corrector", CausalWan))
            )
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

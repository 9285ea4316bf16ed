"""The paper's pipeline (section 3.2 and Appendix D), on a world that exists. A stage without steps is skipped."""

import shutil
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal

from cycleworld_core.cycle.guidance import Guidance
from cycleworld_core.errors import require
from cycleworld_core.evaluation.trials import Protocol
from cycleworld_core.evaluation.tuning import TUNING
from cycleworld_core.models.corrector import Corrector, PaperCorrector
from cycleworld_core.models.transformer import CausalWan
from cycleworld_core.models.world import World
from cycleworld_core.randomness import seed_for
from cycleworld_core.training.data.clips import Source
from cycleworld_core.training.data.prompts import read_stories
from cycleworld_core.training.finishing import finish
from cycleworld_core.training.folder import Compute, TrainingFolder, open_folder, runs_on_gpu
from cycleworld_core.training.settings import Count, Positive, Settings
from cycleworld_core.training.stages.ccl import ccl_arms, train_ccl
from cycleworld_core.training.stages.ode import OdeRegression, OdeSampling, train_ode, trajectories
from cycleworld_core.training.stages.self_forcing import SelfForcing, Supervision, train_self_forcing
from cycleworld_core.training.stages.teacher import load_wan
from cycleworld_core.worlds.loading import load_world, stored_correctors

Variants = dict[str, CausalWan]


@dataclass(frozen=True)
class PaperRecipe(Settings):
    world: str | None = None
    """The world to tune."""
    variant: str | None = None
    """Which of that world's generators to tune."""
    data: Path | None = None
    """Prompts for ODE sampling and self-forcing, one per line. By default, built-in ones."""
    wan_teacher: str | None = None
    """A Wan2.1 diffusers repository or folder to take as the teacher."""
    wan_student: str | None = None
    """One that the critic and R start from."""
    negative: str = ""
    """The prompt that classifier-free guidance steers away from."""
    window_chunks: Count = 3
    """What the teacher sees at once."""
    ode_pairs: OdeSampling = OdeSampling()
    ode_forward: OdeRegression = OdeRegression()
    ode_reverse: OdeRegression = OdeRegression()
    dmd_forward: SelfForcing = SelfForcing()
    dmd_reverse: SelfForcing = SelfForcing()
    ccl: SelfForcing = SelfForcing()
    baseline: bool = True
    """Also run the CCL stage at λ = 0, for the variant `baseline`."""
    sweep: tuple[Positive, ...] = ()
    """Further values of λ, each for a variant `ccl-λ`."""
    default_variant: Literal["ccl", "baseline", "untuned"] = "ccl"
    default_guidance: Guidance | None = None
    """Make this guidance the default, untested. Otherwise CGI is the default only where it is shown to help."""
    tuning: Protocol = TUNING
    """The videos on which the step scales are tuned, and on which CGI must help to become the default."""
    compute: Compute = Compute()

    def train(self, out: Path) -> Path:
        """Train, or go on training, and return the world's folder."""
        require(self.world, "Name the world to tune: --world WORLD.")
        require(self.data or not self.wan_teacher, "This recipe needs prompts: pass --data FILE, with one per line.")
        with open_folder(out, "a tuned world", self.compute, runs_on_gpu(str(self.world))) as folder:
            # On the CPU, since the stages put their own copies on the device and need all of its memory.
            world = load_world(str(self.world), variant=self.variant, device="cpu", decoder="full")
            world = replace(world, card=replace(world.card, name=f"{world.card.name}-tuned"))
            source = world.domain.clips(world)
            self.check(world, source, has_teacher=bool(self.wan_teacher), has_corrector=bool(world.corrector))
            folder.note("world", dict(world.hashes))
            supervision = self.supervision(folder, world, source)
            world, variants = self.distil(folder, world, supervision)
            others, extras = _other_correctors(world), partial(_inherit, world)
            return finish(folder, world, self.tuning, variants, others, extras=extras, guidance=self.default_guidance)

    def supervision(self, folder: TrainingFolder, world: World, source: Source | None) -> Supervision:
        stories = read_stories(world, self.data)
        names = ("negative", "window_chunks", "wan_teacher", "wan_student")
        folder.note("teaching", {"prompts": seed_for(stories), **{name: getattr(self, name) for name in names}})
        teacher, student = (load_wan(name) if name else None for name in (self.wan_teacher, self.wan_student))
        return Supervision(stories, source, self.window_chunks, teacher, student, self.negative)

    def distil(self, folder: TrainingFolder, world: World, supervision: Supervision) -> tuple[World, Variants]:
        """ODE regression, then DMD, each forwards for G and backwards for R, and then CCL."""
        g, r = world.generator, supervision.critic or supervision.teacher or world.generator
        if isinstance(world.corrector, PaperCorrector):
            r = world.corrector.network

        if self.ode_forward.steps or self.ode_reverse.steps:
            pairs = trajectories(folder.enter("ode_pairs", self.ode_pairs), world, supervision, self.ode_pairs)
            inputs = {"sampler": world.card.sampler, "data": pairs}
            g = folder.stage("ode_forward", train_ode, g, self.ode_forward, **inputs)
            folder.sample("ode_forward", replace(world, generator=g))
            r = folder.stage("ode_reverse", train_ode, r, self.ode_reverse, **inputs, reverse=True)
            world = replace(world, corrector=PaperCorrector(r)) if self.ode_reverse.steps else world
        else:  # The later stages depend on that, too.
            folder.note("ode_forward.steps", 0)
            folder.note("ode_reverse.steps", 0)

        inputs = {"world": world, "supervision": supervision}
        g = folder.stage("dmd_forward", train_self_forcing, g, self.dmd_forward, **inputs)
        folder.sample("dmd_forward", replace(world, generator=g))
        r = folder.stage("dmd_reverse", train_self_forcing, r, self.dmd_reverse, **inputs, reverse=True)
        world = replace(world, generator=g, corrector=PaperCorrector(r) if self.dmd_reverse.steps else world.corrector)

        return train_ccl(folder, world, self.ccl, supervision, self.baseline, self.sweep, self.default_variant)

    def check(self, world: World, source: Source | None, has_teacher: bool, has_corrector: bool) -> None:
        """Refuse at the start what a later stage would stumble over."""
        read_stories(world, self.data)
        ccl_arms(self.ccl, self.baseline, self.sweep, self.default_variant)
        if self.ode_forward.steps or self.ode_reverse.steps:
            self.ode_pairs.check(has_teacher)
        for stage in (self.dmd_forward, self.dmd_reverse):
            require(not stage.alternate, "A world keeps one corrector, so only the ccl stage can alternate.")
            stage.check(world, source, has_teacher, has_corrector or self.ode_reverse.steps > 0)
        self.ccl.check(world, source, has_teacher, has_corrector or self.ode_reverse.steps + self.dmd_reverse.steps > 0)


def _other_correctors(world: World) -> dict[str, Corrector]:
    """Those that the original stores, but for the kind that is the tuned world's default."""
    assert world.folder is not None
    names = [name for name in stored_correctors(world.folder) if name != world.need_corrector().kind]
    return {name: load_world(world.folder, corrector=name, device="cpu").need_corrector() for name in names}


def _inherit(world: World, target: Path) -> None:
    """A tuned world keeps the original's tiny decoder."""
    assert world.folder is not None
    if (world.folder / "fast_codec").is_dir():
        shutil.copytree(world.folder / "fast_codec", target / "fast_codec")

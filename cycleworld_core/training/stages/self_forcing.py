"""Self-forcing DMD, and with λ > 0 cycle-consistent learning: L = L_DMD + λ·L_cycle (Eq. 6)."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from cycleworld_core.errors import require
from cycleworld_core.models.corrector import flip
from cycleworld_core.models.transformer import CausalWan
from cycleworld_core.models.world import World
from cycleworld_core.processes import rank
from cycleworld_core.randomness import seed_for
from cycleworld_core.training.job import Job
from cycleworld_core.training.learner import Learner, Optimiser
from cycleworld_core.training.loop import Stateful, fit
from cycleworld_core.training.stages import dmd
from cycleworld_core.training.stages.denoising import Pairs, pair_loss
from cycleworld_core.training.stages.ode import embed
from cycleworld_core.training.stages.streams import Streams, Window
from cycleworld_core.training.stages.teacher import Faculty
from cycleworld_core.worlds.parts import save_part

ADAM = Optimiser(lr=2e-6, betas=(0.0, 0.999), weight_decay=0.01, muon=False, warmup=0, decay=0, clip=10)


@dataclass(frozen=True)
class SelfForcing:
    """The defaults are those of LongLive's first stage."""

    steps: int = 0
    """Critic updates."""
    batch: int = 1
    critic_updates: int = 5
    """Per generator update."""
    windows: int = 1
    """Length of a rollout, in teacher windows. A longer one than 1 has a prompt switch."""
    guidance: float = 3.0
    lora_rank: int = 0
    """Train adapters of this rank, on the generator and on the critic, instead of all weights."""
    dmd_weight: float = 1.0
    """At 0 there is no teacher and no critic, and every step updates the generator."""
    cycle_weight: float = 0.0
    """λ."""
    cycle_scale: float = 1.0
    """Multiplies λ, so that the paper's 0.1 suits a world whose losses have other sizes."""
    anchor_weight: float = 0.0
    """Weight of the plain denoising loss, where the world has training data."""
    anchor: Pairs = Pairs(batch=32)
    alternate: bool = False
    """After each generator update, give the corrector one on its own denoising loss."""
    optimiser: Optimiser = replace(ADAM, ema=0.99)
    critic_optimiser: Optimiser = replace(ADAM, lr=4e-7)

    def __post_init__(self) -> None:
        require(
            min(self.batch, self.critic_updates, self.windows) > 0,
            "batch, critic_updates and windows must be 1 or more.",
        )
        require(self.cycle_weight or not self.alternate, "alternate needs a cycle_weight above 0.")
        require(min(self.dmd_weight, self.cycle_weight, self.anchor_weight) >= 0, "Loss weights cannot be negative.")


def window_loss(
    window: Window, scorers: dmd.Scorers | None, text: Tensor, noising: dmd.Noising, config: SelfForcing
) -> dict[str, Tensor]:
    """Eq. 6 as `loss`, and its two terms."""
    matching = dmd.generator_loss(window.latents, scorers, text, noising) if scorers else 0 * window.latents.mean()
    total = config.dmd_weight * matching + config.cycle_weight * config.cycle_scale * window.cycle
    return {"loss": total, "dmd": matching, "cycle": window.cycle}


def train_self_forcing(
    job: Job, world: World, faculty: Faculty, config: SelfForcing, reverse: bool = False
) -> CausalWan:
    """Train the world's generator. With `reverse` it is R, whose videos are flipped back for the teacher."""
    source = faculty.source
    generator, scorers, corrector = job.trainee(world.generator, config.lora_rank), None, None
    learners = {"generator": Learner(generator, config.optimiser)}
    if config.dmd_weight:
        critic, negative = (
            job.trainee(faculty.critic, config.lora_rank),
            embed(world, [faculty.negative] * config.batch),
        )
        scorers = dmd.Scorers(job.frozen(faculty.teacher, sharded=True), critic, negative, config.guidance)
        learners["critic"] = Learner(critic, config.critic_optimiser)
    if config.cycle_weight:
        start = world.need_corrector()
        corrector = replace(start, network=(job.trainee if config.alternate else job.frozen)(start.network))
        if config.alternate:
            learners["corrector"] = Learner(corrector.network, config.optimiser)

    # Each has its own videos. Taking turns on one, the generator would always meet the same few windows.
    shape = (
        replace(world, generator=generator, corrector=corrector),
        faculty.stories,
        config.batch,
        faculty.window_chunks,
    )
    streams = {who: Streams(*shape, config.windows, seed_for(job.seed, who)) for who in ("generator", "critic")}

    def advance(who: str, slot: int, last_step: int) -> tuple[Window, Tensor, dmd.Noising]:
        window = streams[who].advance(slot, last_step, who == "generator", cycle=who == "generator" and bool(corrector))
        window = replace(window, latents=flip(window.latents)) if reverse else window
        return window, embed(world, window.prompts, window.opening), dmd.Noising.random(window.latents)

    def update(step: int, progress: float) -> dict[str, Tensor]:
        figures: dict[str, Tensor] = {}
        first, second = (1 + torch.randint(len(world.card.sampler.timesteps), (2,))).tolist()

        def generator_loss(slot: int) -> Tensor:
            with job.autocast():
                window, text, noising = advance("generator", slot, first)
                figures.update(window_loss(window, scorers, text, noising, config))
            if not (source and config.anchor_weight):
                return figures["loss"]
            figures["anchor"] = pair_loss(job, generator, source, config.anchor, reverse)(step)
            return figures["loss"] + config.anchor_weight * figures["anchor"]

        def critic_loss(slot: int) -> Tensor:
            with job.autocast():
                window, text, noising = advance("critic", slot, second)
                return dmd.critic_loss(window.latents, critic, text, noising)

        if not scorers or step % config.critic_updates == 0:
            figures["loss"] = learners["generator"].learn(generator_loss, progress)
            if corrector and config.alternate and source:
                own = pair_loss(job, corrector.network, source, config.anchor, reverse=True)
                figures["corrector"] = learners["corrector"].learn(lambda slot: own(step), progress)
        if scorers:
            figures["critic"] = learners["critic"].learn(critic_loss, progress)
        return figures

    parts: dict[str, Stateful] = {**learners, **{f"{who}'s videos": each for who, each in streams.items()}}
    fit(job, config.steps, parts, update)
    if corrector and config.alternate:
        trained = job.result(corrector.network, start.network)
        if rank() == 0:
            save_part(trained, job.folder / "corrector")
    return job.result(generator, world.generator)

"""Self-forcing DMD, and with λ > 0 cycle-consistent learning: L = L_DMD + λ·L_cycle (Eq. 6)."""

from collections.abc import Callable, Sequence
from dataclasses import InitVar, dataclass, replace

import torch
from torch import Tensor

from cycleworld_core.errors import require
from cycleworld_core.models.corrector import Corrector, flip
from cycleworld_core.models.transformer import CausalWan
from cycleworld_core.models.world import World
from cycleworld_core.processes import rank
from cycleworld_core.randomness import seed_for
from cycleworld_core.training.data.clips import Source, require_actions
from cycleworld_core.training.data.prompts import Story, embed
from cycleworld_core.training.job import Job
from cycleworld_core.training.learner import Learner, Optimiser
from cycleworld_core.training.loop import Stateful, fit
from cycleworld_core.training.settings import Count, Rank, Settings, Steps, Weight
from cycleworld_core.training.stages import dmd
from cycleworld_core.training.stages.denoising import Pairs, pair_loss
from cycleworld_core.training.stages.local import LocalFitting, local_loss
from cycleworld_core.training.stages.streams import Streams, Window
from cycleworld_core.training.stages.trajectory import TrajectoryFitting, trajectory_loss
from cycleworld_core.worlds.parts import save_part

ADAM = Optimiser(lr=2e-6, betas=(0.0, 0.999), weight_decay=0.01, muon=False, warmup=0, decay=0, clip=10)


@dataclass(frozen=True)
class Supervision:
    """What training on rollouts draws on."""

    stories: Sequence[Story]
    source: Source | None = None
    """True clips, for the anchor, for true starts and for actions."""
    window_chunks: int = 3
    """Chunks that one update generates, and that the teacher sees at once."""
    teacher: CausalWan | None = None
    critic: CausalWan | None = None
    """The critic's starting weights. By default, the teacher's."""
    negative: str = ""


@dataclass(frozen=True)
class SelfForcing(Settings):
    """The defaults are those of LongLive's first stage."""

    steps: Steps = 0
    """Critic updates."""
    batch: Count = 1
    critic_updates: Count = 5
    """Per generator update."""
    windows: Count = 1
    """Length of a rollout, in teacher windows. A longer one than 1 has a prompt switch."""
    cfg_weight: Weight = 3.0
    """Of the teacher's classifier-free guidance."""
    lora_rank: Rank = 0
    """Train adapters of this rank, on the generator and on the critic, instead of all weights."""
    dmd_weight: Weight = 1.0
    """At 0 there is no teacher and no critic, and every step updates the generator."""
    cycle_weight: Weight = 0.0
    """λ."""
    cycle_scale: Weight = 1.0
    """Multiplies λ, so that the paper's 0.1 suits a world whose losses have other sizes."""
    anchor_weight: Weight = 0.0
    """Weight of the plain denoising loss, where the world has training data."""
    anchor: Pairs = Pairs(batch=32)
    alternate: bool = False
    """After each generator update, give the corrector one on its own loss."""
    optimiser: Optimiser = replace(ADAM, ema=0.99)
    critic_optimiser: Optimiser = replace(ADAM, lr=4e-7)
    true_start: bool = False
    """Start each rollout from a true chunk, instead of generating its opening."""
    guidance: InitVar[float | None] = None
    """Another name for cfg_weight."""

    def __post_init__(self, guidance: float | None) -> None:
        if guidance is not None:
            object.__setattr__(self, "cfg_weight", guidance)
        super().__post_init__()
        require(self.cycle_weight or not self.alternate, "alternate needs a cycle_weight above 0.")

    def check(self, world: World, source: Source | None, has_teacher: bool, has_corrector: bool) -> None:
        """Refuse a loss whose inputs are missing. Recipes call it before their first stage."""
        if not self.steps:
            return
        require(
            has_teacher or not self.dmd_weight,
            "The DMD loss needs a teacher, and this recipe has none. Give it one, or set dmd_weight to 0.",
        )
        require(
            has_corrector or not self.cycle_weight,
            "The cycle loss needs a corrector, and there is none. Give steps to a stage that trains one.",
        )
        require(
            source or not (self.anchor_weight or self.alternate or self.true_start),
            "anchor_weight, alternate and true_start need training data, which this world does not have.",
        )
        require_actions(world, source)


def window_loss(window: Window, scorers: dmd.Scorers | None, config: SelfForcing) -> dict[str, Tensor]:
    """Eq. 6 as `loss`, and its two terms."""
    if scorers:
        matching = dmd.generator_loss(window.latents, scorers, window.text, dmd.Noising.random(window.latents))
    else:
        matching = 0 * window.latents.mean()
    total = config.dmd_weight * matching + config.cycle_weight * config.cycle_scale * window.cycle
    return {"loss": total, "dmd": matching, "cycle": window.cycle}


def train_self_forcing(
    job: Job, start: CausalWan, world: World, supervision: Supervision, config: SelfForcing, reverse: bool = False
) -> CausalWan:
    """Train `start` as the world's generator. With `reverse` it is R, whose videos are flipped back for the teacher."""
    source, teacher = supervision.source, supervision.teacher
    config.check(world, source, teacher is not None, world.corrector is not None)
    generator, scorers, corrector = job.trainee(start, config.lora_rank), None, None
    learners = {"generator": Learner(generator, config.optimiser)}
    if teacher and config.dmd_weight:
        critic = job.trainee(supervision.critic or teacher, config.lora_rank)
        negative = embed(world, [supervision.negative] * config.batch)
        scorers = dmd.Scorers(job.frozen(teacher, sharded=True), critic, negative, config.cfg_weight)
        learners["critic"] = Learner(critic, config.critic_optimiser)
    if config.cycle_weight:
        network = world.need_corrector().network
        corrector = Corrector.of(job.trainee(network) if config.alternate else job.frozen(network))
        if config.alternate:
            learners["corrector"] = Learner(corrector.network, config.optimiser)
    anchor = pair_loss(job, generator, source, config.anchor, reverse) if source and config.anchor_weight else None

    # Each has its own videos. Taking turns on one, the generator would always meet the same few windows.
    student = replace(world, generator=generator, corrector=corrector)
    sizes = config.batch, supervision.window_chunks, config.windows
    streams = {
        who: Streams(student, supervision.stories, *sizes, seed_for(job.seed, who), source, config.true_start)
        for who in ("generator", "critic")
    }

    def advance(who: str, slot: int, last_step: int) -> Window:
        learning = who == "generator"
        window = streams[who].advance(slot, last_step, gradient=learning, cycle=learning and corrector is not None)
        return replace(window, latents=flip(window.latents)) if reverse else window

    def update(step: int, progress: float) -> dict[str, Tensor]:
        figures: dict[str, Tensor] = {}
        first, second = (1 + torch.randint(len(world.card.sampler.timesteps), (2,))).tolist()

        def generator_loss(slot: int) -> Tensor:
            if anchor and not scorers and not corrector:  # No term would read a rollout.
                return config.anchor_weight * anchor(step)
            with job.autocast():
                figures.update(window_loss(advance("generator", slot, first), scorers, config))
            if not anchor:
                return figures["loss"]
            figures["anchor"] = anchor(step)
            return figures["loss"] + config.anchor_weight * figures["anchor"]

        def critic_loss(slot: int) -> Tensor:
            with job.autocast():
                window = advance("critic", slot, second)
                return dmd.critic_loss(window.latents, critic, window.text, dmd.Noising.random(window.latents))

        if not scorers or step % config.critic_updates == 0:
            figures["loss"] = learners["generator"].learn(generator_loss, progress)
            if corrector and source and config.alternate:
                own = _corrector_loss(job, corrector, source, config.anchor)
                figures["corrector"] = learners["corrector"].learn(lambda slot: own(step), progress)
        if scorers:
            figures["critic"] = learners["critic"].learn(critic_loss, progress)
        return figures

    parts: dict[str, Stateful] = {**learners, **{f"{who}'s videos": each for who, each in streams.items()}}
    fit(job, config.steps, parts, update)
    if corrector and config.alternate:
        trained = job.result(corrector.network, network)
        if rank() == 0:
            save_part(trained, job.folder / "corrector")
    return job.result(generator, start)


def _corrector_loss(job: Job, corrector: Corrector, source: Source, pairs: Pairs) -> Callable[[int], Tensor]:
    if corrector.kind == "local":
        return local_loss(job, corrector.network, source, LocalFitting(0, pairs.batch))
    if corrector.kind == "trajectory":
        return trajectory_loss(job, corrector.network, source, TrajectoryFitting(0, pairs.batch))
    return pair_loss(job, corrector.network, source, pairs, reverse=True)

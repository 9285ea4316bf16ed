"""The settings of the paper's pipeline, and which of them go together."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from cycleworld_core.domains.balls.clips import BallClips
from cycleworld_core.domains.balls.codec_training import BallCodecTraining
from cycleworld_core.errors import require
from cycleworld_core.evaluation.trials import Protocol
from cycleworld_core.evaluation.tuning import TUNING
from cycleworld_core.models.transformer import TransformerConfig
from cycleworld_core.models.world import World
from cycleworld_core.training.folder import Compute
from cycleworld_core.training.stages import ode
from cycleworld_core.training.stages.denoising import Denoising
from cycleworld_core.training.stages.self_forcing import SelfForcing
from cycleworld_core.training.stages.teacher import Teaching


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
class Plan:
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
    tuning: Protocol = TUNING
    """The videos on which the step scales are tuned, and on which CGI must help to become the default."""
    compute: Compute = Compute()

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
        require(self.world or not self.variant, "variant chooses among a world's generators. Name the world too.")
        require(self.window_chunks > 0, "window_chunks must be 1 or more.")
        require(self.baseline or self.default_variant != "baseline", "The default variant is not being trained.")
        require(all(x > 0 and self.ccl.steps for x in self.sweep), "sweep needs values above 0, and ccl.steps.")
        require(
            not (self.dmd_forward.alternate or self.dmd_reverse.alternate or (self.ccl.alternate and self.sweep)),
            "A world keeps one corrector, so only the ccl stage can alternate, and not in a sweep.",
        )

    def _check_against(self, world: World) -> None:
        require(
            world.domain.clips(world) or not any(stage.anchor_weight or stage.alternate for stage in self._forcing),
            "anchor_weight and alternate need training data, which this world does not have.",
        )
        require(
            world.corrector
            or self.generator.steps
            or self.corrector.steps
            or self._distilling_r
            or not any(stage.cycle_weight for stage in self._forcing),
            "The cycle loss needs a corrector, and there is none. Set ode_reverse.steps or dmd_reverse.steps.",
        )

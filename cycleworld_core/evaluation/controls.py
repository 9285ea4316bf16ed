"""What guidance must beat before the corrector gets the credit. Each control gets its best setting."""

from dataclasses import dataclass, replace

from torch import Tensor

from cycleworld_core.cycle.guidance import Guidance, Step
from cycleworld_core.evaluation.trials import Protocol
from cycleworld_core.evaluation.tuning import SHARES, cost, tune_scale, with_pairing
from cycleworld_core.models.corrector import Corrector, Pairing, Reverse
from cycleworld_core.models.world import World
from cycleworld_core.sampling.calibration import measure_scales

GAINS = (0.98, 0.99, 0.995, 0.998, 1.002, 1.005, 1.01, 1.02)


@dataclass(frozen=True)
class Repeater(Corrector):
    """It takes the previous chunk for a copy of the nearest frame, so its guidance can only smooth."""

    kind = "repetition"

    def given(self, embedding: Tensor) -> Reverse:
        return Reverse(lambda x, noise: x[:, :1].expand_as(x))


@dataclass(frozen=True)
class ContextGain:
    """Multiplies each finished chunk, which is the next one's context, by a constant. That offsets any fading."""

    gain: float
    last_step: int

    def __call__(self, z: Tensor, step: Step) -> Tensor:
        return step.denoise(z) * (self.gain if step.number == self.last_step else 1)


def repetition(world: World, guidance: Guidance, protocol: Protocol) -> tuple[World, Guidance]:
    """CGI on the same target and steps with a `Repeater`. Its D is a plain square, for which one update is enough."""
    repeater = Repeater(world.need_corrector().network)
    guidance = replace(guidance, k=1, scale=None, conjugate=False)
    hashes = {**world.hashes, "corrector": Repeater.kind}
    world = with_pairing(replace(world, hashes=hashes), repeater, Pairing())
    scale, tuning = measure_scales(world, 1, [guidance.target])[guidance.target], _tuning(protocol)
    if world.domain.available(world, tuning):
        scale = tune_scale(world, guidance, scale, tuning)
    else:
        scale *= SHARES[-1]  # With nothing to tune on, the gentlest step does the least harm.
    return with_pairing(world, repeater, Pairing({guidance.target: scale})), guidance


def best_gain(world: World, protocol: Protocol) -> ContextGain:
    gains = [ContextGain(gain, len(world.card.sampler.timesteps)) for gain in GAINS]
    return min(gains, key=lambda gain: cost(world, gain, _tuning(protocol)))


def _tuning(protocol: Protocol) -> Protocol:
    return replace(protocol, seeds=max(2, protocol.seeds // 8), first_seed=0)

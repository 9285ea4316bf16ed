"""The controls that the page and the notebook widget share, each described once."""

from dataclasses import dataclass, replace

from cycleworld_core.cycle.guidance import Guidance, Target
from cycleworld_core.errors import Refusal
from cycleworld_core.models.world import World

SWITCH_EVERY = 7.5  # seconds
EXAMPLE_PROMPTS = 4
EXAMPLE_SECONDS = SWITCH_EVERY * EXAMPLE_PROMPTS


@dataclass(frozen=True)
class Control:
    label: str
    meaning: str


@dataclass(frozen=True)
class Number(Control):
    low: float
    high: float
    step: float = 1
    """With 1, only whole numbers are taken."""

    def checked(self, value: object) -> float:
        whole = self.step == 1
        if isinstance(value, int | float) and self.low <= value <= self.high and not (whole and value % 1):
            return int(value) if whole else value
        kind = "a whole number" if whole else "a number"
        given = "but is empty" if value in (None, "") else f"not {value}"
        raise Refusal(f"{self.label} must be {kind} from {self.low:,} to {self.high:,}, {given}.")


CGI = Control("Cycle-guided inference (CGI)", "Nudge each chunk until the one before can be predicted from it")
ETA = Number("η", "Size of each nudge", 0, 100, 0.5)
K = Number("K", "Nudges per step", 1, 8)
WINDOW = Control("Window", "The denoising steps that are guided")
TARGET = Control("Target", "What the nudge moves")
TARGETS: dict[str, Target] = {"noisy latent, as in the paper": "noisy", "clean estimate": "clean"}

EVERY = Number("Switch every", "Seconds per line", 0.1, 600, 0.1)
DURATION = Number("Duration", "Seconds of video", 0.1, 600, 0.1)
SEED = Number("Seed", "Fixes all the noise", 0, 2**53 - 1)  # A browser holds no larger whole number.


def guidance_numbers(world: World, start: Guidance) -> dict[str, Number]:
    """The limits in this world. They widen to hold the guidance that it starts with."""
    steps = len(world.card.sampler.timesteps)
    return {
        "eta": replace(ETA, high=max(ETA.high, start.eta)),
        "k": replace(K, high=max(K.high, start.k)),
        "first": Number(f"{WINDOW.label} from", "First guided step", 1, steps),
        "last": Number(f"{WINDOW.label} to", "Last guided step", 1, steps),
    }


def guidance_values(world: World, guidance: Guidance) -> dict[str, float | str]:
    """How the controls show this guidance."""
    first, last = guidance.window or (1, len(world.card.sampler.timesteps))
    return {"eta": guidance.eta, "k": max(1, guidance.k), "first": first, "last": last, "target": guidance.target}


def guidance_from(world: World, start: Guidance, eta: float, k: int, first: int, last: int, target: Target) -> Guidance:
    """The settings that have no control stay as they are in `start`."""
    every_step = (first, last) == (1, len(world.card.sampler.timesteps))
    return replace(start, eta=eta, k=k, window=None if every_step else (first, last), target=target)


def example(world: World) -> tuple[str, float]:
    """The prompts and the duration to begin with."""
    return "\n".join(world.card.examples[:EXAMPLE_PROMPTS]), EXAMPLE_SECONDS

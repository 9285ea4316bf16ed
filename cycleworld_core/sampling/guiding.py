"""Which guidance a world takes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from cycleworld_core.cycle.guidance import Guidance, Guide
from cycleworld_core.errors import require
from cycleworld_core.models.world import World

LAST = 1000  # `_within` turns it into the world's last step.
SUITED: Mapping[str, Mapping[str, Any]] = {
    "local": {"target": "clean"},
    "trajectory": {"target": "clean", "k": 48, "conjugate": True, "window": (LAST, LAST)},
}


def default_guidance(world: World) -> Guidance | None:
    """The guidance that has been shown to help in this world, or None."""
    default = world.corrector.pairing.default if world.corrector else None
    return None if default is None else _within(world, default)


def preferred_guidance(world: World) -> Guidance:
    """What turning CGI on means here: the default, the best that was tried, or the form that suits the corrector."""
    if world.corrector is None:
        return Guidance()
    pairing, suited = world.corrector.pairing, SUITED.get(world.corrector.kind, {})
    return _within(world, pairing.default or pairing.preferred or suited)


def _within(world: World, arguments: Mapping[str, Any]) -> Guidance:
    """The world may have been loaded with fewer steps than the window was chosen for."""
    guidance, steps = Guidance(**arguments), len(world.card.sampler.timesteps)
    if guidance.window is None:
        return guidance
    return replace(guidance, window=(min(guidance.window[0], steps), min(guidance.window[1], steps)))


def check_guidance(world: World, guidance: Guide | None) -> None:
    if isinstance(guidance, Guidance):
        world.need_corrector()
        steps = len(world.card.sampler.timesteps)
        last = guidance.window[1] if guidance.window else steps
        require(last <= steps, f"The window ends at step {last}, but this world has {steps} denoising steps.")
    require(
        guidance is None or callable(guidance), f"guidance must be None, a Guidance or a function, not {guidance!r}."
    )

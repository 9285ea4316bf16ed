"""Which guidance a world takes."""

from dataclasses import replace

from cycleworld_core.cycle.guidance import Guidance, Guide
from cycleworld_core.errors import require
from cycleworld_core.models.world import World


def default_guidance(world: World) -> Guidance | None:
    """The guidance that has been shown to help in this world, or None."""
    default = world.corrector.pairing.default if world.corrector else None
    if default is None:
        return None
    guidance, steps = Guidance(**default), len(world.card.sampler.timesteps)
    if guidance.window:  # The world may have been loaded with fewer steps.
        return replace(guidance, window=(min(guidance.window[0], steps), min(guidance.window[1], steps)))
    return guidance


def preferred_guidance(world: World) -> Guidance:
    """What turning CGI on means here: the default, or else the form that suits the corrector."""
    local = world.corrector and world.corrector.kind == "local"
    return default_guidance(world) or Guidance(target="clean" if local else "noisy")


def check_guidance(world: World, guidance: Guide | None) -> None:
    if isinstance(guidance, Guidance):
        world.need_corrector()
        steps = len(world.card.sampler.timesteps)
        last = guidance.window[1] if guidance.window else steps
        require(last <= steps, f"The window ends at step {last}, but this world has {steps} denoising steps.")
    require(
        guidance is None or callable(guidance), f"guidance must be None, a Guidance or a function, not {guidance!r}."
    )

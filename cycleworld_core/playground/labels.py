"""Words for the guidance that chunks were really made with."""

from collections.abc import Callable, Sequence
from itertools import groupby

from cycleworld_core.cycle.guidance import Guidance, Guide
from cycleworld_core.cycle.methods import method_name
from cycleworld_core.sampling.chunk import Chunk

MAX_PHASES = 3


def acts(guidance: Guide | None) -> bool:
    if isinstance(guidance, Guidance):
        return guidance.eta > 0 and guidance.k > 0
    return guidance is not None


def was_guided(chunk: Chunk) -> bool:
    """A video's first chunk has no predecessor to be checked against."""
    return chunk.index > 0 and acts(chunk.guidance)


def describe(guidance: Guide | None, with_target: bool = False) -> str:
    """Such as "CGI off", "CGI η 10" or "CGI η 4 (K 2, steps 3–4)"."""
    if guidance is None or not acts(guidance):
        return "CGI off"
    if not isinstance(guidance, Guidance):
        return getattr(guidance, "custom", None) or method_name(guidance)
    details = []
    if guidance.k != 1:
        details.append(f"K {guidance.k}")
    if guidance.conjugate:
        details.append("conjugate")
    if guidance.window:
        details.append("steps {}–{}".format(*guidance.window))
    if with_target:
        details.append(guidance.target)
    return f"CGI η {guidance.eta:g}" + (f" ({', '.join(details)})" if details else "")


def describe_history(chunks: Sequence[Chunk], seconds_at: Callable[[int], float], with_target: bool = False) -> str:
    """Such as "CGI η 10, off from 8 s"."""
    generated = [chunk for chunk in chunks if chunk.prompts]
    if not generated:
        return "the start"
    guidable = [chunk for chunk in generated if chunk.index > 0] or generated
    phases = groupby(guidable, lambda chunk: describe(chunk.guidance, with_target))
    (first, _), *later = [(setting, next(group).index) for setting, group in phases]
    changes = [f"{setting.removeprefix('CGI ')} from {seconds_at(index):.4g} s" for setting, index in later]
    if len(changes) >= MAX_PHASES:
        changes = [f"{len(changes) - 1} changes", changes[-1]]
    return ", ".join([first, *changes])

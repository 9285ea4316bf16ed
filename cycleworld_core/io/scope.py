"""The prompts in Daydream Scope's workflows, and in its older timelines."""

from collections.abc import Mapping
from typing import Any

from cycleworld_core.errors import Refusal, require
from cycleworld_core.sampling.blend import blend_from_json
from cycleworld_core.sampling.timeline import Segment, Timeline

CHUNK_SECONDS = 0.75  # Scope counts a transition in chunks.
_WORKFLOW = ("start_time", "end_time", "transition_steps", "temporal_interpolation_method")
_TIMELINE = ("startTime", "endTime", "transitionSteps", "temporalInterpolationMethod")
_SETTINGS = ("pipelines", "settings", "graph", "nodes")


def is_scope(data: Mapping[str, Any]) -> bool:
    entries = data.get("prompts")
    older = isinstance(entries, list) and any(isinstance(entry, dict) and "startTime" in entry for entry in entries)
    return older or data.get("format") == "scope-workflow"


def read_scope(data: Mapping[str, Any]) -> tuple[Timeline, bool, set[str]]:
    """The timeline, whether the file gave its times, and what it asks for that has no effect here."""
    try:
        return _read(data)
    except (KeyError, TypeError, AttributeError) as error:
        raise Refusal("This looks like a file of Scope's, but its entries lack times or prompts.") from error


def _read(data: Mapping[str, Any]) -> tuple[Timeline, bool, set[str]]:
    is_workflow = data.get("format") == "scope-workflow"
    start, end, steps, method = _WORKFLOW if is_workflow else _TIMELINE
    entries = (data.get("timeline") or {}).get("entries", []) if is_workflow else data["prompts"]
    not_applied = {name for name in _SETTINGS if data.get(name)}
    if "slerp" in (data.get("interpolation_method"), *(entry.get(method) for entry in entries)):
        not_applied.add("slerp (blends and fades are linear)")

    spoken = sorted((entry for entry in entries if _said(entry)), key=lambda entry: entry[start])
    if not spoken:
        require(is_workflow and _said(data), "This file of Scope's holds no prompts.")
        return Timeline({0: blend_from_json(_said(data))}), False, not_applied
    segments = [
        # An entry without prompts changes nothing, and a video needs a prompt from its start.
        Segment(entry[start] if n else 0, blend_from_json(_said(entry)), CHUNK_SECONDS * (entry.get(steps) or 0))
        for n, entry in enumerate(spoken)
    ]
    ending = max(entry[end] for entry in entries)
    return Timeline(segments, ending if ending > segments[-1].start else None), True, not_applied


def _said(entry: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    return [prompt for prompt in entry.get("prompts") or () if prompt["text"].strip()]

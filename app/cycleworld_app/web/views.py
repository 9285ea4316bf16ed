"""Small pieces of HTML. Whatever a user wrote is escaped here."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

from cycleworld_core.models.world import World
from cycleworld_core.sampling.blend import Blend
from cycleworld_core.sampling.timeline import Timeline

MAX_ROWS = 12
COLUMNS = {
    "side": ("", ""),
    "seconds_per_chunk": ("cost per chunk, s", ".3f"),
    "discrepancy": ("mean D", ".3g"),
    "intact": ("intact", ".1%"),
    "fault_rate": ("fault rate", ".1%"),
    "physics_error": ("physics error, radii", ".3f"),
    "motion": ("motion", ".2f"),
    "obedience": ("obedience", ".0%"),
}


def has_physics(world: World) -> bool:
    return bool(world.domain.quick_prompts)


def about(world: World) -> str:
    knows = (
        " This small model knows red, green, blue and yellow balls, which the first prompt chooses, and "
        "gravity that pulls down, up, left or right, or none."
    )
    missing = (
        " It has no corrector, so there is no CGI and no discrepancy to plot. Fit one with "
        "<code>cycleworld train corrector</code>, and start the app with <code>--corrector</code>."
    )
    text = knows if has_physics(world) else f" {escape(world.card.description)}. Licence: {escape(world.card.licence)}."
    return f'<span class="hint"><b>{escape(world.card.name)}.</b>{text}{"" if world.corrector else missing}</span>'


def reading(world: World, blend: Blend, opening: bool) -> str:
    readings = [world.text_encoder.read(text, opening) for text in blend]
    ignored = [word for each in readings for word in each.ignored]
    read = " + ".join(each.text if len(each.text) < 90 else f"{each.text[:89]}…" for each in readings)
    return escape(read) + (
        f' <span class="hint">(no effect: {escape(" ".join(ignored[:20]))})</span>' if ignored else ""
    )


def readings(world: World, timeline: Timeline) -> str:
    rows = [
        f'<tr><td class="hint">{s.start:g} s</td><td>{reading(world, s.prompts, not s.start)}</td></tr>'
        for s in timeline.segments[:MAX_ROWS]
    ]
    more = len(timeline.segments) - MAX_ROWS
    return f"<table>{''.join(rows)}</table>" + (f'<span class="hint">and {more} more</span>' if more > 0 else "")


def fault(error: object) -> str:
    return f'<span class="fault">{escape(str(error))}</span>'


def report(rows: Sequence[Mapping[str, Any]]) -> str:
    keys = [key for key in COLUMNS if key in rows[0]]
    head = "".join(f"<th>{COLUMNS[key][0]}</th>" for key in keys)
    cells = [["n/a" if row[key] is None else escape(format(row[key], COLUMNS[key][1])) for key in keys] for row in rows]
    body = "".join(f"<tr><td>{'</td><td>'.join(row)}</td></tr>" for row in cells[::-1])
    return f"<table><tr>{head}</tr>{body}</table>"

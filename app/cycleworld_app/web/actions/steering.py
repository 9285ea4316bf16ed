"""Acting on the video that is shown: live prompts, edits, disturbances, branches and a look at the cycle."""

from contextlib import suppress
from html import escape

import gradio as gr

from cycleworld_app.plots import steps_chart
from cycleworld_app.web import form, screen, views
from cycleworld_app.web.actions import settings
from cycleworld_app.web.form import Values
from cycleworld_app.web.screen import Changes
from cycleworld_app.web.tab import Entry, Tab
from cycleworld_core.errors import Refusal, require
from cycleworld_core.io.notation import parse_blend
from cycleworld_core.playground.labels import describe, was_guided
from cycleworld_core.playground.planning import first_chunks
from cycleworld_core.playground.session import Session
from cycleworld_core.sampling.inspection import inspect_chunk


def say(tab: Tab, values: Values) -> Changes:
    return _say(tab, values["live"] or "") | {"live": ""}


def say_quick_prompt(tab: Tab, values: Values) -> Changes:
    return _say(tab, values["event"]["value"])


def _say(tab: Tab, text: str) -> Changes:
    entry, blend = tab.entry, parse_blend(text)
    session = entry.session
    chunks = session.say(blend)
    times = f"From {session.seconds_at(chunks.start):.4g} s to {session.seconds_at(chunks.stop):.4g} s"
    entry.notice = f"{times}: {views.reading(session.world, blend, chunks.start == 0)}"
    return _watch_it_act(tab)


def disturb(tab: Tab, values: Values) -> Changes:
    entry, disturbance = tab.entry, form.disturbance(values)
    session = entry.session
    n = session.disturb(disturbance)
    damage = f"{disturbance.kind}, {values['region']}, strength {disturbance.strength:g}"
    entry.notice = escape(f"Chunk {n}, at {session.seconds_at(n):.4g} s, is disturbed: {damage}.")
    if getattr(session.guidance, "target", None) == "noisy" and disturbance.kind == "erase":
        entry.notice += views.hint(" With the noisy target, the erasure follows each nudge. Try the clean one.")
    return _watch_it_act(tab)


def _watch_it_act(tab: Tab) -> Changes:
    """Steering acts on the next new chunk, so a player that was paused or rewound goes on from there."""
    entry = tab.entry
    entry.running, entry.note = True, ""
    tab.order(play=True, at_least=entry.video.sides[0].picture_count(max(0, entry.video.made - 2)))
    return screen.status(tab)


def retime(tab: Tab, values: Values) -> Changes:
    """An edit of the plan acts from the next chunk on. While the plan has a fault, the last good one holds."""
    entry, planned = tab.shown, [values[name] for name in form.PLAN]
    if not (entry and isinstance(entry.video, Session)) or entry.settings["world"] != values["world"]:
        return {}
    if planned != entry.planned:
        with suppress(Refusal):  # `views.plan` shows it beside the box.
            entry.video.retime(form.timeline(values, entry.video.world))
            entry.planned, entry.notice = planned, ""
            entry.settings |= {name: values[name] for name in form.PLAN}
            if entry.video.finished:
                tab.halt()
            return screen.status(tab)
    return {}


def branch(tab: Tab, values: Values) -> Changes:
    values = settings.with_cgi_for_rival(values)
    entry, text = tab.entry, (values["branch_prompt"] or "").strip()
    parent, prompt = entry.session, parse_blend(text) if text else None
    at = form.whole_number("The chunk to branch at", values["branch_at"], 0, parent.made)
    require(at < parent.length, "That is the end of the video. Branch earlier, or make the video longer.")
    session = parent.branch(at, prompt, bool(values["keep_later"]))
    session = session.continued_by(tab.world(values), form.seed(values), tab.rival(values))

    at = session.made
    where = f"branch of video {entry.number} at {session.seconds_at(at):.4g} s"
    sentences = [f"A {where}{escape(_differences(parent, session))}."]
    if prompt:
        sentences.append(f"Its prompt: {views.reading(session.world, prompt, at == 0)}.")
    prompts = sum(start > at for start in first_chunks(session.timeline, session.world))
    disturbances = sum(n >= at for n in session.disturbances)
    if prompts or disturbances:
        sentences.append(f"It keeps {_count(prompts, 'later prompt')} and {_count(disturbances, 'disturbance')}.")
    child = Entry(session, form.settings(values), where, " ".join(sentences), running=True)
    tab.add(child, picture=session.sides[0].picture_count(max(0, at - 1)))
    return screen.everything(tab) | {"cgi": values["cgi"]}


def _differences(parent: Session, child: Session) -> str:
    old, new = parent.sides[0].traits, child.sides[0].traits
    changes = [words or f"no {name}" for name, words in new.items() if words != old[name]]
    if child.rival and not child.rival.same_as(parent.rival):
        changes.append("a new left side")
    if parent.rival and not child.rival:
        changes.append("no left side")
    return f", with {' and '.join(changes)}" if changes else ""


def _count(number: int, thing: str) -> str:
    return f"{number or 'no'} {thing}{'' if number == 1 else 's'}"


def inspect(tab: Tab, values: Values) -> Changes:
    entry = tab.entry
    session = entry.session
    require(session.made > 1, "The cycle starts at the second chunk. Play on a little.")
    index = form.whole_number("The chunk to inspect", values["inspect_at"], 1, session.made - 1)
    if session.world.generator.config.full_size:  # The inspection builds a cache of its own.
        require(not tab.slots.ask(tab), "Others are generating. Try again in a moment.")
        session.release()
    n = len(session.sides) - 1 if values["inspect_side"] == "left" else 0
    side, place = session.sides[n], session.places[n]
    chunk, local = side.history[index], side.world.need_corrector().kind == "local"
    inspection = inspect_chunk(side.rollout, index)
    whose = f"Video {entry.number}, {place} side" if place else f"Video {entry.number}"
    title = f"{whose}, chunk {index} at {session.seconds_at(index):.4g} s: {describe(chunk.guidance, True)}"
    steps = gr.update(value=steps_chart(inspection, was_guided(chunk)), visible=True)
    return {"cycle": views.cycle(title, inspection, local), "steps": steps}

"""Making videos, playing them, and returning to them."""

from html import escape

from cycleworld_app.web import form, screen
from cycleworld_app.web.actions import settings
from cycleworld_app.web.actions.steering import retime
from cycleworld_app.web.form import Values
from cycleworld_app.web.screen import Changes
from cycleworld_app.web.tab import Entry, Tab
from cycleworld_core.errors import explain, require
from cycleworld_core.io.start import read_start
from cycleworld_core.playground.labels import acts
from cycleworld_core.playground.session import Session

BACKLOG = 2  # chunks per message, when the player asks for some that are already made


def play(tab: Tab, values: Values) -> Changes:
    """Begin a new video."""
    values = settings.with_cgi_for_rival(values)
    world, start = tab.world(values), tab.starts.get(values["world"])
    latents = read_start(world, start) if start else None
    session = Session.begin(world, form.timeline(values, world), form.seed(values), latents, tab.rival(values))
    remarks = [settings.stretch_warning(tab, values)]
    if start:
        remarks.append("It begins with the start that you gave.")
    if values["rival"] == form.CGI_OFF and not acts(tab.guidance(values)):
        remarks.append("Both sides are the same until you turn CGI on.")
    notice = escape(" ".join(remarks).strip())
    tab.add(Entry(session, form.settings(values), notice=notice, running=True))
    return screen.everything(tab) | {"cgi": values["cgi"]}


def play_side_by_side(tab: Tab, values: Values) -> Changes:
    if values["rival"] == form.NO_RIVAL:
        _, *choices = form.rivals(tab.worlds, values["world"])
        require(choices, "This world has no corrector and one variant, so compare two of your videos under Videos.")
        values = values | {"rival": choices[0]}
    values = values | {"cgi": values["cgi"] or values["rival"] == form.CGI_OFF}
    return play(tab, values) | {"rival": values["rival"]}


def pull(tab: Tab, values: Values) -> Changes:
    """The player asks for a chunk. The one after the last is made now, with the guidance as it stands."""
    entry, asked = tab.shown, values["event"]
    if entry is None or entry.id != asked["id"]:
        return screen.everything(tab)
    video, wanted = entry.video, max(0, int(asked["chunk"]))
    if wanted < video.made or not entry.running:
        indices = range(wanted, video.made)[:BACKLOG]
        return {"player": screen.message(tab, [screen.packed(video, n, video.pictures(n)) for n in indices])}
    if place := tab.slots.ask(tab):
        entry.note = f"Others are generating. You are number {place} in the queue."
        return {"player": screen.message(tab) | {"waiting": True}}
    return _advance(tab, entry, values)


def _advance(tab: Tab, entry: Entry, values: Values) -> Changes:
    session, chunks = entry.session, []
    try:
        guidance = session.guidance  # It holds while the controls are those of another world.
        if values["world"] == entry.settings["world"]:
            guidance = tab.guidance(values)
            entry.settings |= {name: values[name] for name in form.GUIDANCE}
        if made := session.advance(guidance):
            index, entry.note = made[0].index, ""
            chunks = [screen.packed(session, index, session.pictures(index, [chunk.frames for chunk in made]))]
        else:
            entry.note = f"Two caches do not fit, so one side is made first: chunk {len(session.sides[0])}."
    except Exception as error:  # The player must hear of every failure, or it would wait forever.
        entry.note = explain(error)
        tab.halt()
    if session.finished:
        tab.halt()
    return screen.progress(tab, chunks) if entry.running else screen.status(tab, chunks)


def stop(tab: Tab, values: Values) -> Changes:
    if tab.shown:
        tab.halt()
        tab.order(play=False)
    return screen.status(tab)


def resume(tab: Tab, values: Values) -> Changes:
    """Go on with an unfinished video, also one that was lengthened just now. A finished one plays again."""
    retime(tab, values)
    if entry := tab.shown:
        entry.running = not entry.video.finished
        entry.note = "" if entry.running else entry.note
        tab.order(play=True, picture=0 if values["event"]["atEnd"] and not entry.running else None)
    return screen.status(tab)


def score(tab: Tab, values: Values) -> Changes:
    """The player has come to rest."""
    if (entry := tab.shown) and entry.report[0] != entry.video.made:
        entry.report = entry.video.made, entry.video.report()
    return screen.status(tab)


def return_to_video(tab: Tab, values: Values) -> Changes:
    """The controls go with their video: the one that is left keeps them as they stand."""
    entry = tab.find(values["videos"])
    if entry is tab.shown:
        return {}
    tab.leave_settings(values)
    tab.show(entry)
    return settings.show(tab, entry.settings) | screen.everything(tab)


def play_beside(tab: Tab, values: Values) -> Changes:
    mine, other = tab.entry, tab.find(values["other_video"])
    origin = f"video {other.number} beside video {mine.number}"
    notice = f"Video {other.number} is on the left, and video {mine.number} on the right."
    tab.add(Entry(mine.video.beside(other.video), form.settings(values), origin, notice))
    return screen.everything(tab)

"""Opening a saved run. It plays what was saved, and makes more only when it is resumed."""

from collections.abc import Sequence
from contextlib import suppress
from html import escape
from pathlib import Path

from cycleworld_app import controls
from cycleworld_app.web import form, screen
from cycleworld_app.web.actions import settings
from cycleworld_app.web.form import Values
from cycleworld_app.web.screen import Changes
from cycleworld_app.web.tab import Entry, Tab
from cycleworld_core.cycle.guidance import Guidance
from cycleworld_core.errors import Refusal, require
from cycleworld_core.io.notation import format_timeline
from cycleworld_core.io.recording import FILES, LATENTS, RECORD
from cycleworld_core.io.run import Run
from cycleworld_core.models.world import World
from cycleworld_core.playground.archive import unpack_runs
from cycleworld_core.playground.labels import acts
from cycleworld_core.playground.session import Rival, Session
from cycleworld_core.playground.sides import Generated, Recorded
from cycleworld_core.playground.video import Video
from cycleworld_core.sampling.timeline import Segment, Timeline

ORIGIN = "opened from a file"


def open_run(tab: Tab, values: Values) -> Changes:
    runs = _read(tab.keep(values["run"]))
    try:
        video, chosen = _with_weights(tab, runs)
    except Refusal as error:
        recorded = Video([Recorded(run) for run in runs], runs[0].timeline)
        recorded.pictures(0)  # A damaged video is refused here, and not in the player.
        tab.add(Entry(recorded, form.settings(values), ORIGIN, escape(tab.without_paths(error))))
        return screen.everything(tab)
    if isinstance(video, Session):  # What the controls now give is no change, even if they cannot show all of it.
        video.guidance = tab.guidance(chosen)
    tab.leave_settings(values)
    tab.add(Entry(video, chosen, ORIGIN))
    return settings.show(tab, chosen) | screen.everything(tab)


def _read(paths: Sequence[Path]) -> list[Run]:
    folder = paths[0].parent
    if len(paths) == 1 and paths[0].suffix.lower() == ".zip":
        return unpack_runs(paths[0], folder / "run")
    names = {path.name for path in paths} & set(FILES)
    require({RECORD, LATENTS} < names, "Choose a run's zip, or all of its files.")
    return [Run.load(folder)]


def _with_weights(tab: Tab, runs: Sequence[Run]) -> tuple[Video[Generated], Values]:
    """The runs as a video that can go on, and the settings that made it."""
    run, lora = runs[0], tab.loras.get(runs[0].origin.world)
    world, corrector = tab.worlds.that_made(run.origin, lora)
    chosen = form.defaults(tab.worlds, run.origin.world) | _settings_of(run, world)
    chosen["corrector"] = corrector or chosen["corrector"]
    if len(runs) == 1:
        return Session.open(run, world), chosen
    left = runs[1]
    left_world, left_corrector = tab.worlds.that_made(left.origin, lora)
    same_prompts = [chunk.prompts for chunk in run.chunks] == [chunk.prompts for chunk in left.chunks]
    if run.seed != left.seed or not same_prompts:  # Two videos that were played together.
        return Video([Generated(run.rollout(world)), Generated(left.rollout(left_world))], run.timeline), chosen
    session = Session.open(run, world, (left, left_world))
    return session, chosen | _rival_settings(session.rival or Rival(), world, left_corrector)


def _settings_of(run: Run, world: World) -> Values:
    chosen = {
        "cgi": False,
        "prompts": format_timeline(_as_read_then(run.timeline, world)),
        "seconds": run.timeline.seconds,
        "seed": run.seed,
        "variant": world.variant,
        "width": run.origin.size[0],
        "height": run.origin.size[1],
        "rival": form.NO_RIVAL,
    }
    guidance = run.chunks[-1].guidance
    if isinstance(guidance, Guidance):
        return chosen | controls.guidance_values(world, guidance) | {"cgi": acts(guidance)}
    return chosen


def _rival_settings(rival: Rival, world: World, corrector: str | None) -> Values:
    if rival.world is None:
        return {"rival": form.OTHER_ETA, "rival_eta": rival.eta} if rival.eta else {"rival": form.CGI_OFF}
    if rival.world.variant != world.variant:
        return {"rival": form.OTHER_VARIANT, "rival_variant": rival.world.variant}
    return {"rival": form.OTHER_CORRECTOR, "rival_corrector": corrector}


def _as_read_then(timeline: Timeline, world: World) -> Timeline:
    """A saved prompt that would be read otherwise today gives way to the reading that it had."""
    encoder = world.text_encoder

    def words(text: str, opening: bool) -> str:
        with suppress(Refusal):
            if encoder.read(str(text), opening).text == encoder.read(encoder.recall(text), opening).text:
                return text
        return encoder.recall(text)

    segments = [
        Segment(s.start, {words(text, s.start == 0): weight for text, weight in s.prompts.items()}, s.transition)
        for s in timeline.segments
    ]
    return Timeline(segments, timeline.seconds)

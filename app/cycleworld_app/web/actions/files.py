"""Files in and out. Whatever comes in is checked before it replaces anything."""

import base64
import shutil
from collections.abc import Sequence
from contextlib import suppress
from html import escape
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import gradio as gr

from cycleworld_app import controls
from cycleworld_app.web import form, screen, views
from cycleworld_app.web.actions import settings
from cycleworld_app.web.form import Values
from cycleworld_app.web.screen import Changes
from cycleworld_app.web.tab import Entry, Tab
from cycleworld_core.cycle.guidance import Guidance
from cycleworld_core.errors import Refusal, require
from cycleworld_core.io.notation import format_timeline, parse_timeline
from cycleworld_core.io.run import FILES, LATENTS, RECORD, Run
from cycleworld_core.io.scripts import read_script
from cycleworld_core.io.text import read_text
from cycleworld_core.models.world import World
from cycleworld_core.playground.archive import unpack_runs
from cycleworld_core.playground.export import export, gif_speed
from cycleworld_core.playground.labels import acts
from cycleworld_core.playground.session import Session
from cycleworld_core.playground.sides import Generated, Recorded
from cycleworld_core.playground.video import Video
from cycleworld_core.sampling.timeline import Segment, Timeline

SCRIPT_PARTS = ("script_view", "script_lines", "script_video")
QUICK_EXPORT = 20  # chunks
TABLES = (".json", ".jsonl", ".csv", ".tsv")


def download(tab: Tab, values: Values, ending: str) -> Changes:
    """The file is made at the click, so it always holds the video as it is."""
    entry = tab.entry
    if entry.video.made > QUICK_EXPORT:
        gr.Info("The file is being made. It will download by itself.")
    path = export(entry.video, tab.folder / f"cycleworld-{entry.number}{ending}")
    if ending == ".gif" and (speed := gif_speed(entry.video)) > 1:
        gr.Info(f"To hold the whole video, the GIF runs at {speed}× speed.")
    return {"file": str(path)}


# The start and the LoRA


def upload_start(tab: Tab, values: Values) -> Changes:
    return _take(tab, values, tab.starts, _kept(tab, [values["start"]])[0])


def draw_start(tab: Tab, values: Values) -> Changes:
    path = Path(mkdtemp(dir=tab.folder), "sketch.png")
    path.write_bytes(base64.b64decode(values["event"]["png"]))
    return _take(tab, values, tab.starts, path)


def upload_lora(tab: Tab, values: Values) -> Changes:
    """peft's weights need their config beside them, and then the folder stands for both."""
    first, *others = _kept(tab, values["lora"])
    return _take(tab, values, tab.loras, first.parent if others else first)


def remove_start(tab: Tab, values: Values) -> Changes:
    tab.starts.pop(values["world"], None)
    return settings.show_uploads(tab, values)


def remove_lora(tab: Tab, values: Values) -> Changes:
    tab.loras.pop(values["world"], None)
    return settings.show_uploads(tab, values)


def _take(tab: Tab, values: Values, by_world: dict[str, Path], path: Path) -> Changes:
    """A file that does not work leaves the one before it in place."""
    name, before = values["world"], dict(by_world)
    by_world[name] = path
    try:
        tab.world(values)
        if name in tab.starts:
            settings.start_view(tab, values)
    except Exception:
        del by_world[name]
        by_world.update(before)
        raise
    return settings.show_uploads(tab, values)


def _kept(tab: Tab, uploads: Sequence[dict[str, Any]]) -> list[Path]:
    """Copies in one new folder of the tab, since Gradio clears its own uploads away."""
    folder = mkdtemp(dir=tab.folder)
    return [Path(shutil.copy(upload["path"], folder)) for upload in uploads]


# Prompt files


def upload_script(tab: Tab, values: Values) -> Changes:
    """Plain lines are taken as one timeline, and of a file of several videos the first."""
    (path,) = _kept(tab, [values["script"]])
    videos = len(read_script(path).videos)
    plain = _is_plain_text(path) and "|" not in read_text(path)
    tab.script = path
    return import_script(tab, values | {"script_video": 1, "script_lines": plain}) | {
        "script_lines": gr.update(value=plain, visible=plain and videos > 1),
        "script_video": gr.update(value=1, visible=videos > 1 and not plain, info=f"It holds {videos:,}."),
    }


def import_script(tab: Tab, values: Values) -> Changes:
    if tab.script is None:
        return {}
    changes = {"script_video": gr.update(visible=not values["script_lines"])}
    try:
        return changes | _imported(tab, tab.script, values)
    except Refusal as error:
        problem = f"{tab.script.name} was not imported. {tab.without_paths(error)}"
        return changes | {"script_view": views.fault(problem)}


def _imported(tab: Tab, path: Path, values: Values) -> Changes:
    script, world = read_script(path), tab.worlds.get(values["world"])
    if values["script_lines"]:
        prompts = read_text(path).strip()
        timeline, what = parse_timeline(prompts, controls.EVERY.checked(values["every"]), None), "all lines"
    else:
        number = form.whole_number("The video to import", values["script_video"], 1, len(script.videos))
        timeline, what = script.videos[number - 1], f"video {number} of {len(script.videos)}"
        prompts = format_timeline(timeline)
    limit = controls.DURATION.high
    require(timeline.seconds <= limit, f"It lasts {timeline.seconds:g} s, and the page plays up to {limit} s.")
    timeline.check(world)
    plan = {"prompts": prompts, "seconds": timeline.seconds}
    form.timeline(values | plan, world)  # It must also read back from the box.
    skipped = f" Not applied: {', '.join(sorted(script.not_applied))}." if script.not_applied else ""
    done = f"Imported {what} from {path.name}, {timeline.seconds:g} s long. Press Play.{skipped}"
    return plan | {"script_view": escape(done)}


def _is_plain_text(path: Path) -> bool:
    return path.suffix.lower() not in TABLES


# Runs


def open_run(tab: Tab, values: Values) -> Changes:
    """It plays what was saved, and makes more only when it is resumed."""
    runs = _read_runs(_kept(tab, values["run"]))
    origin = "opened from a file"
    try:
        video, chosen = _with_weights(tab, runs)
    except Refusal as error:
        recorded = Video([Recorded(run) for run in runs], runs[0].timeline)
        recorded.pictures(0)  # A damaged video is refused here, and not in the player.
        tab.add(Entry(recorded, settings.of(values), origin, escape(tab.without_paths(error))))
        return screen.everything(tab)
    changes = settings.show(tab, chosen, leaving=values)
    if isinstance(video, Session):  # What the controls now give is no change, even if they cannot show all of it.
        video.guidance = tab.guidance(chosen)
    if tab.shown and tab.shown.settings["world"] == values["world"]:
        tab.shown.settings = settings.of(values)
    tab.add(Entry(video, chosen, origin))
    return changes | screen.everything(tab)


def _read_runs(paths: Sequence[Path]) -> list[Run]:
    folder = paths[0].parent
    if len(paths) == 1 and paths[0].suffix.lower() == ".zip":
        return unpack_runs(paths[0], folder / "run")
    names = {path.name for path in paths}
    require({RECORD, LATENTS} <= names and len(names & set(FILES)) > 2, "Choose a run's zip, or all of its files.")
    return [Run.load(folder)]


def _with_weights(tab: Tab, runs: Sequence[Run]) -> tuple[Video[Generated], Values]:
    """The runs as a video that can go on, and the settings that made it."""
    found = [tab.worlds.that_made(run.origin, tab.loras.get(run.origin.world)) for run in runs]
    (world, corrector), (left_world, left_corrector) = found[0], found[-1]
    run, left = runs[0], runs[-1]
    chosen = form.defaults(tab.worlds, run.origin.world) | _settings_of(run, world) | {"rival": form.NO_RIVAL}
    chosen["corrector"] = corrector or chosen["corrector"]
    if isinstance(guidance := run.chunks[-1].guidance, Guidance):
        chosen |= controls.guidance_values(world, guidance)
    if [(run.seed, chunk.prompts) for chunk in run.chunks] != [(left.seed, chunk.prompts) for chunk in left.chunks]:
        return Video([Generated(run.rollout(world)), Generated(left.rollout(left_world))], run.timeline), chosen
    session = Session.open(run, world, (left, left_world) if len(runs) > 1 else None)
    if session.rival and session.rival.eta is not None:
        chosen |= (
            {"rival": form.OTHER_ETA, "rival_eta": session.rival.eta} if session.rival.eta else {"rival": form.CGI_OFF}
        )
    elif session.rival and left_world.variant != world.variant:
        chosen |= {"rival": form.OTHER_VARIANT, "rival_variant": left_world.variant}
    elif session.rival:
        chosen |= {"rival": form.OTHER_CORRECTOR, "rival_corrector": left_corrector}
    return session, chosen


def _settings_of(run: Run, world: World) -> Values:
    return {
        "cgi": isinstance(guidance := run.chunks[-1].guidance, Guidance) and acts(guidance),
        "prompts": format_timeline(_as_read_then(run.timeline, world)),
        "seconds": run.timeline.seconds,
        "seed": run.seed,
        "variant": run.origin.variant,
        "width": run.origin.size[0],
        "height": run.origin.size[1],
    }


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

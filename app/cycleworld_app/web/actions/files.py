"""Files in and out. Whatever comes in is checked before it replaces anything."""

import base64
import re
from html import escape
from pathlib import Path
from tempfile import mkdtemp

import gradio as gr

from cycleworld_app import controls
from cycleworld_app.web import form, views
from cycleworld_app.web.actions import settings
from cycleworld_app.web.form import Values
from cycleworld_app.web.screen import Changes
from cycleworld_app.web.tab import Tab
from cycleworld_core.errors import Refusal, require
from cycleworld_core.io.notation import format_timeline, parse_timeline
from cycleworld_core.io.scripts import read_script
from cycleworld_core.io.text import read_text
from cycleworld_core.playground.export import export, gif_speed

SCRIPT_PARTS = ("script_view", "script_lines", "script_video")
QUICK_EXPORT = 20  # chunks
INFINITY_ROPE = re.compile(r"\||#\s*\]|\]\s*;")  # Its lines are whole videos, with cuts and subtitles.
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
    return _take(tab, values, tab.starts, tab.keep([values["start"]])[0])


def draw_start(tab: Tab, values: Values) -> Changes:
    path = Path(mkdtemp(dir=tab.folder), "sketch.png")
    path.write_bytes(base64.b64decode(values["event"]["png"]))
    return _take(tab, values, tab.starts, path)


def upload_lora(tab: Tab, values: Values) -> Changes:
    """peft's weights need their config beside them, and then the folder stands for both."""
    first, *others = tab.keep(values["lora"])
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


# Prompt files


def upload_script(tab: Tab, values: Values) -> Changes:
    """Plain lines are taken as one timeline, and of a file of several videos the first."""
    (path,) = tab.keep([values["script"]])
    videos = len(read_script(path).videos)
    plain = path.suffix.lower() not in TABLES and not INFINITY_ROPE.search(read_text(path))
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

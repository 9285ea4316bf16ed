"""All that the page shows of a video. It comes from the tab's entry, and never from the controls."""

import base64
import time
from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby
from typing import Any

import gradio as gr
from plotly.graph_objects import Figure

from cycleworld_app import controls
from cycleworld_app.plots import discrepancy_chart, jpeg, video_chart
from cycleworld_app.web import views
from cycleworld_app.web.tab import Entry, Tab
from cycleworld_core.io.video import Frames
from cycleworld_core.models.world import World
from cycleworld_core.playground.planning import first_chunks
from cycleworld_core.playground.session import Session
from cycleworld_core.playground.sides import Side
from cycleworld_core.playground.video import Video, side_by_side
from cycleworld_core.sampling.timeline import Timeline

Changes = dict[str, Any]
"""New values or updates, by the names that the components have in `Layout`."""
Message = dict[str, Any]
PARTS = ("player", "notice", "scores", "chart", "videos", "other_video", "quick", "cycle", "steps")


def packed(video: Video[Side], index: int, pictures: Sequence[Frames]) -> Message:
    """A chunk travels as one JPEG, its pictures stacked from top to bottom."""
    frames = side_by_side(pictures)
    sheet = base64.b64encode(jpeg(frames.reshape(-1, *frames.shape[2:]))).decode()
    return {"index": index, "count": len(frames), "text": video.caption(index), "jpeg": sheet}


def poster(tab: Tab) -> Message:
    """The player's message while there is no video. The example's first chunk is the same with and without CGI."""
    world = tab.worlds.get(tab.world_name)
    _, is_compared = tab.worlds.guidance(world)
    labels = ["without CGI", "with CGI"] if is_compared else []
    chunks = [_first_picture(world, sides=2 if is_compared else 1)]
    return {"serial": 0, "id": "", "heading": f"{world.card.description}.", "labels": labels, "chunks": chunks}


@lru_cache(maxsize=1)
def _first_picture(world: World, sides: int) -> Message:
    session = Session.begin(world, Timeline({0: world.card.examples[0]}, world.chunk_seconds))
    (pictures,) = session.pictures(0, [chunk.frames for chunk in session.advance(None)])
    return packed(session, 0, [pictures[-1:]] * sides)


def message(tab: Tab, chunks: Sequence[Message] = ()) -> Message:
    """Everything but the pictures is repeated each time, so a lost message does no harm."""
    serial, entry = time.time_ns() // 1000, tab.shown  # The clock goes on through a restart of the server.
    if entry is None:
        return poster(tab) | {"serial": serial}
    video, side = entry.video, entry.video.sides[0]
    return {
        "serial": serial,
        "id": entry.id,
        "cue": tab.cue,
        "running": entry.running,
        "note": entry.note,
        "made": video.made,
        "scored": entry.report[0] == video.made,
        "fps": video.fps,
        "first": side.picture_count(1),
        "each": side.picture_count(2) - side.picture_count(1),
        "length": video.length,
        "heading": side.domain.watch,
        "labels": video.labels[::-1] if video.made else [],
        "segments": _segments(video),
        "chunks": list(chunks),
    }


def _segments(video: Video[Side]) -> list[tuple[int, str]]:
    """The strip under the player: each prompt, and how many chunks it lasts."""
    if not isinstance(video, Session):
        return [(len(list(chunks)), text[:200]) for text, chunks in groupby(map(video.caption, range(video.made)))]
    starts = first_chunks(video.timeline, video.world)
    spans = zip(video.timeline.segments, starts, [*starts[1:], video.length], strict=True)
    return [(end - start, " + ".join(segment.prompts)[:200]) for segment, start, end in spans]


def chart(tab: Tab) -> Figure:
    return video_chart(tab.shown.video) if tab.shown else discrepancy_chart([], controls.EXAMPLE_SECONDS)


def progress(tab: Tab, chunks: Sequence[Message] = ()) -> Changes:
    """After the video has grown, or its plan has changed."""
    entry = tab.shown
    return {
        "player": message(tab, chunks),
        "chart": chart(tab),
        "notice": entry.notice if entry else "",
        "scores": views.scores(entry) if entry else "",
    }


def status(tab: Tab, chunks: Sequence[Message] = ()) -> Changes:
    """After it has started or stopped growing."""
    listed = [(_title(entry), entry.id) for entry in sorted(tab.entries, key=lambda entry: -entry.number)]
    return progress(tab, chunks) | {"videos": gr.update(choices=listed, value=tab.shown and tab.shown.id)}


def everything(tab: Tab) -> Changes:
    """After another video has taken the screen."""
    others = [(_title(entry), entry.id) for entry in reversed(tab.entries) if entry is not tab.shown]
    domain = tab.shown.video.sides[0].domain if tab.shown else tab.worlds.get(tab.world_name).domain
    return status(tab) | {
        "other_video": gr.update(choices=others, value=others[0][1] if others else None),
        "quick": views.buttons(domain.quick_prompts),
        "cycle": "",
        "steps": gr.update(value=None, visible=False),
    }


def _title(entry: Entry) -> str:
    video, side = entry.video, entry.video.sides[0]
    parts = [f"Video {entry.number}", f"{side.world_name}, {side.traits['seed']}", entry.origin]
    if (entry.running and entry.report[0] != video.made) or not video.made:
        parts.append("in the making")
    else:
        parts += [" | ".join(video.labels[::-1]), f"{video.seconds_at(video.made):.4g} s"]
    return " · ".join(filter(None, parts))

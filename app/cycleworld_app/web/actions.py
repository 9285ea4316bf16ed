"""What the page's controls do. An action gets the tab and the controls' values, and returns what to change."""

import shutil
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import gradio as gr

from cycleworld_app.plots import cycle_sheet, steps_chart
from cycleworld_app.web import layout, views
from cycleworld_app.web.shelf import Shelf
from cycleworld_app.web.tab import Tab, packed
from cycleworld_core.cycle.guidance import Guidance
from cycleworld_core.errors import Refusal, explain, require, require_number
from cycleworld_core.io.notation import format_timeline, parse_blend, parse_timeline
from cycleworld_core.io.run import FILES, Run
from cycleworld_core.io.scripts import read_script
from cycleworld_core.io.start import read_start
from cycleworld_core.models.world import World
from cycleworld_core.playground.session import Rival, Session
from cycleworld_core.playground.slots import Slots
from cycleworld_core.randomness import seed_for
from cycleworld_core.sampling.disturbance import Disturbance
from cycleworld_core.sampling.guiding import check_guidance, default_guidance
from cycleworld_core.sampling.inspection import inspect_chunk
from cycleworld_core.sampling.timeline import Timeline

MAX_SECONDS = 600
Values = dict[Any, Any]  # keyed by component
Changes = dict[Any, Any]


class Actions:
    def __init__(self, ui: layout.Layout, shelf: Shelf, slots: Slots, scale: float | None = None) -> None:
        self.ui, self.shelf, self.slots, self.scale = ui, shelf, slots, scale

    # Playing

    def play(self, tab: Tab, v: Values) -> Changes:
        ui, world = self.ui, self._world(tab, v)
        check_guidance(world, self._guidance(v))
        start = read_start(world, v[ui.start]) if v[ui.start] else None
        tab.show(Session.begin(world, self._timeline(v), _whole(v[ui.seed]), start, self._rival(tab, v, world)))
        return {ui.report: "", ui.download: gr.update(value=None, interactive=False), **self._advance(tab, v, 0)}

    def pull(self, tab: Tab, v: Values) -> Changes:
        """The player asks for the chunk after those that it has."""
        asked = v["event"]
        if asked["id"] != tab.video:
            return {self.ui.player: tab.message()}
        return self._advance(tab, v, max(0, int(asked["have"])))

    def stop(self, tab: Tab, v: Values) -> Changes:
        tab.need_session()
        tab.stopped = tab.running or tab.stopped
        self.slots.leave(tab)
        tab.release()
        return {self.ui.player: tab.message()}

    def resume(self, tab: Tab, v: Values) -> Changes:
        tab.stopped, tab.note = False, ""
        return {self.ui.player: tab.message()}

    def wrap_up(self, tab: Tab, v: Values) -> Changes:
        """Once a video has stopped or ended: its scores and its MP4."""
        if not (tab.session and tab.session.made):
            return {}
        video = self._export(tab, "video.mp4")
        return {
            self.ui.report: views.report(tab.session.report()),
            self.ui.download: gr.update(value=video, interactive=True),
        }

    def _advance(self, tab: Tab, v: Values, have: int) -> Changes:
        ui, session = self.ui, tab.session
        if have < len(tab.chunks) or not (session and tab.running):
            return {ui.player: tab.message(tab.backlog(have)), ui.chart: tab.chart()}
        if place := self.slots.ask(tab):
            return {ui.player: tab.message(waiting=f"Others are generating. You are number {place} in the queue.")}
        try:
            made = session.advance(self._guidance(v))
        except Exception as error:  # The player must hear of every failure, or it would wait forever.
            made, tab.stopped, tab.note = [], True, explain(error)
        if not tab.running:
            self.slots.leave(tab)
            tab.release()
        elif not made:
            tab.note = f"Two caches do not fit, so one side is made first: chunk {len(session.sides[0])}."
        else:
            tab.note = ""
        chunks = [packed(made[0], [chunk.frames for chunk in made])] if made else []
        return {ui.player: tab.message(chunks), ui.chart: tab.chart()}

    # Steering

    def say(self, tab: Tab, v: Values, prompt: str | None = None) -> Changes:
        session, blend = tab.need_session(), parse_blend(prompt or v[self.ui.live])
        session.say(blend)
        n = len(session.sides[0])
        heard = f"From {n * session.world.chunk_seconds:g} s: {views.reading(session.world, blend, n == 0)}"
        return {self.ui.heard: heard, self.ui.live: "", self.ui.player: tab.message()}

    def preview(self, tab: Tab, v: Values) -> Changes:
        try:
            world, timeline = self.shelf.get(v[self.ui.world]), self._timeline(v)
            timeline.check(world)
            return {self.ui.reading: views.readings(world, timeline)}
        except Refusal as error:
            return {self.ui.reading: views.fault(error)}

    def retime(self, tab: Tab, v: Values) -> Changes:
        """A finished video that gets longer waits for the player's resume button."""
        if not tab.session:
            return {}
        ended = tab.session.finished
        tab.session.retime(self._timeline(v))
        tab.stopped = (tab.stopped or ended) and not tab.session.finished
        return {self.ui.player: tab.message()}

    def disturb(self, tab: Tab, v: Values) -> Changes:
        ui = self.ui
        tab.need_session().disturb(Disturbance(v[ui.damage], layout.REGIONS[v[ui.region]], v[ui.strength]))
        return {}

    def branch(self, tab: Tab, v: Values) -> Changes:
        parent, at = tab.need_session(), _whole(v[self.ui.branch_at])
        require_number("The chunk to branch at", at, 0, parent.made, whole=True)
        session = parent.branch(at)
        require(not session.finished, "That is the end of the video. Branch earlier, or make the video longer.")
        if prompt := v[self.ui.branch_prompt].strip():
            session.say(parse_blend(prompt))
        tab.show(session, keep=session.made)
        changes = {self.ui.report: "", self.ui.download: gr.update(value=None, interactive=False)}
        return changes | self._advance(tab, v, session.made)

    def inspect(self, tab: Tab, v: Values) -> Changes:
        session = tab.need_session()
        if session.world.card.needs_gpu:  # The inspection builds a cache of its own.
            require(not self.slots.ask(tab), "Others are generating. Try again in a moment.")
            session.release()
        inspection = inspect_chunk(session.sides[0], _whole(v[self.ui.inspect_at]))
        return {self.ui.sheet: cycle_sheet(inspection), self.ui.steps: steps_chart(inspection)}

    def budget(self, tab: Tab, v: Values) -> Changes:
        k, steps = layout.BUDGETS[v[self.ui.budget]]
        available = len(self.shelf.get(v[self.ui.world]).card.sampler.timesteps)
        return {self.ui.k: k, self.ui.first: 1, self.ui.last: min(steps, available)}

    def choose_world(self, tab: Tab, v: Values) -> Changes:
        ui, world = self.ui, self.shelf.get(v[self.ui.world])
        text, seconds = layout.example(world)
        return {**self._controls(world, default_guidance(world)), ui.prompts: text, ui.seconds: seconds}

    # Files

    def export(self, tab: Tab, v: Values, name: str) -> Changes:
        return {self.ui.exported: self._export(tab, name)}

    def import_script(self, tab: Tab, v: Values) -> Changes:
        ui = self.ui
        if not v[ui.script]:
            return {}
        path, number = Path(v[ui.script]), _whole(v[ui.script_video])
        try:
            script = read_script(path)
        except Refusal as error:
            raise Refusal(str(error).replace(str(path), path.name)) from error
        require_number("The video to import", number, 1, len(script.videos), whole=True)
        timeline = script.videos[number - 1]
        skipped = f" Not applied: {', '.join(sorted(script.not_applied))}." if script.not_applied else ""
        gr.Info(views.escape(f"Imported video {number} of {len(script.videos)}, {timeline.seconds:g} s long.{skipped}"))
        return {ui.prompts: format_timeline(timeline), ui.seconds: timeline.seconds}

    def open_run(self, tab: Tab, v: Values) -> Changes:
        ui, files, folder = self.ui, [Path(name) for name in v[self.ui.run] or ()], Path(mkdtemp(dir=tab.folder))
        packed_runs = [path for path in files if path.suffix.lower() == ".zip"]
        require(
            packed_runs or {*FILES[:2]} <= {path.name for path in files},
            "Choose a run's zip, or all the files in its folder.",
        )
        for path in (path for path in files if path.name in FILES):
            shutil.copy(path, folder)
        try:
            run = Run.unpack(packed_runs[0], folder) if packed_runs else Run.load(folder)
        except Refusal as error:
            raise Refusal(str(error).replace(str(folder), "the run")) from error
        require((folder / "video.mp4").exists(), "This run has no video.mp4.")
        changes = {
            ui.prompts: format_timeline(run.timeline),
            ui.seconds: run.timeline.seconds,
            ui.seed: run.seed,
            ui.run: None,
        }
        try:
            session = Session.open(
                run, self.shelf.get(run.origin.world, run.origin.variant, run.origin.size, _lora(tab, v[ui.lora]))
            )
        except Refusal as error:
            tab.show(None, run, note=str(error))
        else:
            tab.show(session)
            last = run.chunks[-1].guidance
            changes |= self._controls(session.world, last if isinstance(last, Guidance) else None)
            # What the controls now give is no change by the user, even where they cannot show all of a setting.
            shown = {key: x.get("value") if isinstance(x, dict) else x for key, x in changes.items()}
            session.controls = self._guidance(shown)
        return changes | {ui.report: "", ui.player: tab.message(tab.backlog(0)), ui.chart: tab.chart()}

    def _export(self, tab: Tab, name: str) -> str:
        return str(tab.need_session().export(tab.folder / f"cycleworld-{name}"))

    # From the controls' values to the core's types, and back

    def _world(self, tab: Tab, v: Values, variant: str | None = None) -> World:
        ui = self.ui
        return self.shelf.get(
            v[ui.world], variant or v[ui.variant], (_whole(v[ui.width]), _whole(v[ui.height])), _lora(tab, v[ui.lora])
        )

    def _timeline(self, v: Values) -> Timeline:
        require_number("The duration, in seconds,", v[self.ui.seconds], 0.1, MAX_SECONDS)
        return parse_timeline(v[self.ui.prompts], v[self.ui.every], v[self.ui.seconds])

    def _guidance(self, v: Values) -> Guidance | None:
        ui = self.ui
        window = _whole(v[ui.first]), _whole(v[ui.last])
        return Guidance(v[ui.eta], _whole(v[ui.k]), window, v[ui.target], self.scale) if v[ui.cgi] else None

    def _rival(self, tab: Tab, v: Values, world: World) -> Rival | None:
        match v[self.ui.rival]:
            case layout.CGI_OFF | layout.OTHER_ETA as choice:
                world.need_corrector()
                return Rival(eta=0 if choice == layout.CGI_OFF else v[self.ui.rival_eta])
            case layout.OTHER_VARIANT:
                require(v[self.ui.rival_variant] != world.variant, f"Both sides would be the variant {world.variant}.")
                return Rival(world=self._world(tab, v, v[self.ui.rival_variant]))
        return None

    def _controls(self, world: World, guidance: Guidance | None) -> Changes:
        ui, variants = self.ui, self.shelf.variants(world.card.name)
        return {
            ui.world: world.card.name,
            ui.variant: gr.update(choices=variants, value=world.variant),
            ui.rival_variant: gr.update(choices=variants, value=variants[-1]),
            ui.width: world.card.size[0],
            ui.height: world.card.size[1],
            **{getattr(ui, name): gr.update(**x) for name, x in layout.guidance_settings(world, guidance).items()},
            ui.heard: views.about(world),
            ui.pull_row: gr.update(visible=views.has_physics(world)),
        }


def _lora(tab: Tab, files: list[str] | None) -> str | None:
    """Uploads land in separate folders, and peft's weights need their config beside them."""
    if len(files or ()) < 2:
        return files[0] if files else None
    folder = tab.folder / f"lora-{seed_for(files):x}"
    folder.mkdir(exist_ok=True)
    for file in files or ():
        shutil.copy(file, folder)
    return str(folder)


def _whole(number: Any) -> Any:
    """Number boxes give floats. Anything but a whole one is left for the core to refuse."""
    return int(number) if isinstance(number, float) and number.is_integer() else number

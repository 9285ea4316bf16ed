"""The page, wired up and served."""

import threading
import time
from collections.abc import Callable, Hashable
from functools import partial
from html import escape
from typing import Any

import gradio as gr

from cycleworld_app.web import layout
from cycleworld_app.web.actions import Actions, Changes, Values
from cycleworld_app.web.shelf import Shelf
from cycleworld_app.web.tab import Tab
from cycleworld_core.cycle.guidance import Guidance
from cycleworld_core.errors import Refusal, explain
from cycleworld_core.playground.slots import Slots

FORGET_AFTER = 6 * 3600  # seconds: for a tab whose closing went unnoticed
TO_TOP = "() => window.scrollTo({top: 0, behavior: 'smooth'})"


class Tabs:
    """The open tabs, by Gradio's session hash."""

    def __init__(self, slots: int, patience: float) -> None:
        self.open: dict[str, Tab] = {}
        self.slots = Slots(slots, self._rest, patience)
        self._lock = threading.Lock()

    def get(self, key: str) -> Tab:
        with self._lock:
            tab = self.open[key] = self.open.get(key) or Tab()
            tab.used = time.monotonic()
            stale = [other for other, each in self.open.items() if tab.used - each.used > FORGET_AFTER]
        for other in stale:
            self.close(other)
        return tab

    def close(self, key: str) -> None:
        with self._lock:
            tab = self.open.pop(key, None)
        if tab:
            self.slots.leave(tab)
            with tab.lock:
                tab.close()

    @staticmethod
    def _rest(tab: Hashable) -> None:
        assert isinstance(tab, Tab)
        if tab.lock.acquire(blocking=False):
            tab.release()
            tab.lock.release()


def build(shelf: Shelf, guidance: Guidance | None) -> tuple[gr.Blocks, Tabs]:
    tabs = Tabs(1, patience=60) if shelf.offers_full_size else Tabs(4, patience=5)
    with gr.Blocks(title="Cycle-World", analytics_enabled=False, delete_cache=(600, FORGET_AFTER)) as page:
        ui = layout.Layout(shelf, guidance)
        _wire(ui, Actions(ui, shelf, tabs.slots, guidance.scale if guidance else None), tabs)

        def closed(request: gr.Request) -> None:
            tabs.close(str(request.session_hash))

        page.unload(closed)
    return page, tabs


def _wire(ui: layout.Layout, actions: Actions, tabs: Tabs) -> None:
    def on(
        triggers: list[Any],
        action: Callable[[Tab, Values], Changes],
        inputs: set[Any],
        outputs: set[Any],
        queue: str = "engine",
        **options: Any,
    ) -> None:
        def handle(values: Values, request: gr.Request, event: gr.EventData) -> Any:
            tab = tabs.get(str(request.session_hash))
            try:
                with tab.lock:
                    return action(tab, {**values, "event": event._data}) or gr.skip()
            except Exception as error:
                raise gr.Error(escape(explain(error)), title="Cannot do that", print_exception=False) from error

        if queue == "files" and actions.shelf.first.device.type == "mps":  # They decode, and MPS takes one thread.
            queue = "engine"
        # One queue for all that runs the networks: two at once on a CPU are slower than in turn.
        settings = {
            "concurrency_id": queue,
            "concurrency_limit": 1 if queue == "engine" else 4,
            "show_progress": "hidden",
        }
        for trigger in triggers:
            trigger(handle, inputs or {ui.seed}, list(outputs), api_visibility="private", **{**settings, **options})

    guidance = {ui.cgi, ui.eta, ui.k, ui.first, ui.last, ui.target}
    plan = {ui.prompts, ui.every, ui.seconds}
    world = {ui.world, ui.variant, ui.width, ui.height}
    screen = {ui.player, ui.chart}
    fresh = screen | {ui.report, ui.download}
    controls = guidance | world | plan | {ui.rival_variant, ui.heard, ui.pull_row}
    everything = guidance | plan | world | {ui.seed, ui.start, ui.lora, ui.rival, ui.rival_eta, ui.rival_variant}

    on([ui.play.click, ui.compare.click, ui.player.begin], actions.play, everything, fresh)
    on([ui.player.pull], actions.pull, guidance, screen, trigger_mode="multiple")
    on([ui.stop.click], actions.stop, set(), {ui.player}, "light")
    on([ui.player.resume], actions.resume, set(), {ui.player}, "light")
    on([ui.player.halt], actions.wrap_up, set(), {ui.report, ui.download}, "files", trigger_mode="always_last")
    spoken = {ui.heard, ui.live, ui.player}
    on([ui.live.submit], actions.say, {ui.live}, spoken, "light")
    for button, prompt in zip(ui.pulls, layout.PULLS.values(), strict=True):
        on([button.click], partial(actions.say, prompt=prompt), set(), spoken, "light")
    on(
        [each.change for each in plan],
        actions.preview,
        plan | {ui.world},
        {ui.reading},
        "light",
        trigger_mode="always_last",
    )
    edited = [ui.prompts.blur, ui.every.blur, ui.every.submit, ui.seconds.blur, ui.seconds.submit]
    on(edited, actions.retime, plan, {ui.player}, "light", trigger_mode="always_last")
    on([ui.disturb.click], actions.disturb, {ui.damage, ui.region, ui.strength}, {ui.heard}, "light")
    on([ui.branch.click], actions.branch, guidance | {ui.branch_at, ui.branch_prompt}, fresh)
    on([ui.inspect.click], actions.inspect, {ui.inspect_at}, {ui.sheet, ui.steps})
    on([ui.world.input], actions.choose_world, {ui.world}, controls, show_progress="full")
    for name, button in ui.exports.items():
        on([button.click], partial(actions.export, name=name), set(), {ui.exported}, "files", show_progress="full")
    on([ui.script.upload, ui.script_video.change], actions.import_script, {ui.script, ui.script_video}, plan, "files")
    on([ui.run.upload], actions.open_run, {ui.run, ui.lora}, controls | fresh | {ui.seed, ui.run})

    # These run in the browser alone.
    ui.first.input(None, [ui.first, ui.last], ui.last, js="(first, last) => Math.max(first, last)")
    ui.last.input(None, [ui.first, ui.last], ui.first, js="(first, last) => Math.min(first, last)")
    ui.rival.input(None, [ui.rival, ui.cgi], ui.cgi, js=f"(rival, on) => on || rival === '{layout.CGI_OFF}'")
    gr.on([ui.compare.click, ui.branch.click, ui.disturb.click, ui.run.upload], None, js=TO_TOP)
    on([ui.budget.input], actions.budget, {ui.budget, ui.world}, {ui.k, ui.first, ui.last}, "light")


def serve(
    shelf: Shelf, guidance: Guidance | None, host: str | None, port: int | None, **options: Any
) -> tuple[gr.Blocks, Tabs]:
    """Gradio listens on localhost unless `host` or GRADIO_SERVER_NAME says otherwise."""
    page, tabs = build(shelf, guidance)
    fonts = {"font": ["system-ui", "sans-serif"], "font_mono": ["ui-monospace", "monospace"]}
    try:
        page.launch(
            server_name=host,
            server_port=port,
            share=False,
            run_history=False,
            ssr_mode=False,
            max_file_size="4gb" if shelf.offers_full_size else "200mb",
            theme=gr.themes.Default(primary_hue="indigo", **fonts).set(body_text_color_subdued="*neutral_500"),
            css=layout.resource("page.css"),
            footer_links=[],
            **options,
        )
    except OSError as error:
        raise Refusal(
            f"Cannot listen on {host or 'localhost'}, port {port or 7860}. Choose another --port or --host."
        ) from error
    return page, tabs

"""The page, wired up and served."""

import json
import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from html import escape
from typing import Any

import gradio as gr

from cycleworld_app.web import form, screen
from cycleworld_app.web.actions import files, playing, runs, settings, steering
from cycleworld_app.web.form import Values
from cycleworld_app.web.layout import Layout, resource
from cycleworld_app.web.screen import Changes
from cycleworld_app.web.tab import FORGET_AFTER, Tab, Tabs
from cycleworld_app.web.worlds import WorldLoader
from cycleworld_core.errors import Refusal, explain

Action = Callable[[Tab, Values], Changes]
REMEMBERED = (*form.SETTINGS, *form.TOOLS)
WORKERS = 24
LATEST: dict[str, Any] = {"trigger_mode": "always_last"}  # By default, Gradio drops an event while one is pending.
REMEMBER = "(...values) => cycleworld.remember(values)"
TO_TOP = "() => cycleworld.showPlayer()"


class Wiring:
    """Every event brings the tab's key and the controls' values as they were typed, so no value can block it."""

    def __init__(self, ui: Layout, tabs: Tabs) -> None:
        self.ui, self.tabs = ui, tabs
        self._networks = threading.Lock()  # Two at once on a CPU are slower than in turn.

    def components(self, names: Sequence[str]) -> list[Any]:
        return [getattr(self.ui, name) for name in names]

    def on(
        self,
        triggers: Sequence[Any],
        action: Action,
        changes: Sequence[str] = screen.PARTS,
        reads: Sequence[str] = (),
        generates: bool = False,
        **options: Any,
    ) -> Any:
        names = ("key", *REMEMBERED, *reads)
        in_turn = generates or self.tabs.worlds.first.device.type == "mps"  # MPS takes one thread only.

        def handle(request: gr.Request, event: gr.EventData, *given: Any) -> Any:
            values = {**dict(zip(names, given, strict=True)), "event": event._data}
            tab = self.tabs.get(str(values["key"]), str(request.session_hash))
            try:
                with tab.lock, self._networks if in_turn else nullcontext():
                    return {getattr(self.ui, name): x for name, x in action(tab, values).items()} or gr.skip()
            except Exception as error:  # gr.Error would also cover every output with the word "Error".
                gr.Warning(escape(tab.without_paths(explain(error))), title="Cannot do that")
                return gr.skip()

        defaults = {"js": "(_, ...values) => [cycleworld.key, ...values]", "show_progress": "hidden"}
        listen = triggers[0] if len(triggers) == 1 else partial(gr.on, list(triggers))  # gr.on takes no custom event.
        return listen(
            handle, self.components(names), self.components(list(dict.fromkeys(changes))),
            preprocess=False, api_visibility="private", concurrency_id="page", concurrency_limit=WORKERS,
            **defaults | options,
        )  # fmt: skip


def _wire(page: gr.Blocks, wiring: Wiring) -> None:
    ui, on = wiring.ui, wiring.on
    everything = (*screen.PARTS, *settings.PARTS)

    # The browser keeps the controls' values, and hands them back when the page loads again.
    remembered, names = wiring.components(REMEMBERED), json.dumps(REMEMBERED)
    recall = "(_, ...values) => [cycleworld.key, ...values.slice(0, -1), cycleworld.recall()]"
    loaded = on([page.load], settings.restore, (*everything, *form.TOOLS), ["saved"], js=recall)
    loaded.then(None, js=f"() => cycleworld.begin({names})")
    gr.on([each.change for each in remembered], None, remembered, js=REMEMBER)

    starting = (*screen.PARTS, "cgi", "rival")
    on([ui.play.click, ui.play_start.click], playing.play, starting)
    on([ui.player.begin], playing.play, starting)
    on([ui.compare.click], playing.play_side_by_side, starting)
    on([ui.player.pull], playing.pull, generates=True, trigger_mode="multiple")
    on([ui.stop.click], playing.stop)
    on([ui.player.resume], playing.resume)
    on([ui.player.rest], playing.score, **LATEST)
    on([ui.videos.input], playing.return_to_video, everything, ["videos"], **LATEST)
    on([ui.beside.click], playing.play_beside, reads=["other_video"])

    on([ui.live.submit], steering.say, (*screen.PARTS, "live"), ["live"])
    on([ui.quick.press], steering.say_quick_prompt, **LATEST)
    on([ui.prompts.blur, ui.every.blur, ui.every.submit, ui.seconds.blur, ui.seconds.submit], steering.retime, **LATEST)
    on([ui.disturb.click], steering.disturb)
    on([ui.branch.click], steering.branch, starting)
    on([ui.inspect.click], steering.inspect, ("cycle", "steps"), ["inspect_side"], generates=True)

    remarked = wiring.components((*form.PLAN, "eta", "k", "first", "last", "width", "height"))
    on([each.change for each in remarked], settings.remarks, settings.REMARKS, **LATEST)
    on([ui.width.blur, ui.height.blur], settings.show_uploads, settings.WORLD_PARTS, **LATEST)
    chosen = on([ui.world_choice.input], settings.choose_world, everything, ["world_choice"], **LATEST)
    chosen.then(None, remembered, js=REMEMBER)
    on([ui.corrector.input], settings.choose_corrector, (*form.GUIDANCE, "rival_corrector"), **LATEST)
    on([ui.budget.press], settings.choose_budget, form.GUIDANCE)

    downloads = [(ui.download, ".mp4"), *((button, ending) for ending, button in ui.exports.items())]
    for button, ending in downloads:
        made = on([button.click], partial(files.download, ending=ending), ["file"])
        made.then(None, ui.file, ui.file, js="(file) => cycleworld.download(file)")
    on([ui.start.upload], files.upload_start, settings.WORLD_PARTS, ["start"])
    on([ui.sketch.drawn], files.draw_start, settings.WORLD_PARTS, **LATEST)
    on([ui.sketch.cleared], files.remove_start, settings.WORLD_PARTS)
    on([ui.start_remove.click], files.remove_start, settings.WORLD_PARTS)
    on([ui.lora.upload], files.upload_lora, settings.WORLD_PARTS, ["lora"])
    on([ui.lora_remove.click], files.remove_lora, settings.WORLD_PARTS)
    imported, choices = (*form.PLAN, *files.SCRIPT_PARTS), ["script_lines", "script_video"]
    on([ui.script.upload], files.upload_script, imported, ["script"])
    on([ui.script_lines.input, ui.script_video.input], files.import_script, imported, choices, **LATEST)
    on([ui.run.upload], runs.open_run, everything, ["run"])

    shown_above = (ui.compare, ui.play_start, ui.disturb, ui.branch, ui.beside)
    gr.on([*(button.click for button in shown_above), ui.run.upload], None, js=TO_TOP)


def build(worlds: WorldLoader) -> tuple[gr.Blocks, Tabs]:
    tabs = Tabs(worlds)

    def disconnected(request: gr.Request) -> None:
        tabs.disconnect(str(request.session_hash))

    with gr.Blocks(title="Cycle-World", analytics_enabled=False, delete_cache=(600, FORGET_AFTER)) as page:
        untouched = Tab(worlds, tabs.slots)
        _wire(page, Wiring(Layout(untouched), tabs))
        untouched.close()
        page.unload(disconnected)
    return page, tabs


def serve(
    worlds: WorldLoader, host: str | None = None, port: int | None = None, share: bool = False, **options: Any
) -> tuple[gr.Blocks, Tabs]:
    """Gradio listens on localhost unless `host` or GRADIO_SERVER_NAME says otherwise."""
    page, tabs = build(worlds)
    fonts = {"font": ["system-ui", "sans-serif"], "font_mono": ["ui-monospace", "monospace"]}
    try:
        page.launch(
            server_name=host,
            server_port=port,
            share=share,
            run_history=False,
            ssr_mode=False,
            max_file_size="4gb" if worlds.offers_full_size else "200mb",
            theme=gr.themes.Default(primary_hue="indigo", **fonts).set(body_text_color_subdued="*neutral_500"),
            css=resource("page.css"),
            head=f"<script>{resource('page.js')}</script>",
            footer_links=[],
            **options,
        )
    except OSError as error:
        raise Refusal(
            f"Cannot listen on {host or 'localhost'}, port {port or 7860}. Choose another --port or --host."
        ) from error
    return page, tabs

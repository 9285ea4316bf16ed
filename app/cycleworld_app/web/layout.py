"""The page's controls. `server.py` connects them to `actions/`, which know them by their names here."""

from importlib.resources import files
from typing import Any

import gradio as gr

from cycleworld_app import controls
from cycleworld_app.controls import Number
from cycleworld_app.web import form, screen, views
from cycleworld_app.web.actions import settings
from cycleworld_app.web.tab import MAX_VIDEOS, Tab

EXPORTS = {"MP4": ".mp4", "GIF": ".gif", "Strip": ".png", "Table": ".csv", "Timeline": ".json", "Whole run": ".zip"}
PRESS = "element.onclick = ({ target }) => target.value && trigger('press', { value: target.value });"


def resource(name: str) -> str:
    return files(__package__).joinpath(name).read_text("utf-8")


class Layout:
    """Build inside `gr.Blocks`, from a tab that nobody has touched."""

    def __init__(self, tab: Tab) -> None:
        self._worlds, world = tab.worlds, tab.worlds.first
        self._numbers = controls.guidance_numbers(world, tab.worlds.guidance(world)[0])
        self._initial = settings.show(tab, form.defaults(tab.worlds, world.card.name)) | screen.everything(tab)
        gr.HTML(
            "<h1>Cycle-World</h1> "
            "<span>A video model that checks each new chunk by predicting the last one backwards.</span>",
            elem_id="title",
        )
        with gr.Row():
            with gr.Column(scale=3, min_width=300):
                self._stage(tab)
            with gr.Column(scale=2, min_width=300):
                self.chart = gr.Plot(screen.chart(tab), label="Chart", show_label=False, elem_id="chart")
                self._guidance()
        self.scores = gr.HTML("", elem_id="scores")
        with gr.Tabs(elem_id="tools"):
            for title, build in (
                ("Prompts", self._prompts),
                ("Compare", self._compare),
                ("Your start", self._start),
                ("Disturb", self._disturb),
                ("Branch", self._branch),
                ("See the cycle", self._cycle),
                ("World", self._world),
                ("Videos", self._videos),
            ):
                with gr.Tab(title, render_children=True):  # A tab that mounts late can lose its first input.
                    build()
        self.key, self.saved = gr.Textbox(visible=False), gr.Textbox(visible=False)
        self.file = gr.File(visible=False)

    def _begins(self, name: str) -> dict[str, Any]:
        """A component's first value and properties, which the first world decides."""
        update = self._initial[name] if isinstance(self._initial[name], dict) else {"value": self._initial[name]}
        return {"elem_id": name, **{key: x for key, x in update.items() if key != "__type__"}}

    def _slider(self, name: str, number: Number) -> gr.Slider:
        limits = {"minimum": number.low, "maximum": number.high, "step": number.step}
        return gr.Slider(
            **limits | self._begins(name), label=number.label, info=number.meaning, min_width=130, buttons=[]
        )

    def _box(self, name: str, number: Number) -> gr.Number:
        return gr.Number(**self._begins(name), label=number.label, info=number.meaning, min_width=90)

    def _stage(self, tab: Tab) -> None:
        template, script = resource("player.html"), resource("player.js")
        self.player = gr.HTML(screen.poster(tab), html_template=template, js_on_load=script, elem_id="player")
        with gr.Row(elem_id="transport"):
            self.play = gr.Button("Play", variant="primary", min_width=70)
            self.stop = gr.Button("Stop", min_width=70)
            self.download = gr.Button("Download MP4", min_width=140)
        self.live = gr.Textbox(
            label="Live prompt", show_label=False, container=False, max_lines=1, submit_btn="Send", elem_id="live",
            placeholder="Type a prompt while it plays",
        )  # fmt: skip
        self.quick = gr.HTML(**self._begins("quick"), js_on_load=PRESS)
        self.notice = gr.HTML("", html_template='<p role="status">${value}</p>', elem_id="notice")

    def _guidance(self) -> None:
        with gr.Group():
            self.cgi = gr.Checkbox(**self._begins("cgi"), label=controls.CGI.label, info=controls.CGI.meaning)
            with gr.Row():
                self.eta, self.k = (self._slider(name, self._numbers[name]) for name in ("eta", "k"))
            with gr.Accordion("Window, target and the paper's budgets", open=False):
                with gr.Row():
                    self.first, self.last = (self._slider(name, self._numbers[name]) for name in ("first", "last"))
                self.target = gr.Radio(
                    list(controls.TARGETS.items()), **self._begins("target"),
                    label=controls.TARGET.label, info=controls.TARGET.meaning,
                )  # fmt: skip
                budgets = views.hint("K × guided steps, at equal cost") + views.buttons({b: b for b in form.BUDGETS})
                self.budget = gr.HTML(budgets, js_on_load=PRESS, elem_id="budget")
        self.guidance_fault = gr.HTML(**self._begins("guidance_fault"))

    def _prompts(self) -> None:
        with gr.Row():
            with gr.Column(scale=3, min_width=300):
                self.prompts = gr.Textbox(
                    **self._begins("prompts"), lines=4, max_lines=16, label="Prompts, one per line",
                    info="End a line with `[3s]` for its own duration, or `[3s, fade 1s]` to ease in. "
                    "Blend with `first (70%) + second (30%)`. Edits reach the video from its next chunk.",
                )  # fmt: skip
                with gr.Row():
                    self.every = self._box("every", controls.EVERY)
                    self.seconds = self._box("seconds", controls.DURATION)
                    self.seed = self._box("seed", controls.SEED)
            with gr.Column(scale=2, min_width=300):
                self.about = gr.HTML(**self._begins("about"))
                self.reading = gr.HTML(
                    **self._begins("reading"), html_template="<b>How the model reads them</b>${value}"
                )
                self.script = gr.UploadButton("Import prompts: JSON, CSV or text", size="md", elem_id="script")
                self.script_view = gr.HTML("", elem_id="script_view")
                self.script_lines = gr.Checkbox(label="Take all its lines as one timeline", visible=False)
                self.script_video = gr.Number(1, label="Video to import", visible=False)

    def _compare(self) -> None:
        self.rival = gr.Radio(
            **self._begins("rival"), label="Compare with",
            info="Play runs the same seed and prompts twice: this choice on the left, your settings on the right.",
        )  # fmt: skip
        with gr.Row():
            self.rival_eta = self._slider("rival_eta", form.RIVAL_ETA)
            self.rival_variant = gr.Radio(**self._begins("rival_variant"), label="The other variant")
            self.rival_corrector = gr.Radio(**self._begins("rival_corrector"), label="The other corrector")
        self.compare = gr.Button("Play side by side", variant="primary")

    def _start(self) -> None:
        with gr.Row():
            template, script = resource("sketch.html"), resource("sketch.js")
            self.sketch = gr.HTML(**self._begins("sketch"), html_template=template, js_on_load=script)
            with gr.Column(min_width=270):
                self.start_view = gr.HTML(**self._begins("start_view"))
            with gr.Column(min_width=270):
                self.start = gr.UploadButton("Start from a picture, clip or array", elem_id="start")
                self.start_remove = gr.Button("Remove the start", **self._begins("start_remove"))
                self.play_start = gr.Button("Play from this start", variant="primary")

    def _disturb(self) -> None:
        with gr.Row():
            self.damage = gr.Radio(
                ["erase", "noise"], value="erase", label="Damage", info="Done to the latent at each denoising step"
            )
            self.region = gr.Dropdown(list(form.REGIONS), value="centre", label="Region", info="Of the picture")
            number = form.STRENGTH
            self.strength = gr.Slider(
                number.low, number.high, 1, step=number.step, label=number.label, info=number.meaning, buttons=[]
            )
        self.disturb = gr.Button("Disturb the next chunk", variant="primary")

    def _branch(self) -> None:
        with gr.Row():
            self.branch_at = gr.Number(1, label="Branch at chunk", info="Earlier chunks are kept. 0 repeats the video.")
            self.branch_prompt = gr.Textbox(
                label="With the prompt", max_lines=1, scale=2,
                info="It may stay empty. A changed guidance, seed, variant or comparison applies too.",
            )  # fmt: skip
            self.keep_later = gr.Checkbox(True, label="Keep the later prompts and disturbances")
        self.branch = gr.Button("Branch", variant="primary")

    def _cycle(self) -> None:
        with gr.Row():
            self.inspect_at = gr.Number(1, label="Chunk to inspect", info="The player shows each chunk's number.")
            self.inspect_side = gr.Radio(["left", "right"], value="right", label="Side", info="Of a comparison")
        self.inspect = gr.Button("Show its cycle", variant="primary")
        self.cycle = gr.HTML("", elem_id="cycle")
        self.steps = gr.Plot(label="D at each step", show_label=False, visible=False, elem_id="steps")

    def _world(self) -> None:
        self.world = gr.Textbox(**self._begins("world"), visible=False)
        self.world_choice = gr.Radio(
            self._worlds.playable, **self._begins("world_choice"), label="World",
            info="These settings apply at the next Play. Each world keeps its own.",
        )  # fmt: skip
        with gr.Row():
            self.variant = gr.Radio(**self._begins("variant"), label="Variant", info="Which generator", scale=2)
            self.corrector = gr.Radio(
                **self._begins("corrector"), label="Corrector", info="Which reverse model", scale=2
            )
            self.width, self.height = self._box("width", form.WIDTH), self._box("height", form.HEIGHT)
        self.size_remark = gr.HTML(**self._begins("size_remark"))
        with gr.Row():
            self.lora = gr.UploadButton("Add a LoRA: one file, or peft's two", file_count="multiple", elem_id="lora")
            self.lora_remove = gr.Button("Remove the LoRA", **self._begins("lora_remove"))
        self.lora_view = gr.HTML(**self._begins("lora_view"))
        gr.HTML(views.world_list(self._worlds), elem_id="worlds")

    def _videos(self) -> None:
        self.videos = gr.Radio(
            [], label="Your videos", elem_id="videos",
            info=f"This tab keeps the {MAX_VIDEOS} that you saw last. Choosing one brings back its settings.",
        )  # fmt: skip
        gr.HTML("<b>Save the video that is shown</b>")
        with gr.Row():
            self.exports = {ending: gr.Button(label, size="md", min_width=100) for label, ending in EXPORTS.items()}
        with gr.Row(equal_height=True):
            self.other_video = gr.Dropdown([], label="Compare it with", filterable=False, scale=3, min_width=280)
            self.beside = gr.Button("Play the two together")
        self.run = gr.UploadButton("Open a run: its zip, or its three files", file_count="multiple", elem_id="run")

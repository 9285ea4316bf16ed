"""The page's controls. `actions.py` says what they do."""

from importlib.resources import files
from typing import Any

import gradio as gr

from cycleworld_app.plots import discrepancy_chart
from cycleworld_app.web import views
from cycleworld_app.web.shelf import Shelf
from cycleworld_app.web.tab import poster
from cycleworld_core.cycle.guidance import Guidance
from cycleworld_core.models.world import World
from cycleworld_core.sampling.rollout import Rollout
from cycleworld_core.sampling.timeline import Timeline

EVERY = 6
NO_RIVAL, CGI_OFF, OTHER_ETA, OTHER_VARIANT = RIVALS = ("nothing", "CGI off", "another η", "another variant")
BUDGETS = {"1×4": (1, 4), "2×2": (2, 2), "4×1": (4, 1)}  # K, and the number of guided steps
REGIONS = {
    "left half": (0, 0, 0.5, 1),
    "right half": (0.5, 0, 1, 1),
    "top half": (0, 0, 1, 0.5),
    "bottom half": (0, 0.5, 1, 1),
    "everything": (0, 0, 1, 1),
}
EXPORTS = {
    "MP4": "video.mp4",
    "GIF": "video.gif",
    "Discrepancies": "discrepancy.csv",
    "Timeline": "timeline.json",
    "Whole run": "run.zip",
}
PULLS = {way: f"gravity pulls {way}" for way in ("down", "up", "left", "right")} | {"float": "no gravity"}


def resource(name: str) -> str:
    return files(__package__).joinpath(name).read_text("utf-8")


def example(world: World) -> tuple[str, int]:
    prompts = world.card.examples[:4]
    return "\n".join(prompts), EVERY * len(prompts)


def guidance_settings(world: World, guidance: Guidance | None) -> dict[str, dict[str, Any]]:
    """How each of the guidance controls shows these settings."""
    g, steps = guidance or Guidance(), len(world.card.sampler.timesteps)
    first, last = g.window or (1, steps)
    return {
        "cgi": {"value": guidance is not None, "interactive": world.corrector is not None},
        "eta": {"value": g.eta, "maximum": max(100, g.eta)},
        "k": {"value": g.k or 1, "maximum": max(8, g.k)},
        "first": {"value": first, "maximum": max(2, steps)},
        "last": {"value": last, "maximum": max(2, steps)},
        "target": {"value": g.target},
    }


class Layout:
    """Build inside `gr.Blocks`."""

    def __init__(self, shelf: Shelf, guidance: Guidance | None) -> None:
        world = shelf.first
        gr.HTML(
            "<h1>Cycle-World</h1>"
            "<span>A video model that checks each new chunk by predicting the last one backwards.</span>",
            elem_id="title",
        )
        with gr.Row():
            with gr.Column(scale=1, min_width=340):
                self._stage(world)
            with gr.Column(scale=1, min_width=340):
                self.chart = gr.Plot(discrepancy_chart([], example(world)[1]), show_label=False, elem_id="chart")
                self._guidance(world, guidance)
        self.report = gr.HTML(elem_id="report")
        with gr.Tabs():  # Rendered at once: a tab that mounts late can lose its first input.
            with gr.Tab("Prompts", render_children=True):
                self._prompts(world)
            with gr.Tab("Compare", render_children=True):
                self._compare(shelf)
            with gr.Tab("Branch", render_children=True):
                self._branch()
            with gr.Tab("See the cycle", render_children=True):
                self._cycle()
            with gr.Tab("Disturb", render_children=True):
                self._disturb()
            with gr.Tab("World", render_children=True):
                self._world(shelf)
            with gr.Tab("Files", render_children=True):
                self._files()

    def _stage(self, world: World) -> None:
        first = Rollout(world).step(world.card.examples[0])
        self.player = gr.HTML(
            poster(first), html_template=resource("player.html"), js_on_load=resource("player.js"), elem_id="player"
        )
        with gr.Row():
            self.play = gr.Button("Play", variant="primary", min_width=80)
            self.stop = gr.Button("Stop", min_width=80)
            self.download = gr.DownloadButton("Download MP4", interactive=False, min_width=150)
        self.live = gr.Textbox(
            label="Live prompt", show_label=False, container=False, max_lines=1, submit_btn=True,
            placeholder="Type a prompt while it plays, and press Enter",
        )  # fmt: skip
        with gr.Row(visible=views.has_physics(world)) as self.pull_row:
            self.pulls = [gr.Button(label, size="sm", min_width=40) for label in PULLS]
        self.heard = gr.HTML(views.about(world), elem_id="heard")

    def _guidance(self, world: World, guidance: Guidance | None) -> None:
        shown = guidance_settings(world, guidance)
        with gr.Group():
            self.cgi = gr.Checkbox(
                **shown["cgi"], label="Cycle-guided inference (CGI)",
                info="Nudge each chunk until the one before can be predicted from it. Changes act on the next chunk.",
            )  # fmt: skip
            with gr.Row():
                self.eta = gr.Slider(0, **shown["eta"], step=0.5, label="η", info="Size of each nudge")
                self.k = gr.Slider(1, **shown["k"], step=1, label="K", info="Nudges per denoising step")
            with gr.Row():
                self.first = gr.Slider(1, **shown["first"], step=1, label="Window from", info="First guided step")
                self.last = gr.Slider(1, **shown["last"], step=1, label="Window to", info="Last guided step")
            with gr.Accordion("Target and the paper's budgets", open=False):
                choices = [("noisy latent, as in the paper", "noisy"), ("clean estimate, cheaper", "clean")]
                self.target = gr.Radio(choices, **shown["target"], label="Target", info="What the nudge moves")
                self.budget = gr.Radio(list(BUDGETS), label="Budget", info="K × guided steps, at equal cost")

    def _prompts(self, world: World) -> None:
        text, seconds = example(world)
        with gr.Row():
            with gr.Column(scale=3):
                self.prompts = gr.Textbox(
                    text, lines=4, max_lines=16, label="Prompts, one per line",
                    info="End a line with `[3s]` for its own duration, or `[3s, fade 1s]` to ease in. "
                    "Blend with `first (70%) + second (30%)`. Edits apply to a running video too.",
                )  # fmt: skip
                with gr.Row():
                    self.every = gr.Number(EVERY, label="Switch every", info="Seconds per line", min_width=90)
                    self.seconds = gr.Number(seconds, label="Duration", info="Seconds of video", min_width=90)
                    self.seed = gr.Number(0, label="Seed", info="Fixes all the noise", min_width=90)
            with gr.Column(scale=2):
                gr.Markdown("**How the model reads them**")
                self.reading = gr.HTML(
                    views.readings(world, Timeline.every(EVERY, text.splitlines())), elem_id="reading"
                )

    def _compare(self, shelf: Shelf) -> None:
        variants = shelf.variants(shelf.first.card.name)
        self.rival = gr.Radio(
            RIVALS, value=NO_RIVAL, label="Compare with",
            info="The same seed and prompts run side by side: this choice on the left, your settings on the right.",
        )  # fmt: skip
        with gr.Row():
            self.rival_eta = gr.Slider(0.5, 100, 30, step=0.5, label="The other η", info="For the left side")
            self.rival_variant = gr.Dropdown(
                variants, value=variants[-1], label="The other variant", info="For the left side"
            )
        self.compare = gr.Button("Play side by side", variant="primary")

    def _branch(self) -> None:
        with gr.Row():
            self.branch_at = gr.Number(1, label="Branch at chunk", info="Earlier chunks are kept. 0 repeats the video.")
            self.branch_prompt = gr.Textbox(
                label="With the prompt", info="Leave it empty to keep the prompts, and change only settings.", scale=3
            )
        self.branch = gr.Button("Branch", variant="primary")

    def _cycle(self) -> None:
        self.inspect_at = gr.Number(1, label="Chunk to inspect", info="The player shows each chunk's number.")
        self.inspect = gr.Button("Show its cycle", variant="primary")
        gr.Markdown("Top: the chunk before it. Middle: that chunk, predicted backwards. Bottom: where they differ.")
        self.sheet = gr.Image(
            show_label=False, interactive=False, format="png", buttons=["download", "fullscreen"], elem_id="sheet"
        )
        self.steps = gr.Plot(show_label=False, elem_id="steps")

    def _disturb(self) -> None:
        with gr.Row():
            self.damage = gr.Radio(
                ["erase", "noise"], value="erase", label="Damage", info="Done to the latent while it is made"
            )
            self.region = gr.Dropdown(list(REGIONS), value="bottom half", label="Region", info="Of the picture")
            self.strength = gr.Slider(0, 1, 1, step=0.05, label="Strength", info="1 erases fully, or adds unit noise")
        self.disturb = gr.Button("Disturb the next chunk", variant="primary")

    def _world(self, shelf: Shelf) -> None:
        world = shelf.first
        with gr.Row():
            self.world = gr.Dropdown(
                list(shelf.sources), value=world.card.name, label="World", info="`cycleworld worlds` lists more"
            )
            self.variant = gr.Dropdown(
                shelf.variants(world.card.name), value=world.variant, label="Variant", info="Which generator"
            )
            self.width = gr.Number(world.card.size[0], label="Width", info="Pixels", min_width=90)
            self.height = gr.Number(world.card.size[1], label="Height", info="Pixels", min_width=90)
        with gr.Row():
            self.start = gr.File(label="Start from a picture or clip", height=140, elem_id="start")
            self.lora = gr.File(
                label="LoRA: one file, or peft's two", file_count="multiple", height=140, elem_id="lora"
            )

    def _files(self) -> None:
        with gr.Row():
            self.exports = {name: gr.Button(label, size="md", min_width=110) for label, name in EXPORTS.items()}
        self.exported = gr.File(label="Your file", interactive=False, height=80, elem_id="exported")
        with gr.Row():
            self.script = gr.File(label="Import prompts: JSON, CSV, jsonl or text", height=140, elem_id="script")
            self.run = gr.File(
                label="Open a run: its zip, or its three files", file_count="multiple", height=140, elem_id="run"
            )
        self.script_video = gr.Number(1, label="Video to import", info="Where a file holds several")

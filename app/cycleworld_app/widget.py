"""The playground inside a notebook."""

import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from html import escape
from typing import Any

from cycleworld_app import controls
from cycleworld_app.controls import Control
from cycleworld_app.plots import COLOURS, discrepancy_chart, jpeg, video_chart
from cycleworld_core.cycle.guidance import Guidance
from cycleworld_core.errors import Refusal, explain
from cycleworld_core.io.notation import parse_blend, parse_timeline
from cycleworld_core.io.video import Frames
from cycleworld_core.models.world import World
from cycleworld_core.playground.planning import cut_after
from cycleworld_core.playground.session import Rival, Session
from cycleworld_core.playground.video import side_by_side
from cycleworld_core.sampling.chunk import Chunk
from cycleworld_core.sampling.guiding import default_guidance, preferred_guidance

try:
    import ipywidgets as w
    from plotly.graph_objs._figurewidget import FigureWidget
except ImportError as error:
    raise Refusal("The notebook playground needs: pip install ipywidgets anywidget") from error

WIDTH = 640  # pixels
LABEL = {"description_width": "92px"}


def _described(control: Control) -> dict[str, Any]:
    return {"description": control.label, "tooltip": control.meaning, "style": LABEL}


class Playground(w.VBox):
    """Show it as a cell's last line. It plays in a thread, so its controls act while the notebook is idle.

    Where the world has a default guidance, it begins with the unguided video beside the guided one.
    """

    def __init__(
        self,
        world: World,
        seconds: float = controls.EXAMPLE_SECONDS,
        switch_every: float = controls.SWITCH_EVERY,
        seed: int = 0,
    ) -> None:
        self.world, self.start = world, preferred_guidance(world)
        self.session: Session | None = None
        self._stop, self._lock, self._thread = threading.Event(), threading.Lock(), threading.Thread()

        self.prompts = w.Textarea(controls.example(world)[0], description="Prompts", rows=4, layout={"width": "95%"})
        self.every = w.FloatText(switch_every, **_described(controls.EVERY))
        self.seconds = w.FloatText(seconds, **_described(controls.DURATION))
        self.seed = w.IntText(seed, **_described(controls.SEED))
        self.live = w.Text(
            description="Live prompt", placeholder="Type, then press Enter", continuous_update=False, style=LABEL
        )
        self.live.observe(lambda _: self._say(), "value")
        play, stop = w.Button(description="Play", button_style="primary"), w.Button(description="Stop")
        play.on_click(lambda _: self.play())
        stop.on_click(lambda _: self.stop())

        self.picture = w.Image(format="jpeg", layout={"width": "100%", "max_height": "340px", "object_fit": "contain"})
        self.labels, self.status, self.heard = w.HTML(), w.HTML(escape(world.domain.hint)), w.HTML()
        self.chart = FigureWidget(discrepancy_chart([], seconds)).update_layout(width=WIDTH)
        playing = w.VBox([w.HBox([play, stop]), self.live, self.every, self.seconds, self.seed])
        guiding = self._guidance_controls()
        parts = [self.labels, self.picture, self.status, self.heard, w.HBox([playing, guiding]), self.prompts]
        super().__init__([*parts, self.chart], layout={"max_width": f"{WIDTH + 20}px"})

        preview = Session.begin(world, parse_timeline(world.card.examples[0], 1, 1), seed)
        self.picture.value = jpeg(preview.pictures(0, [preview.advance(None)[0].frames])[0][-1])

    def _guidance_controls(self) -> w.VBox:
        world = self.world
        limits, shown = controls.guidance_numbers(world, self.start), controls.guidance_values(world, self.start)
        switch = {"value": default_guidance(world) is not None, "disabled": world.corrector is None, "indent": False}
        eta, k, steps = limits["eta"], limits["k"], limits["last"]
        self.cgi = w.Checkbox(**switch, **_described(controls.CGI))
        self.compare = w.Checkbox(**switch, description="Play it beside the unguided video")
        self.eta = w.FloatSlider(shown["eta"], min=eta.low, max=eta.high, step=eta.step, **_described(eta))
        self.k = w.IntSlider(shown["k"], min=k.low, max=k.high, **_described(k))
        window = shown["first"], shown["last"]
        self.window = w.IntRangeSlider(value=window, min=steps.low, max=steps.high, **_described(controls.WINDOW))
        self.target = w.Dropdown(options=controls.TARGETS, value=shown["target"], **_described(controls.TARGET))
        return w.VBox([self.cgi, self.compare, self.eta, self.k, self.window, self.target])

    @property
    def guidance(self) -> Guidance | None:
        if not self.cgi.value:
            return None
        first, last = self.window.value
        return controls.guidance_from(
            self.world, self.start, self.eta.value, self.k.value, first, last, self.target.value
        )

    def play(self) -> None:
        """Begin a new video."""
        self.stop()
        self.session, self._stop, self.heard.value = None, threading.Event(), ""
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stop.set()
        if self._thread.is_alive():
            self._thread.join()

    def step(self) -> Chunk:
        """Make one chunk with the controls as they stand, and plot it. Of a comparison, it returns the right side."""
        return self._advance()[0]

    def _advance(self) -> tuple[Chunk, Frames]:
        with self._lock:
            session = self.session = self.session or self._begin()
            while not (made := session.advance(self.guidance)):
                pass  # The sides take turns.
            pictures = side_by_side(session.pictures(made[0].index, [chunk.frames for chunk in made]))
            self._plot(session)
        return made[0], pictures

    def _begin(self) -> Session:
        written = parse_timeline(self.prompts.value, self.every.value, self.seconds.value)
        timeline = cut_after(written, self.world, written.chunks(self.world) - 1)
        if (unplayed := len(written.segments) - len(timeline.segments)) > 0:
            self.heard.value = f"The video ends before the last {unplayed} of the prompts."
        return Session.begin(self.world, timeline, self.seed.value, rival=Rival(eta=0) if self.compare.value else None)

    def _plot(self, session: Session) -> None:
        figure, labels = video_chart(session), list(zip(session.labels, COLOURS, strict=False))
        if len(figure.data) != len(self.chart.data):
            self.chart.data = ()
            self.chart.add_traces(figure.data)
        with self.chart.batch_update():
            for shown, trace in zip(self.chart.data, figure.data, strict=True):
                shown.update(trace)
            self.chart.update_layout(figure.layout, yaxis_autorange=session.made > 1)
        cells = [f'<b style="flex: 1; color: {colour}">{escape(label)}</b>' for label, colour in labels[::-1]]
        self.labels.value = f'<div style="display: flex; text-align: center">{"".join(cells)}</div>'

    def _run(self) -> None:
        """Show each chunk while the next one is made."""
        try:
            with ThreadPoolExecutor(1) as maker:
                coming: Future[tuple[Chunk, Frames]] | None = maker.submit(self._advance)
                due = 0.0
                while coming:
                    (chunk, pictures), due = coming.result(), max(due, time.monotonic())
                    coming = maker.submit(self._advance) if self.session and not self.session.finished else None
                    self.status.value = escape(f"{chunk.start_seconds:.4g} s: {chunk.text}")
                    for picture in pictures:
                        self.picture.value, due = jpeg(picture), due + 1 / self.world.card.fps
                        if self._stop.wait(due - time.monotonic()):
                            return
        except Exception as error:  # A thread's traceback would reach nobody.
            self.status.value = f"<b>{escape(explain(error))}</b>"

    def _say(self) -> None:
        text = self.live.value.strip()
        if not text:
            return
        try:
            with self._lock:
                session = self.session
                if session is None:
                    raise Refusal("Play a video first.")
                chunks = session.say(parse_blend(text))
            self.heard.value = escape(f"From {session.seconds_at(chunks.start):.4g} s: {text}")
            self.live.value = ""
        except Refusal as error:
            self.heard.value = f"<b>{escape(str(error))}</b>"

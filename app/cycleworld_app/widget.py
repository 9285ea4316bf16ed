"""The playground inside a notebook."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from html import escape

from cycleworld_app.plots import discrepancy_chart, jpeg
from cycleworld_core.cycle.guidance import Guidance
from cycleworld_core.errors import Refusal, explain
from cycleworld_core.io.notation import parse_blend, parse_timeline
from cycleworld_core.models.world import World
from cycleworld_core.playground.session import Session
from cycleworld_core.sampling.chunk import Chunk
from cycleworld_core.sampling.guiding import default_guidance
from cycleworld_core.sampling.rollout import Rollout

try:
    import ipywidgets as w
    from plotly.graph_objs._figurewidget import FigureWidget
except ImportError as error:
    raise Refusal("The notebook playground needs: pip install ipywidgets anywidget") from error


class Playground(w.VBox):
    """Show it as a cell's last line. It plays in a thread, so its controls act while the notebook is idle."""

    def __init__(self, world: World, seconds: float = 24, switch_every: float = 6, seed: int = 0) -> None:
        default, steps = default_guidance(world), len(world.card.sampler.timesteps)
        self.world, self.start = world, default or Guidance()
        self.session: Session | None = None
        self._stop, self._lock, self._thread = threading.Event(), threading.Lock(), threading.Thread()

        self.prompts = w.Textarea(
            "\n".join(world.card.examples[:4]), description="Prompts", rows=4, layout={"width": "95%"}
        )
        self.every = w.FloatText(switch_every, description="Switch, s")
        self.seconds, self.seed = w.FloatText(seconds, description="Seconds"), w.IntText(seed, description="Seed")
        self.live = w.Text(description="Live prompt", placeholder="Type, then press Enter", continuous_update=False)
        self.cgi = w.Checkbox(default is not None, description="CGI", disabled=world.corrector is None)
        self.eta = w.FloatSlider(self.start.eta, min=0, max=100, step=0.5, description="η")
        self.k = w.IntSlider(self.start.k, min=1, max=8, description="K")
        self.window = w.IntRangeSlider(value=self.start.window or (1, steps), min=1, max=steps, description="Window")
        self.picture, self.status = w.Image(format="jpeg", width=320, layout={"align_self": "center"}), w.HTML()
        self.heard = w.HTML()
        self.chart = FigureWidget(discrepancy_chart([], seconds)).update_layout(width=480)
        play, stop = w.Button(description="Play", button_style="primary"), w.Button(description="Stop")
        play.on_click(lambda _: self.play())
        stop.on_click(lambda _: self.stop())
        self.live.observe(lambda _: self._say(), "value")
        self.picture.value = jpeg(Rollout(world, seed).step(world.card.examples[0]).frames[0])
        left, right = (
            [w.HBox([play, stop]), self.live, self.every, self.seconds, self.seed],
            [self.cgi, self.eta, self.k, self.window],
        )
        super().__init__(
            [
                w.HBox([self.picture, self.chart]),
                self.status,
                self.heard,
                w.HBox([w.VBox(left), w.VBox(right)]),
                self.prompts,
            ]
        )

    @property
    def guidance(self) -> Guidance | None:
        return (
            replace(self.start, eta=self.eta.value, k=self.k.value, window=self.window.value)
            if self.cgi.value
            else None
        )

    def play(self) -> None:
        """Begin a new video."""
        self.stop()
        self.session, self._stop = None, threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stop.set()
        if self._thread.is_alive():
            self._thread.join()

    def step(self) -> Chunk:
        """Make one chunk with the controls as they stand, and plot it."""
        with self._lock:
            if self.session is None:
                timeline = parse_timeline(self.prompts.value, self.every.value, self.seconds.value)
                self.session = Session.begin(self.world, timeline, self.seed.value)
            (chunk,) = self.session.advance(self.guidance)
        figure = discrepancy_chart(self.session.sides[0].history, self.session.timeline.seconds)
        with self.chart.batch_update():
            for shown, trace in zip(self.chart.data, figure.data, strict=True):
                shown.update(x=trace.x, y=trace.y, customdata=trace.customdata, marker_symbol=trace.marker.symbol)
            self.chart.layout.annotations = figure.layout.annotations
            self.chart.update_layout(xaxis_range=figure.layout.xaxis.range, yaxis_autorange=bool(chunk.index))
        self.status.value = escape(f"{chunk.start_seconds:.2f} s: {chunk.text}")
        return chunk

    def _run(self) -> None:
        """Show each chunk while the next one is made."""
        try:
            with ThreadPoolExecutor(1) as maker:
                coming, due = maker.submit(self.step), 0.0
                while coming:
                    frames, due = coming.result().frames, max(due, time.monotonic())
                    coming = maker.submit(self.step) if self.session and not self.session.finished else None  # type: ignore[assignment]
                    for picture in frames:
                        self.picture.value, due = jpeg(picture), due + 1 / self.world.card.fps
                        if self._stop.wait(due - time.monotonic()):
                            return
        except Exception as error:  # A thread's traceback would reach nobody.
            self.status.value = f"<b>{escape(explain(error))}</b>"

    def _say(self) -> None:
        try:
            with self._lock:
                if self.session and self.live.value.strip():
                    self.session.say(parse_blend(self.live.value))
            self.heard.value = ""
        except Refusal as error:
            self.heard.value = f"<b>{escape(str(error))}</b>"

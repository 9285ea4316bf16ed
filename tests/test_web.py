"""The playground in real Chromium. A page takes long to load, so each test follows one visitor for a while."""

import os
import re
import shutil
from contextlib import contextmanager

import pytest
import torch
from playwright.sync_api import expect, sync_playwright

from cycleworld_app.web.server import serve
from cycleworld_app.web.worlds import WorldLoader
from cycleworld_core.io.video import read_pictures
from cycleworld_core.playground import session as sessions
from cycleworld_core.sampling.guiding import preferred_guidance
from tiny_wan import add_tiny_wan, in_bfloat16

PATIENCE = 120_000  # milliseconds
expect.set_options(timeout=PATIENCE)


def start(worlds, port=None):
    return serve(worlds, port=port, prevent_thread_lock=True, quiet=True)


@pytest.fixture(scope="module")
def server():
    page, tabs = start(WorldLoader("islands", size=(96, 96)))
    yield page, tabs
    page.close()


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=os.environ.get("CHROMIUM") or shutil.which("chromium"))


class Visitor:
    def __init__(self, page, server):
        self.page, self.tabs, self.url, self.faults = page, server[1], server[0].local_url, []
        page.set_default_timeout(PATIENCE)
        page.on("pageerror", self.faults.append)
        page.on("request", lambda r: r.url.startswith((self.url, "data:", "blob:")) or self.faults.append(r.url))
        page.goto(self.url)
        self.ready()
        self.canvas = page.locator("#player canvas")

    def ready(self):
        self.page.wait_for_selector("body[data-ready]")

    @property
    def tab(self):
        return self.tabs.open[self.page.evaluate("cycleworld.key")]

    @property
    def history(self):
        return self.tab.entry.video.sides[0].history

    def sees(self, selector, text):
        expect(self.page.locator(selector).first).to_contain_text(text)

    def labels_are(self, *labels):
        expect(self.page.locator("#player .labels span")).to_have_text(list(labels))

    def click(self, name):
        self.page.get_by_role("button", name=name, exact=True).click()

    def open(self, name):
        self.page.get_by_role("tab", name=name).click()

    def box(self, label):
        return self.page.get_by_label(re.compile(f"^\\s*(number input for )?{label}")).first

    def fill(self, label, value):
        self.box(label).click()
        self.box(label).fill(str(value))

    def choose(self, name):
        self.page.get_by_role("radio", name=name).filter(visible=True).first.check()

    def upload(self, name, files):
        with self.page.expect_file_chooser() as chooser:
            self.page.get_by_role("button", name=name).click()
        chooser.value.set_files(files)

    def begin(self, act):
        """Do something that brings another video, and wait until it is on the screen."""
        shown = "document.querySelector('#player canvas')?.dataset.video"
        before = self.page.evaluate(shown)
        act()
        self.page.wait_for_function(f"before => {shown} !== before", arg=before)

    def play(self, prompts, seconds):
        self.open("Prompts")
        self.fill("Prompts, one", prompts)
        self.fill("Duration", seconds)
        self.begin(lambda: self.click("Play"))

    def reach(self, chunk):
        self.page.wait_for_function(f"document.querySelector('#player canvas')?.dataset.chunk >= {chunk}")

    def rests(self, at=""):
        self.sees("#scores", f"Scores of {at}")

    def download(self, name):
        with self.page.expect_download() as download:
            self.click(name)
        return download.value


@contextmanager
def visit(browser, server, width=1280):
    with browser.new_context(viewport={"width": width, "height": 900}) as context:
        visitor = Visitor(context.new_page(), server)
        yield visitor
        assert not visitor.faults


def test_the_first_minute_and_what_is_shown(browser, server):
    blocks = server[0]
    assert blocks.local_url.startswith("http://127.0.0.1") and not blocks.share and not blocks.analytics_enabled
    with visit(browser, server) as v:
        v.click("Play the example")
        v.labels_are("CGI off", "CGI η 10")
        v.sees("#player .heading", v.tab.entry.video.world.domain.watch)
        v.sees("#chart", "true error")
        v.reach(2)
        v.click("Stop")
        v.rests()
        expect(v.page.locator("#scores tr").nth(1).locator("td").last).to_have_class("better")
        short = len(list(read_pictures(v.download("Download MP4").path())))
        assert short == 12 * len(v.history)

        # A bad value stops nothing, and the labels and files follow the chunks.
        v.page.get_by_text("Window, target").click()
        v.fill("Window to", "")
        v.sees("#guidance_fault", "It stays at 4")
        expect(v.box("Window from")).to_have_value("1")
        v.fill("Window to", 4)
        v.fill("K", 10)
        v.sees("#guidance_fault", "K must be")
        v.page.evaluate("document.querySelector('#player .toggle').click()")  # The box keeps its focus and its 10.
        v.reach(short // 12 + 1)
        assert v.history[short // 12].guidance == v.history[1].guidance
        v.fill("K", 1)
        v.page.get_by_label("Cycle-guided inference").uncheck()
        v.labels_are("CGI off", re.compile(r"CGI η 10, .*off from [\d.]+ s"))
        v.click("Pause or resume")
        v.rests()
        assert len(list(read_pictures(v.download("Download MP4").path()))) > short

        # Steering a rewound video says when it acts, and goes there.
        made = len(v.history)
        v.click("Rewind")
        expect(v.canvas).to_have_attribute("data-picture", "0")
        assert len(v.history) <= made + 1
        v.page.get_by_label("Live prompt").fill("<img src=x> ${1 + 1}")
        v.page.keyboard.press("Enter")
        v.sees(".toast-body", "<img src=x> ${1 + 1}")
        v.click("west")
        v.sees("#notice", re.compile(r"From [\d.]+ s to [\d.]+ s: fly west"))
        v.sees("#player .caption", "fly west")
        v.open("Disturb")
        v.click("Disturb the next chunk")
        v.sees("#notice", "Chunk")
        hit = int(re.search(r"Chunk (\d+)", v.page.locator("#notice").inner_text())[1])
        v.reach(hit)
        assert [chunk.index for chunk in v.history if chunk.disturbance] == [hit]


def test_a_tab_keeps_its_videos_and_settings(browser, server, tmp_path):
    with visit(browser, server) as v:
        v.play("fly north over lakes", 1.5)
        v.rests("1.5 s")
        v.fill("Duration", 3)
        v.click("Pause or resume")
        v.rests("3 s")
        parent = v.history
        v.open("See the cycle")
        v.click("Show its cycle")
        v.sees("#cycle", "Video 1, right side, chunk 1 at 0.75 s: CGI η 10")
        expect(v.page.locator("#steps .barlayer .point")).to_have_count(8)

        v.open("Branch")
        v.fill("Branch at chunk", 2)
        v.fill("With the prompt", "hover")
        v.begin(lambda: v.click("Branch"))
        v.sees("#notice", "A branch of video 1 at 1.5 s. Its prompt: hover")
        expect(v.page.locator("#cycle h3")).to_have_count(0)
        v.rests("3 s")
        assert [torch.equal(a.latent, b.latent) for a, b in zip(v.history, parent, strict=True)] == [1, 1, 0, 0]
        v.open("Videos")
        v.begin(lambda: v.choose(re.compile("^ *Video 1")))
        v.download("Whole run").save_as(tmp_path / "run.zip")
        (tmp_path / "wrong.zip").write_text("no zip")
        v.upload("Open a run", tmp_path / "wrong.zip")
        v.sees(".toast-body", "wrong.zip is not a whole zip file")
        v.begin(lambda: v.upload("Open a run", tmp_path / "run.zip"))
        v.labels_are("CGI off", "CGI η 10")

        # A drawing becomes the start, and the connection drops while its video plays.
        v.open("Your start")
        v.page.locator("#sketch canvas").click()
        expect(v.page.locator("#start_view img")).to_be_visible()
        v.play("fly south", 60)
        v.reach(2)
        assert not v.history[0].prompts
        with v.page.expect_event("requestfailed"):
            v.page.context.set_offline(True)
        made = len(v.history)
        v.page.context.set_offline(False)
        v.reach(made + 1)
        v.page.reload()
        v.ready()
        v.reach(len(v.history))
        expect(v.box("Prompts, one")).to_have_value("fly south")
        v.open("Videos")
        expect(v.page.locator("#videos input")).to_have_count(4)


def test_on_a_phone_everything_fits_and_has_a_name(browser, server, tmp_path):
    places = (
        "['chart', 'tools'].map((id) => Math.round(document.getElementById(id).getBoundingClientRect().y + scrollY))"
    )
    unnamed = """[...document.querySelectorAll('button, input, textarea')].filter((e) => e.checkVisibility()
        && !e.closest('[aria-hidden=true]') && !(e.ariaLabel || e.innerText || e.labels?.length)
    ).map((e) => e.outerHTML)"""
    with visit(browser, server, width=390) as v:
        v.play("fly east", 60)
        v.reach(1)
        before = v.page.evaluate(places)
        v.click("north")
        v.sees("#player .caption", "fly north")
        assert v.page.evaluate(places) == before
        v.click("Stop")
        for name in ("Compare", "Your start", "Disturb", "Branch", "See the cycle", "Videos", "World"):
            v.open(name)
            assert v.page.evaluate("document.documentElement.scrollWidth") == 390 and not v.page.evaluate(unnamed)

        v.open("Your start")
        pad, view = (v.page.locator(part).bounding_box() for part in ("#sketch canvas", "#start_view"))
        assert view["y"] >= pad["y"] + pad["height"]

        v.open("World")
        v.sees("#worlds", "longlive")
        v.page.get_by_role("radio", name="islands").click()
        v.page.keyboard.press("Tab")
        assert v.page.evaluate("getComputedStyle(document.activeElement).outlineStyle") == "solid"
        v.choose("pendulum")
        expect(v.box("Prompts, one")).to_have_value("go")
        v.begin(lambda: v.click("Play"))
        v.reach(1)
        v.click("Stop")
        v.choose("islands")
        expect(v.box("Prompts, one")).to_have_value("fly east")

        v.open("Prompts")
        (tmp_path / "list.txt").write_text("milk\neggs")
        v.upload("Import prompts", tmp_path / "list.txt")
        v.sees("#script_view", "list.txt was not imported")
        (tmp_path / "s.csv").write_text("\ufeffStart;Prompt;seed\r\n0;hover;1\r\n1,5;fly west;1", "utf-8")
        v.upload("Import prompts", tmp_path / "s.csv")
        v.sees("#script_view", "Not applied: the column seed")
        v.sees("#reading", "fly west")


def test_a_full_size_world_in_bfloat16_through_a_restart(browser, cli, tmp_path, monkeypatch):
    in_bfloat16(monkeypatch)
    monkeypatch.setattr(sessions, "_room_for_two", lambda _: False)
    name, fit = add_tiny_wan(tmp_path / "files"), tmp_path / "fit"
    briefly = ("--kind", "local", "--videos", 2, "--steps", 3, "--tuning.seeds", 1, "--tuning.seconds", 2)
    cli("train", "corrector", "--world", name, "--device", "cpu", *briefly, "--out", fit)
    worlds = WorldLoader(name, device="cpu", corrector=str(fit))
    first = second = start(worlds)
    try:
        with visit(browser, first) as v:
            v.fill("Prompts, one", "a kite [1.5s]\na gull")
            v.fill("Duration", 2.25)
            v.open("Compare")
            v.begin(lambda: v.click("Play side by side"))
            v.rests("2.062 s")  # 9 + 12 + 12 pictures
            expect(v.canvas).to_have_attribute("data-picture", "32")
            video = v.tab.entry.video
            assert video.in_turn and video.world.precision == "bfloat16"
            assert v.history[2].guidance == preferred_guidance(video.world)
            v.open("Videos")
            v.download("Whole run").save_as(tmp_path / "run.zip")

            first[0].close()
            second = start(worlds, first[0].server_port)
            v.tabs = second[1]
            v.begin(lambda: v.click("Play"))
            v.sees("#player .caption", "a gull")
            v.open("Videos")
            v.begin(lambda: v.upload("Open a run", tmp_path / "run.zip"))
            v.open("Branch")
            v.begin(lambda: v.click("Branch"))
            v.rests("2.062 s")
            for again, side in zip(v.tab.entry.video.sides, video.sides, strict=True):
                assert torch.equal(again.rollout.latents, side.rollout.latents)
    finally:
        second[0].close()

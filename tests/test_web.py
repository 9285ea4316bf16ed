"""The playground in real Chromium."""

import json
import os
import re
import shutil
from dataclasses import replace

import pytest
import torch
from cycleworld_app.web.shelf import Shelf
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from safetensors.torch import save_file

import cycleworld_core as cw
from cycleworld_app.web.server import FORGET_AFTER, Tabs, serve
from cycleworld_core.io.video import read_pictures
from cycleworld_core.worlds import catalogue
from support import RED, wait_until

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def server():
    page, tabs = serve(Shelf("balls"), cw.Guidance(), None, None, prevent_thread_lock=True, quiet=True)
    yield page, tabs
    page.close()


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=os.environ.get("CHROMIUM") or shutil.which("chromium"))


class Visitor:
    def __init__(self, browser, server):
        blocks, self.tabs = server
        self.url, self.faults = blocks.local_url, []
        self.page = browser.new_page(viewport={"width": 1366, "height": 900})
        self.page.set_default_timeout(60_000)
        self.page.on("pageerror", self.faults.append)
        self.page.on("request", self._watch)
        self.page.goto(self.url)
        self.canvas = self.page.locator("#player canvas")
        expect(self.canvas).to_have_attribute("data-picture", "0")

    def _watch(self, request):
        if not request.url.startswith((self.url, "data:", "blob:")):
            self.faults.append(request.url)
        if match := re.search(r"(?:session_hash=|heartbeat/)(\w+)", request.url):
            self.key = match[1]

    @property
    def history(self):
        return self.tabs.open[self.key].session.sides[0].history

    def click(self, name):
        self.page.get_by_role("button", name=name, exact=True).click()

    def open(self, name):
        self.page.get_by_role("tab", name=name).click()

    def fill(self, label, value):
        box = self.page.get_by_label(re.compile(f"^\\s*{label}")).first
        box.click()
        box.fill(str(value))
        expect(box).to_have_value(str(value))

    def play(self, prompts=RED, seconds=3, seed=0, button="Play"):
        self.open("Prompts")
        for label, value in (("Prompts, one", prompts), ("Duration", seconds), ("Seed", seed)):
            self.fill(label, value)
        if button:
            self.click(button)

    def reach(self, chunk):
        self.page.wait_for_function(f"document.querySelector('#player canvas').dataset.chunk >= {chunk}")

    def ended(self):
        expect(self.page.locator("#report table")).to_be_visible()

    def download(self, target):
        with self.page.expect_download() as download:
            target.click()
        return download.value


@pytest.fixture
def visit(browser, server):
    visitors = []
    yield lambda: visitors.append(Visitor(browser, server)) or visitors[-1]
    for visitor in visitors:
        visitor.page.close()
        assert not visitor.faults


def test_a_newcomer_plays_steers_stops_and_downloads(visit, server):
    assert (
        server[0].local_url.startswith("http://127.0.0.1") and not server[0].share and not server[0].analytics_enabled
    )
    v = visit()
    v.click("Play the example")
    v.reach(1)
    v.page.get_by_placeholder("Type a prompt").fill("<b>gravity</b> pulls right, with a green ball")
    v.page.keyboard.press("Enter")
    expect(v.page.locator("#heard")).to_contain_text("gravity pulls right (no effect: b green)")
    expect(v.page.locator("#player .caption")).to_contain_text("<b>gravity</b> pulls right")
    expect(v.page.locator("#chart .annotation-text").first).to_contain_text("<b>gravity</b>")

    for label, value in (("number input for η", 4), ("number input for K", 2), ("number input for Window from", 3)):
        v.page.get_by_label(label, exact=True).fill(str(value))
    v.reach(len(v.history) + 1)
    assert v.history[-1].guidance == cw.Guidance(4, 2, (3, 4))
    v.page.get_by_label("Cycle-guided inference").uncheck()
    v.reach(len(v.history) + 1)
    assert v.history[-1].guidance is None

    v.click("Stop")
    v.ended()
    made = len(v.history)
    assert made < 32
    expect(v.page.locator("#chart .scatterlayer .point")).to_have_count(made - 1)
    video = v.download(v.page.get_by_role("button", name="Download MP4")).path()
    assert len(list(read_pictures(video))) == 12 * made
    v.click("Pause or resume")
    v.reach(made)


def test_pausing_holds_the_generator_and_rewinding_shows_the_start(visit):
    v = visit()
    v.play(seconds=60)
    v.reach(2)
    v.click("Pause or resume")
    shown = int(v.canvas.get_attribute("data-chunk"))
    v.click("Rewind")
    expect(v.canvas).to_have_attribute("data-picture", "0")
    v.page.wait_for_timeout(1500)
    assert len(v.history) <= shown + 6 and v.canvas.get_attribute("data-picture") == "0"


def test_bad_input_is_explained_and_nothing_is_lost(visit):
    v = visit()
    v.play()
    v.ended()
    v.play("a cat <img src=x> surfing")
    expect(v.page.locator("#reading")).to_contain_text("knows none of the words")
    expect(v.page.locator(".toast-body").first).to_contain_text("<img src=x>")
    v.play(seconds=-1)
    expect(v.page.get_by_text("The duration, in seconds, must be").first).to_be_visible()
    assert len(v.history) == 4


def test_a_failure_while_playing_is_shown_and_can_be_resumed(visit, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError

    v = visit()
    with monkeypatch.context() as patch:
        patch.setattr(cw.Guidance, "__call__", fail)
        v.play()
        expect(v.page.locator("#player .note")).to_contain_text("Out of memory. Choose")
    v.click("Pause or resume")
    v.reach(3)


def test_compare_branch_inspect_and_disturb(visit):
    v = visit()
    v.play(seconds=4.5, button=None)
    v.open("Compare")
    v.page.get_by_role("radio", name="CGI off").check()
    v.click("Play side by side")
    expect(v.page.locator("#player .labels span")).to_have_text(["CGI off", "CGI, η = 10"])
    v.ended()
    expect(v.page.locator("#report tr")).to_have_count(3)
    assert v.canvas.get_attribute("width") == "512"

    parent = v.history
    v.open("See the cycle")
    v.click("Show its cycle")
    expect(v.page.locator("#sheet img")).to_be_visible()
    expect(v.page.locator("#steps .barlayer .point")).to_have_count(8)

    v.play(seconds=60, button=None)
    v.open("Branch")
    v.fill("Branch at chunk", 3)
    v.fill("With the prompt", "no gravity")
    v.click("Branch")
    expect(v.page.locator("#player .caption")).to_have_text("no gravity")
    expect(v.page.locator("#chart .legend")).to_contain_text("before the branch")
    assert [torch.equal(a.latent, b.latent) for a, b in zip(v.history[:4], parent, strict=False)] == [True] * 3 + [
        False
    ]

    v.open("Disturb")
    v.click("Disturb the next chunk")
    v.reach(len(v.history) + 2)
    assert sum(chunk.disturbance is not None for chunk in v.history) == 1


def test_import_export_and_reopening(visit, tmp_path):
    (tmp_path / "s.csv").write_text(
        "\ufeffStart;Prompt;seed\r\n0;a green ball;1\r\n1,5;gravity pulls up;1\r\n25;no gravity;1", "utf-8"
    )
    v = visit()
    v.open("Files")
    v.page.locator("#script input[type=file]").set_input_files(tmp_path / "s.csv")
    expect(v.page.locator(".toast-body")).to_contain_text("30 s long. Not applied: the column seed")
    v.click("Play")
    v.reach(3)
    expect(v.page.locator("#player .strip i")).to_have_count(3)
    v.click("Stop")
    v.ended()
    v.click("Whole run")
    v.download(v.page.locator("#exported a[download]")).save_as(tmp_path / "run.zip")

    other = visit()
    other.open("Files")
    other.page.locator("#run input[type=file]").set_input_files(tmp_path / "run.zip")
    expect(other.page.locator("#player .caption")).to_have_text("gravity pulls up")
    other.reach(len(v.history))  # It goes on where the run stopped.
    assert all(torch.equal(a.latent, b.latent) for a, b in zip(v.history, other.history, strict=False))


def test_tabs_share_nothing_and_a_closed_one_is_freed(visit, server, balls):
    first, second = visit(), visit()
    first.play("a red ball", seed=1)
    second.play("a blue ball", seed=2)
    for v, prompt, seed in ((first, "a red ball", 1), (second, "a blue ball", 2)):
        v.page.bring_to_front()
        v.ended()
        *_, alone = cw.generate(balls, cw.Timeline({0: prompt}, 3), seed, cw.Guidance())
        torch.testing.assert_close(v.history[-1].latent, alone.latent, atol=1e-2, rtol=0)
    folder = server[1].open[first.key].folder
    assert any(folder.iterdir()) and folder != server[1].open[second.key].folder
    first.page.close()
    wait_until(lambda: first.key not in server[1].open and not folder.exists())


def test_a_visitor_sees_the_queue_and_gets_a_turn(visit, server):
    slots, v = server[1].slots, visit()
    others = [server[1].get(f"other {n}") for n in range(5)]
    slots.patience = 600
    for tab in others:
        slots.ask(tab)
    v.play()
    expect(v.page.locator("#player .note")).to_contain_text("in the queue")
    for n in range(5):
        server[1].close(f"other {n}")
    slots.patience = 5
    v.reach(3)


def test_size_start_picture_and_budget_apply_at_the_next_play(visit, tmp_path, balls):
    Image.fromarray(cw.Rollout(balls).step("a yellow ball").frames[0]).save(tmp_path / "start.png")
    v = visit()
    v.play()
    v.ended()
    v.page.get_by_text("Target and the paper's budgets").click()
    v.page.get_by_role("radio", name="2×2").check()
    expect(v.page.get_by_label("number input for K", exact=True)).to_have_value("2")
    v.open("World")
    v.fill("Width", 96)
    v.fill("Height", 64)
    v.page.locator("#start input[type=file]").set_input_files(tmp_path / "start.png")
    expect(v.page.locator("#start a[download]")).to_be_visible()
    v.click("Play")
    expect(v.canvas).to_have_attribute("width", "96")
    v.reach(2)
    assert not v.history[0].prompts and v.history[1].guidance == cw.Guidance(k=2, window=(1, 2))


def test_a_run_of_other_weights_plays_and_plots_but_does_not_branch(visit, tmp_path, balls):
    rollout = cw.Rollout(replace(balls, hashes={**balls.hashes, "generator": "0"}))
    for _ in range(6):
        rollout.step(RED)
    cw.Run.save(tmp_path, rollout)
    v = visit()
    v.open("Files")
    v.page.locator("#run input[type=file]").set_input_files(list(tmp_path.iterdir()))
    v.reach(5)
    expect(v.page.locator("#chart .scatterlayer .point")).to_have_count(5)
    v.open("Branch")
    v.click("Branch")
    expect(v.page.locator(".toast-body")).to_contain_text("played but not repeated")


def test_a_forgotten_tab_is_removed_with_its_files():
    tabs = Tabs(1, patience=5)
    old = tabs.get("old")
    (old.folder / "video.mp4").touch()
    old.used -= FORGET_AFTER + 1
    tabs.get("new")
    assert list(tabs.open) == ["new"] and not old.folder.exists()


def test_an_opened_run_repeats_even_with_settings_that_the_page_lacks(visit, tmp_path, balls):
    rollout = cw.Rollout(balls, 4)
    for guidance in (None, cw.Guidance(3), cw.Guidance(scale=2.0)):
        rollout.step(RED, guidance)
    cw.Run.save(tmp_path, rollout)
    v = visit()
    v.open("Files")
    v.page.locator("#run input[type=file]").set_input_files(list(tmp_path.iterdir()))
    v.ended()
    opened = v.history
    v.open("Branch")
    v.fill("Branch at chunk", 0)
    v.click("Branch")
    expect(v.page.locator("#chart .legend")).to_contain_text("before the branch")
    v.ended()
    assert v.history is not opened and [c.guidance for c in v.history] == [c.guidance for c in rollout.history]


def test_variants_compare_under_an_uploaded_lora(visit, tmp_path):
    name = "base_model.model.blocks.0.attn1.to_q"
    tensors = {f"{name}.lora_A.weight": torch.zeros(2, 128), f"{name}.lora_B.weight": torch.zeros(128, 2)}
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text('{"r": 2, "lora_alpha": 2}')
    v = visit()
    v.play(button=None)
    v.open("World")
    v.page.locator("#lora input[type=file]").set_input_files(list(tmp_path.iterdir()))
    expect(v.page.locator("#lora a[download]")).to_have_count(2)
    v.open("Compare")
    v.page.get_by_role("radio", name="another variant").check()
    v.click("Play side by side")
    expect(v.page.locator("#player .labels span")).to_have_text(["ccl, CGI, η = 10", "baseline, CGI, η = 10"])
    assert all("lora" in side.world.hashes for side in v.tabs.open[v.key].session.sides)


def test_another_installed_world_can_be_chosen(browser):
    folder = shutil.copytree(catalogue.find("balls"), catalogue.home() / "other")
    card = {**json.loads((folder / "world.json").read_text()), "name": "other", "size": [64, 32], "examples": ["green"]}
    (folder / "world.json").write_text(json.dumps(card))
    own = serve(Shelf("balls"), None, None, None, prevent_thread_lock=True, quiet=True)
    v = Visitor(browser, own)
    try:
        v.open("World")
        v.page.locator("input[aria-label=World]").click()
        v.page.get_by_role("option", name="other").click()
        expect(v.page.locator("#heard b")).to_have_text("other.")
        v.click("Play")
        expect(v.page.locator("#player .caption")).to_have_text("green")
        expect(v.canvas).to_have_attribute("width", "64")
    finally:
        v.page.close()
        own[0].close()

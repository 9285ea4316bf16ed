"""Seconds for each feature through Python, the command line and the page: python benchmarks/interfaces.py

Python's are in a warm process, and a command's include its start. The page needs Playwright and Chromium.
"""

import logging
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

import numpy as np
from PIL import Image
from playwright.sync_api import Page, expect, sync_playwright

import cycleworld_core as cw
from cycleworld_app.web.server import serve
from cycleworld_app.web.worlds import WorldLoader
from cycleworld_core.evaluation.drift import measure_drift
from cycleworld_core.evaluation.trials import Protocol
from cycleworld_core.playground import export
from cycleworld_core.playground.session import Rival, Session
from cycleworld_core.training.recipes import RECIPES

PROMPT = "fly north over a desert"
PATIENCE = 600_000  # milliseconds


def timed(label: str, work: Callable[[], object]) -> None:
    began = time.perf_counter()
    work()
    print(f"{label:60}{time.perf_counter() - began:7.2f}", flush=True)


def command(root: Path, *words: object) -> None:
    line = [sys.executable, "-m", "cycleworld_app", *map(str, words), "--out", mkdtemp(dir=root)]
    subprocess.run(line, check=True, capture_output=True)


def record(world: cw.World, seconds: float, root: Path) -> None:
    timeline = cw.Timeline({0: PROMPT}, seconds)
    with cw.Run.record(mkdtemp(dir=root), world, 0, timeline) as add:
        for chunk in cw.generate(world, timeline, guidance=cw.default_guidance(world)):
            add(chunk)


def side_by_side(world: cw.World, seconds: float, root: Path) -> None:
    session = Session.begin(world, cw.Timeline({0: PROMPT}, seconds), 0, None, Rival(eta=0))
    while not session.finished:
        session.advance(cw.default_guidance(world))
    for ending in ("mp4", "gif", "png"):
        export.export(session, root / f"comparison.{ending}")


def train(data: Path, root: Path) -> None:
    recipe: Any = RECIPES["custom"]
    stages = {name: replace(getattr(recipe, name), steps=20) for name in ("generator", "corrector")}
    replace(recipe, data=data, tuning=Protocol(2, 1.5, first_seed=0), **stages).train(Path(mkdtemp(dir=root)))


def without_the_page(root: Path, pictures: list[Path]) -> None:
    world, rng = cw.load_world("islands"), np.random.default_rng(0)
    side_by_side(world, 1.5, root)

    def both(label: str, work: Callable[[], object], *words: object) -> None:
        timed(f"{label}, Python", work)
        timed(f"{label}, command", partial(command, root, *words))

    for seconds in (3, 45):
        video = "--prompt", PROMPT, "--seconds", seconds
        both(f"A guided run of {seconds} s", partial(record, world, seconds, root), "generate", *video)
        both(f"A comparison of {seconds} s", partial(side_by_side, world, seconds, root), "compare", *video)
    for path in pictures:
        video = "--prompt", PROMPT, "--seconds", 1.5, "--start", path
        both(f"A start from {path.name}", partial(cw.read_start, world, path), "generate", *video)
    for seeds, seconds in ((5, 3), (16, 9)):
        drift = partial(measure_drift, world, Protocol(seeds, seconds))
        both(f"Drift of {seeds} x {seconds} s", drift, "eval", "drift", "--seeds", seeds, "--seconds", seconds)
    for runs in (20, 2000):
        actions, data = rng.normal(size=(runs, 200, 4)), root / f"{runs}.npz"
        np.savez(data, observations=actions.cumsum(1), actions=actions)
        brief = "--generator.steps", 20, "--corrector.steps", 20, "--tuning.seeds", 2, "--tuning.seconds", 1.5
        both(f"20 steps on {runs} episodes", partial(train, data, root), "train", "custom", "--data", data, *brief)


def in_the_page(page: Page, pictures: list[Path]) -> None:
    def click(name: str) -> None:
        page.get_by_role("button", name=name, exact=True).click()

    def new_video(act: Callable[[], object]) -> None:
        shown = "document.querySelector('#player canvas')?.dataset.video"
        before = page.evaluate(shown)
        act()
        page.wait_for_function(f"before => {shown} !== before", arg=before)

    def download(name: str) -> Path:
        with page.expect_download() as file:
            click(name)
        return Path(shutil.copy(file.value.path(), pictures[0].with_name(file.value.suggested_filename)))

    def upload(button: str, path: Path) -> None:
        with page.expect_file_chooser() as chooser:
            page.get_by_role("button", name=button).click()
        chooser.value.set_files(path)

    for seconds in (3, 45):
        page.get_by_role("tab", name="Prompts").click()
        for label, value in {"Prompts, one": PROMPT, "Duration": str(seconds)}.items():
            (box := page.get_by_label(re.compile(f"^\\s*{label}")).first).click()
            box.fill(value)
        timed(f"A comparison of {seconds} s, page: first picture", lambda: new_video(lambda: click("Play")))
        scored = partial(expect(page.locator("#scores")).to_contain_text, f"Scores of {seconds} s", timeout=PATIENCE)
        timed("  playing it, until its scores", scored)
        page.get_by_role("tab", name="Videos").click()
        for name in ("MP4", "GIF", "Strip", "Table", "Whole run"):
            timed(f"  saving: {name}", partial(download, name))
        run = max(pictures[0].parent.glob("*.zip"), key=lambda path: path.stat().st_mtime)
        timed("  opening that run", partial(new_video, partial(upload, "Open a run", run)))
    page.get_by_role("tab", name="Your start").click()
    for path in pictures:
        upload("Start from a picture", path)
        timed(f"A start from {path.name}, page", page.locator("#start_view img").wait_for)
        click("Remove the start")
        page.locator("#start_view img").wait_for(state="detached")


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    with TemporaryDirectory() as folder:
        pictures = [Path(folder, f"{side}px.jpg") for side in (300, 6000)]
        for path, side in zip(pictures, (300, 6000), strict=True):
            Image.radial_gradient("L").resize((side, 2 * side // 3)).convert("RGB").save(path)
        without_the_page(Path(folder), pictures)
        server, _ = serve(WorldLoader("islands"), prevent_thread_lock=True, quiet=True)
        with sync_playwright() as playwright:
            page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
            page.set_default_timeout(PATIENCE)
            page.goto(server.local_url)
            page.wait_for_selector("body[data-ready]")
            in_the_page(page, pictures)
        server.close()

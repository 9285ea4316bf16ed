"""What the page's controls do, without a browser. test_web.py drives the same actions through Chromium."""

import json
import runpy
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub.errors import HfHubHTTPError
from safetensors.torch import save_file

import cycleworld_core as cw
from cycleworld_app.web import form, server
from cycleworld_app.web.actions import files, playing, runs, settings, steering
from cycleworld_app.web.tab import FORGET_AFTER, MAX_VIDEOS, Tabs
from cycleworld_app.web.worlds import WorldLoader
from cycleworld_core.io.video import read_pictures
from cycleworld_core.worlds import catalogue
from support import RED, ROOT, close

TOOLS = {"branch_prompt": "", "keep_later": True, "inspect_side": "right"}


@pytest.fixture(scope="module")
def worlds():
    return WorldLoader("balls", size=(64, 64))


class Page:
    """Holds the controls' values, and takes an action's changes as the browser would."""

    def __init__(self, worlds):
        self.tabs = Tabs(worlds)
        self.tab = self.tabs.get("key", "page")
        self.values = form.defaults(worlds, worlds.first.card.name) | TOOLS

    def do(self, action, **values):
        self.values |= values
        changes = action(self.tab, dict(self.values))
        for name, change in changes.items():
            is_update = isinstance(change, dict) and "__type__" in change
            self.values[name] = change.get("value", self.values.get(name)) if is_update else change
        return changes

    def play(self, **values):
        self.do(playing.play, **values)
        return self.play_on()

    def play_on(self):
        while (entry := self.tab.entry).running:
            self.do(playing.pull, event={"id": entry.id, "chunk": entry.video.made})
        return entry.video


@pytest.fixture
def page(worlds):
    page = Page(worlds)
    page.values |= {"prompts": RED, "seconds": 1.5}
    yield page
    page.tab.close()


def upload(path, text=None):
    if text is not None:
        path.write_text(text, "utf-8")
    return {"path": str(path)}


def test_the_last_good_guidance_holds(page):
    page.do(settings.remarks, cgi=True, eta=4, k=2, first=2, last=3, target="clean")
    for bad in ({"eta": None}, {"k": 10}, {"last": None}, {"last": 1}, {"k": 1.5, "eta": "x"}):
        assert page.tab.guidance(page.values | bad) == cw.Guidance(4, 2, (2, 3), "clean")
    assert (
        "K must be a whole number from 1 to 8, not 10. It stays at 2."
        in page.do(settings.remarks, k=10)["guidance_fault"]
    )
    assert page.play(eta=None).labels == ["CGI η 4 (K 2, steps 2–3)"]


def test_the_plan_shows_real_times_and_a_fault_changes_nothing(page):
    reading = page.do(settings.remarks, prompts=f"{RED}\nno gravity\nleft [9s]\nup", every=2, seconds=10)["reading"]
    assert all(words in reading for words in (">2.25 s<", ">4.5 s<", ">10.5 s<", "up (after the end"))
    video = page.play(prompts=RED, seconds=1.5)
    assert page.do(steering.retime, prompts="left [3s", seconds=3) == {} and video.finished
    with pytest.raises(cw.Refusal, match=r"Duration must be .*, but is empty"):
        page.play(seconds=None)
    assert page.tab.entry.video is video


def test_a_tab_keeps_the_videos_seen_last_with_their_settings(page):
    for seed in range(MAX_VIDEOS):
        page.do(playing.play, seed=seed)
    first = page.tab.entries[0]
    page.do(playing.return_to_video, videos=first.id)
    assert page.values["seed"] == 0 and not first.running
    page.do(playing.play, seed=99)
    assert sorted(entry.video.seed for entry in page.tab.entries) == [0, *range(2, MAX_VIDEOS), 99]


def test_a_branch_takes_the_changed_settings_and_says_what_it_keeps(page):
    page.play(prompts=f"{RED}\ngravity pulls up", every=1.5, seconds=2.25)
    changed = {"seed": 3, "variant": "ccl", "rival": form.OTHER_ETA, "target": "clean"}
    notice = page.do(steering.branch, branch_at=1, branch_prompt="zero gravity", **changed)["notice"]
    assert "with ccl and seed 3 and a new left side" in notice and "Its prompt: no gravity" in notice
    assert "It keeps 1 later prompt and no disturbances" in notice
    assert page.play_on().labels == ["CGI η 10", "CGI η 3"] and len(page.tab.entries) == 2


def test_play_side_by_side_always_shows_two_different_sides(page):
    page.do(playing.play_side_by_side, target="clean")
    assert page.play_on().labels == ["CGI η 10", "CGI off"] and page.values["rival"] == form.CGI_OFF
    with pytest.raises(cw.Refusal, match="Both sides would have η 10"):
        page.play(rival=form.OTHER_ETA, rival_eta=10)

    changes = page.do(steering.inspect, inspect_at=1, inspect_side="left")
    assert "left side, chunk 1 at 0.75 s: CGI off" in changes["cycle"] and len(changes["steps"]["value"].data) == 1
    assert page.do(playing.play, rival=form.NO_RIVAL)["cycle"] == ""


def test_each_world_keeps_its_own_settings(page):
    assert page.do(settings.choose_world, world_choice="balls", seed=7) == {}
    page.do(settings.choose_world, world_choice="pendulum")
    assert page.values["prompts"] == "go" and page.play(seconds=1.5).pictures(1)[0].ndim == 4
    page.do(settings.choose_world, world_choice="balls")
    assert (page.values["prompts"], page.values["seed"]) == (RED, 7)
    assert "stretched" in page.do(settings.remarks, width=640, height=360)["size_remark"]


def test_every_world_is_listed_and_loaded_once(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for name, changes in {"other": {}, "large": {"needs_gpu": True}}.items():
        card = shutil.copytree(catalogue.find("pendulum"), catalogue.home() / name) / "world.json"
        card.write_text(json.dumps({**json.loads(card.read_text()), "name": name, **changes}))
    worlds = WorldLoader("pendulum")
    assert all("GPU" in worlds.listed[name].obstacle for name in ("large", *catalogue.PUBLISHED))
    assert "other" in worlds.playable and not worlds.offers_full_size
    assert worlds.get("other") is worlds.get("other", "baseline", "paper", (2, 1))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("list.txt", "milk\neggs\nbread"),
        ("note.rtf", "{\\rtf1\\ansi a red ball}"),
        ("long.csv", "start,prompt\n0,a red ball\n900,no gravity"),
        ("broken.json", "{"),
    ],
)
def test_a_bad_import_leaves_the_prompts_and_names_no_folder(page, tmp_path, name, text):
    try:
        message = page.do(files.upload_script, script=upload(tmp_path / name, text))["script_view"]
        assert "was not imported" in message
    except cw.Refusal as error:
        message = page.tab.without_paths(error)
    assert (page.values["prompts"], page.values["seconds"]) == (RED, 1.5)
    assert name in message and str(page.tab.folder) not in message


def test_lines_import_as_one_timeline_or_as_videos(page, tmp_path):
    page.do(files.upload_script, script=upload(tmp_path / "a.txt", "a red ball [3s]\nno gravity"))
    assert (page.values["prompts"], page.values["seconds"]) == ("a red ball [3s]\nno gravity", 10.5)
    page.do(files.import_script, script_lines=False, script_video=2)
    assert page.values["prompts"] == "no gravity [5s]"
    page.do(files.upload_script, script=upload(tmp_path / "b.csv", "start,prompt\n0,a green ball"))
    assert (page.values["prompts"], page.values["script_video"]) == ("a green ball [5s]", 1)


def test_an_opened_run_waits_and_repeats_even_with_settings_that_the_page_lacks(page, worlds, tmp_path):
    rollout = cw.Rollout(worlds.first, 4)
    for guidance in (None, cw.Guidance(3, target="clean"), cw.Guidance(scale=0.2, target="clean")):
        rollout.step(RED, guidance)
    cw.Run.save(tmp_path, rollout, cw.Timeline({0: RED}, 3))
    page.do(runs.open_run, run=[upload(path) for path in tmp_path.iterdir()])
    assert page.play_on().made == 3 and page.values["seed"] == 4
    page.do(steering.branch, branch_at=0)
    assert torch.equal(page.play_on().sides[0].rollout.latents[:, :9], rollout.latents)


@pytest.mark.parametrize("name", ["run-1", "run-1-misread"])
def test_a_run_of_the_first_release_opens_and_repeats(page, name):
    folder = ROOT / "tests" / "stored" / name
    changes = page.do(runs.open_run, run=[upload(path) for path in folder.iterdir()])
    assert "fault" not in changes["reading"]
    page.do(steering.branch, branch_at=0)
    saved = cw.Run.load(folder).latents
    close(page.play_on().sides[0].rollout.latents[:, : saved.shape[1]], saved, 1e-2)


def test_a_run_of_other_weights_plays_and_exports_but_does_not_branch(page, worlds, tmp_path):
    rollout = cw.Rollout(replace(worlds.first, hashes={**worlds.first.hashes, "generator": "0"}))
    rollout.step(RED), rollout.step(RED), rollout.step(RED)
    cw.Run.save(tmp_path, rollout)
    page.play(prompts="a green ball")
    changes = page.do(runs.open_run, run=[upload(path) for path in tmp_path.iterdir()])
    assert "played but not repeated" in changes["notice"] and len(changes["chart"].data[0].y) == 2
    video = files.download(page.tab, page.values, ".mp4")["file"]
    assert len(list(read_pictures(Path(video)))) == 36
    with pytest.raises(cw.Refusal, match="only be played"):
        page.do(steering.branch, branch_at=1)


def test_variants_compare_under_a_lora_and_a_bad_upload_replaces_nothing(page, tmp_path):
    name = "base_model.model.blocks.0.attn1.to_q"
    tensors = {f"{name}.lora_A.weight": torch.zeros(2, 128), f"{name}.lora_B.weight": torch.zeros(128, 2)}
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    config = upload(tmp_path / "adapter_config.json", '{"r": 2, "lora_alpha": 2}')
    page.do(files.upload_lora, lora=[upload(tmp_path / "adapter_model.safetensors"), config])
    for action, values in ((files.upload_lora, {"lora": [config]}), (files.upload_start, {"start": config})):
        with pytest.raises(cw.Refusal):
            page.do(action, **values)
    video = page.play(rival=form.OTHER_VARIANT)
    assert video.labels == ["baseline, CGI off", "ccl, CGI off"] and not page.tab.starts
    assert all("lora" in side.world.hashes for side in video.sides)


def test_a_failure_is_shown_and_the_video_can_go_on(page, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    with monkeypatch.context() as patch:
        patch.setattr(cw.Guidance, "__call__", fail)
        assert page.play(cgi=True).made == 1 and "Out of memory" in page.values["player"]["note"]
    page.do(playing.resume, event={"atEnd": True})
    assert page.play_on().finished and not page.values["player"]["note"]


def test_a_visitor_sees_the_queue_and_gets_a_turn(page):
    slots = page.tabs.slots
    slots.patience = 600
    for other in range(5):
        slots.ask(other)
    page.do(playing.play)
    message = page.do(playing.pull, event={"id": page.tab.entry.id, "chunk": 0})["player"]
    assert message["waiting"] and "number 2 in the queue" in message["note"] and message["made"] == 0
    slots.leave(0), slots.leave(1)
    assert page.play_on().finished


def test_a_tab_outlives_its_connection_for_a_while(worlds):
    tabs = Tabs(worlds)
    away, forgotten = tabs.get("away", "one"), tabs.get("forgotten", "two")
    tabs.disconnect("one")
    away.used -= tabs.away - 60
    forgotten.used -= tabs.away + 60
    tabs.sweep()
    assert away.folder.exists() and forgotten.folder.exists()
    away.used -= 61
    forgotten.used -= FORGET_AFTER
    tabs.sweep()
    assert not tabs.open and not away.folder.exists() and not forgotten.folder.exists()


@pytest.mark.parametrize("share", [False, True])
def test_a_public_link_is_made_only_when_asked_for(cli, monkeypatch, share):
    launches = []
    monkeypatch.setattr(server, "build", lambda _: (SimpleNamespace(launch=lambda **x: launches.append(x)), None))
    cli("app", "--world", "pendulum", *(["--share"] if share else []))
    assert [launch["share"] for launch in launches] == [share]


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_a_space_is_pinned_free_by_default_and_refused_clearly(monkeypatch):
    calls = {}

    class Hub:
        def create_repo(self, name, **options):
            if name == "full/demo":
                response = SimpleNamespace(status_code=402, headers={}, request=None)
                raise HfHubHTTPError("402", response=response, server_message="Payment required")
            calls.update(options)
            return SimpleNamespace(repo_id=name)

        def upload_folder(self, folder_path, **_):
            calls["requirements"] = (Path(folder_path) / "requirements.txt").read_text().split()

    monkeypatch.setattr("huggingface_hub.HfApi", Hub)
    tool = runpy.run_path(str(ROOT / "tools" / "publish_space.py"))
    tool["publish"]("user/demo")
    assert (calls["space_hardware"], calls["private"]) == ("zero-a10g", True)
    unpinned = {line.split(">")[0] for line in calls["requirements"] if "==" not in line}
    assert unpinned == {"torch", "pydantic", "huggingface_hub"}
    with pytest.raises(tool["NotPublished"], match="Payment required\nA free account may host two"):
        tool["publish"]("full/demo")
    with pytest.raises(tool["NotPublished"], match="--hardware"):
        tool["publish"]("user/demo", world="longlive")


@pytest.mark.parametrize("zero_gpu", ["true", ""])
def test_on_zero_gpu_the_launcher_declares_the_function_that_it_demands(monkeypatch, zero_gpu):
    declared = []
    monkeypatch.setitem(sys.modules, "spaces", SimpleNamespace(GPU=declared.append))
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setenv("SPACES_ZERO_GPU", zero_gpu)
    runpy.run_path(str(ROOT / "app" / "launch.py"))
    assert len(declared) == bool(zero_gpu)

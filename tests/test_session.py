"""The playground's logic, from Python."""

import csv
import shutil

import numpy as np
import pytest
import torch
from cycleworld_app.web.shelf import Shelf
from PIL import Image

import cycleworld_core as cw
from cycleworld_core.errors import explain
from cycleworld_core.io.video import read_pictures
from cycleworld_core.playground.session import Rival, Session
from cycleworld_core.playground.slots import Slots
from cycleworld_core.worlds import catalogue
from support import RED, close

PLAN = cw.Timeline({0: RED, 3: "gravity pulls up"}, 4.5)
ON = cw.Guidance()


@pytest.fixture
def world(balls):
    return balls.resized((64, 64))


def finish(session, guidance):
    while not session.finished:
        session.advance(guidance)
    return session


def latents(world, guidance, timeline=PLAN):
    return torch.cat([chunk.latent for chunk in cw.generate(world, timeline, 5, guidance)], 1)


def steered(world):
    session = Session.begin(world, PLAN, seed=5)
    session.advance(None), session.advance(None)
    session.say("gravity pulls left")
    session.disturb(cw.Disturbance("noise", strength=0.3))
    session.advance(cw.Guidance(5, target="clean"))
    return finish(session, ON)


def test_controls_act_on_the_next_chunk_and_the_plan_resumes(world):
    history = steered(world).sides[0].history
    assert [c.text.split()[-1] for c in history] == ["down", "down", "left", "left", "up", "up"]
    assert [c.guidance and c.guidance.eta for c in history] == [None, None, 5, 10, 10, 10]
    assert [c.index for c in history if c.disturbance] == [2]


def test_editing_the_plan_keeps_live_prompts_and_extends_the_video(world):
    session = steered(world)
    session.retime(cw.Timeline({0: RED, 4.5: "no gravity"}, 6))
    assert [c.text for c in finish(session, ON).sides[0].history[5:]] == [
        "gravity pulls up",
        "no gravity",
        "no gravity",
    ]
    assert session.timeline.at(2) == {"gravity pulls left": 1}


@pytest.mark.parametrize("at", [0, 1, 3])
def test_an_unchanged_branch_repeats_even_a_steered_parent(world, at):
    parent = steered(world)
    assert torch.equal(finish(parent.branch(at), ON).sides[0].latents, parent.sides[0].latents)
    changed = finish(parent.branch(at), cw.Guidance(3)).sides[0]
    assert torch.equal(changed.latents[:, : 3 * at], parent.sides[0].latents[:, : 3 * at])
    assert {c.guidance.eta for c in changed.history[at:]} == {3}


@pytest.mark.parametrize("in_turn", [False, True])
@pytest.mark.parametrize("eta", [0, 3])
def test_each_side_of_a_comparison_is_the_video_that_it_would_be_alone(world, in_turn, eta):
    session = Session.begin(world, PLAN, 5, rival=Rival(eta=eta))
    session.in_turn = in_turn
    mine, theirs = finish(session, ON).sides
    assert torch.equal(mine.latents, latents(world, ON)) and torch.equal(
        theirs.latents, latents(world, cw.Guidance(eta))
    )
    first, second = session.report()
    assert (first["side"], second["side"]) == ("CGI, η = 10", "CGI, η = 3" if eta else "CGI off")
    assert first["intact"] > 0.8 and first["physics_error"] != second["physics_error"]


def test_an_idle_session_gives_up_its_cache_and_goes_on_alike(world):
    session = Session.begin(world, PLAN, 5)
    while not session.finished:
        session.advance(ON)
        session.release()
    assert torch.equal(session.sides[0].latents, latents(world, ON))


def test_exports_open_again(world, tmp_path):
    session = steered(world)
    session.retime(cw.Timeline(PLAN.segments, 6))
    session.say("=1+1 gravity pulls right")
    finish(session, ON)
    paths = {ending: session.export(tmp_path / f"x.{ending}") for ending in ("mp4", "gif", "csv", "json", "zip")}
    assert len(list(read_pictures(paths["mp4"]))) == Image.open(paths["gif"]).n_frames == 96
    assert cw.read_script(paths["json"]).videos == [session.timeline]
    rows = list(csv.DictReader(paths["csv"].read_text("utf-8-sig").splitlines()))
    assert [float(row["discrepancy"]) for row in rows[1:]] == [c.discrepancy for c in session.sides[0].history[1:]]
    assert rows[-1]["prompt"].startswith("'=")
    opened = Session.open(cw.Run.unpack(paths["zip"], tmp_path / "opened"), world)
    assert torch.equal(finish(opened.branch(0), ON).sides[0].latents, session.sides[0].latents)


def test_an_inspection_shows_what_the_chunk_was_measured_against(world):
    rollout = cw.Rollout(world, 1)
    chunks = [rollout.step(RED, cw.Guidance(window=(3, 4), target="clean")) for _ in range(3)]
    before, seen = rollout.latents, cw.inspect_chunk(rollout, 2)
    assert np.array_equal(seen.previous, chunks[1].frames)
    assert (
        np.abs(seen.reconstruction.astype(int) - seen.previous).mean()
        < 0.5 * np.abs(chunks[2].frames.astype(int) - seen.previous).mean()
    )
    assert [after == plain for plain, after in seen.steps] == [True, True, False, False]
    close(rollout.latents, before, 0)


def test_erasing_removes_only_what_is_in_the_region(balls):
    latent = torch.ones(1, *balls.chunk_shape)
    erased = cw.Disturbance("erase", (0, 0, 0.5, 1)).apply(balls, latent, latent)
    assert erased[0, 0, 0, 0].tolist() == [0, 0, 0, 1, 1, 1] * 2 and erased.mean() == 0.5


def test_visitors_queue_in_order_and_the_idle_give_way():
    now, idle = [0.0], []
    slots = Slots(2, idle.append, patience=10, clock=lambda: now[0])
    assert [slots.ask(who) for who in "abcd"] == [0, 0, 1, 2]
    slots.leave("a")
    now[0] = 8
    assert [slots.ask(who) for who in "dc"] == [1, 0]
    now[0] = 11
    assert (slots.ask("d"), idle, slots.ask("b")) == (0, ["b"], 1)


def test_running_out_of_memory_comes_with_a_remedy():
    assert "smaller size" in explain(torch.OutOfMemoryError("CUDA out of memory"))


def test_the_shelf_keeps_one_copy_of_a_worlds_default_variant():
    shutil.copytree(catalogue.find("balls"), catalogue.home() / "other")
    shelf = Shelf()
    assert shelf.get("other") is shelf.get("other", "baseline") is not shelf.get("other", "ccl")
    assert shelf.variants("other") == list(shelf.first.variants) and not shelf.offers_full_size

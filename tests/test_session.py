"""The playground's logic, from Python."""

import csv
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import cycleworld_core as cw
from cycleworld_app.widget import Playground
from cycleworld_core.errors import explain
from cycleworld_core.io.notation import parse_blend, parse_timeline
from cycleworld_core.io.video import read_pictures
from cycleworld_core.playground import export, planning
from cycleworld_core.playground.archive import unpack_runs
from cycleworld_core.playground.curves import COLOURS, HEIGHT, MARGIN, curve_frames
from cycleworld_core.playground.session import Rival, Session
from cycleworld_core.playground.sides import Recorded
from cycleworld_core.playground.slots import Slots
from cycleworld_core.playground.video import Video
from support import RED, close

PLAN = cw.Timeline({0: RED, 3: "gravity pulls up"}, 4.5)
ON = cw.Guidance(target="clean")


@pytest.fixture(scope="module")
def world(balls):
    return balls.resized((64, 64))


def finish(session, guidance):
    while not session.finished:
        session.advance(guidance)
    return session


def latents(session, side=0):
    return session.sides[side].rollout.latents


def alone(world, guidance):
    return torch.cat([chunk.latent for chunk in cw.generate(world, PLAN, 5, guidance)], 1)


def ways(session):
    return [chunk.text.split()[-1] for chunk in session.sides[0].history]


@pytest.fixture(scope="module")
def steered(world):
    """Finished. Tests change only its branches."""
    session = Session.begin(world, PLAN, seed=5)
    session.advance(None), session.advance(cw.Guidance(0))
    assert session.say("gravity pulls left") == range(2, 4)
    assert session.disturb(cw.Disturbance("noise", strength=0.3)) == 2
    session.advance(cw.Guidance(5, target="clean"))
    return finish(session, ON)


@pytest.fixture(scope="module")
def compared(world):
    return finish(Session.begin(world, PLAN, 5, rival=Rival(eta=0)), ON)


def test_controls_act_on_the_next_chunk_and_the_plan_resumes(steered):
    assert ways(steered) == ["down", "down", "left", "left", "up", "up"]
    assert [c.index for c in steered.sides[0].history if c.disturbance] == [2]
    assert steered.labels == ["CGI off, η 5 from 1.5 s, η 10 from 2.25 s"]


def test_a_label_tells_of_the_chunks_and_not_of_the_last_setting(compared):
    assert finish(compared.branch(5), None).labels == ["CGI η 10, off from 3.75 s", "CGI off"]


def test_an_edit_changes_only_what_has_not_played(steered):
    session = steered.branch(6)
    session.retime(cw.Timeline({0: "a green ball", 1: "gravity pulls right", 5: "no gravity"}, 6))
    assert ways(finish(session, ON)) == [*ways(steered), "right", "gravity"]
    assert session.timeline.by_chunk(session.world) == [chunk.prompts[0] for chunk in session.sides[0].history]
    assert torch.equal(latents(finish(session.branch(0), ON)), latents(session))
    session.retime(cw.Timeline({0: RED}, 1))
    assert session.finished and session.timeline.seconds == 6


def test_a_live_prompt_outlasts_an_edit_only_while_it_is_in_force(steered):
    for at, expected in ((3, "gravity pulls left"), (5, RED)):
        session = steered.branch(at)
        session.retime(cw.Timeline({0: RED}, 4.5))
        assert session.timeline.at(4) == {expected: 1}


@given(st.lists(st.integers(1, 4), min_size=1, max_size=5), st.integers(0, 19))
def test_a_live_prompt_loses_no_line(world, lengths, chunk):
    lines = [f"line {n}" for n in range(len(lengths))]
    plan = cw.Timeline.lasting(lines, [0.75 * length for length in lengths])
    timeline, gets = planning.interrupted(plan, world, chunk, {"live": 1.0})
    texts = [next(iter(blend)) for blend in timeline.by_chunk(world)]
    assert [n for n, text in enumerate(texts) if text == "live"] == list(gets) and all(n >= chunk for n in gets)
    assert [text for text in dict.fromkeys(texts) if text != "live"] == lines
    assert gets or chunk >= sum(lengths) or set(lengths[-1:]) == {1}


@pytest.mark.parametrize("at", [0, 3])
def test_an_unchanged_branch_repeats_even_a_steered_parent(steered, at):
    assert torch.equal(latents(finish(steered.branch(at), ON)), latents(steered))
    changed = finish(steered.branch(at), cw.Guidance(3, target="clean"))
    assert torch.equal(latents(changed)[:, : 3 * at], latents(steered)[:, : 3 * at])
    assert {c.guidance.eta for c in changed.sides[0].history[at:]} == {3}


def test_a_branch_can_leave_the_later_prompts_and_disturbances_behind(steered):
    branch = finish(steered.branch(1, "no gravity", keep_later=False), None)
    assert ways(branch) == ["down", *["gravity"] * 5] and not any(c.disturbance for c in branch.sides[0].history)


def test_a_branch_with_another_seed_and_a_rival_is_saved_as_what_it_is(steered, world, tmp_path):
    branch = finish(steered.branch(4).continued_by(world, 6, Rival(eta=0)), ON)
    assert ways(branch) == ways(steered) and branch.labels[1].endswith("off from 3 s")
    assert torch.equal(latents(branch, 1)[:, :12], latents(steered)[:, :12])
    assert not torch.equal(latents(branch), latents(steered))
    run, _ = unpack_runs(branch.export(tmp_path / "run.zip"), tmp_path)
    assert run.seed == 6 and torch.equal(torch.cat([chunk.latent for chunk in run.repeat(world)], 1), latents(branch))


@pytest.mark.parametrize(("in_turn", "eta"), [(False, 0), (True, 3)])
def test_each_side_of_a_comparison_is_the_video_that_it_would_be_alone(world, in_turn, eta):
    session = Session.begin(world, PLAN, 5, rival=Rival(eta=eta))
    session.in_turn = in_turn
    while not session.finished:
        session.advance(ON)
        session.release()  # as an idle tab's does
    assert torch.equal(latents(session), alone(world, ON))
    assert torch.equal(latents(session, 1), alone(world, cw.Guidance(eta, target="clean")))
    first, second = session.report()
    assert (first["side"], second["side"]) == ("CGI η 10", "CGI η 3" if eta else "CGI off")
    assert first["intact"] > 0.8 and first["physics_error"] != second["physics_error"]


def test_exports_open_again(steered, world, tmp_path):
    session = steered.branch(6)
    session.retime(cw.Timeline(PLAN.segments, 6))
    session.say("gravity pulls right")
    finish(session, ON)
    paths = {ending: session.export(tmp_path / f"x.{ending}") for ending in ("mp4", "gif", "csv", "json", "zip")}
    assert len(list(read_pictures(paths["mp4"]))) == Image.open(paths["gif"]).n_frames == 96
    assert cw.read_script(paths["json"]).videos == [session.timeline]
    rows = list(csv.DictReader(paths["csv"].read_text("utf-8-sig").splitlines()))
    assert [float(row["discrepancy"]) for row in rows[1:]] == [c.discrepancy for c in session.sides[0].history[1:]]
    assert [row["eta"] for row in rows[:3]] == ["", "", "5"]
    opened = Session.open(cw.Run.unpack(paths["zip"], tmp_path / "opened"), world)
    assert torch.equal(latents(finish(opened.branch(0), ON)), latents(session))


def test_a_prompt_is_no_formula_in_a_spreadsheet(tmp_path):
    session = finish(Session.begin(cw.load_world("pendulum"), cw.Timeline({0: "=1+1 go"}, 0.75)), None)
    assert ",'=1+1 go," in session.export(tmp_path / "x.csv").read_text("utf-8-sig")


def test_a_comparisons_files_hold_both_sides_under_their_names(compared, world, tmp_path):
    rows = list(csv.DictReader(compared.export(tmp_path / "x.csv").read_text("utf-8-sig").splitlines()))
    named = {(row["side"], row["guidance"]) for row in rows if row["chunk"] != "0"}
    assert named == {("left", "CGI off"), ("right", "CGI η 10 (clean)")}

    assert "left/run.json" in zipfile.ZipFile(compared.export(tmp_path / "x.zip")).namelist()
    right, left = unpack_runs(tmp_path / "x.zip", tmp_path)
    again = finish(Session.open(right, world, (left, world)).branch(4), ON)
    assert all(torch.equal(latents(again, side), latents(compared, side)) for side in (0, 1))
    assert Video([Recorded(right), Recorded(left)], right.timeline).labels == compared.labels

    header = next(read_pictures(compared.export(tmp_path / "x.mp4")))[:22]
    ink = [(half > 128).sum() for half in np.split(header, 2, 1)]
    assert 0 < ink[0] < ink[1]  # "CGI off" is shorter than "CGI η 10".


def test_a_long_gif_is_sped_up_and_never_cut(compared, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "GIF_PICTURES", 30)
    assert export.gif_speed(compared) == 3 and Image.open(compared.export(tmp_path / "x.gif")).n_frames == 72 // 3


def test_two_videos_play_together_if_they_fit(steered, world, balls):
    other = finish(Session.begin(world, cw.Timeline({0: "a green ball"}, 1.5), 6), None)
    pair = steered.beside(other)
    assert pair.made == 2 and pair.labels == ["seed 5, CGI off", "seed 6, CGI off"]
    assert pair.caption(1) == f"a green ball  |  {RED}" and np.array_equal(pair.pictures(1)[1], other.pictures(1)[0])
    with pytest.raises(cw.Refusal, match="one size"):
        steered.beside(finish(Session.begin(balls, cw.Timeline({0: RED}, 0.5)), None))


def test_the_compare_command_writes_three_files_and_replaces_none(cli, tmp_path):
    command = ("compare", "--world", "balls", "--size", "64x64", "--prompt", RED, "--seconds", 1.5, "--out", tmp_path)
    cli(*command, "--gif-width", 200, "--gif-speed", 4)
    files = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    assert set(files) == {"comparison.mp4", "comparison.gif", "comparison.png"}
    gif = Image.open(tmp_path / "comparison.gif")
    assert (gif.width, gif.n_frames, len(list(read_pictures(tmp_path / "comparison.mp4")))) == (200, 6, 24)
    cli(*command, "--seed", 1, refused="exists already")
    assert files == {path.name: path.read_bytes() for path in tmp_path.iterdir()}


def test_an_array_world_plays_as_curves_beside_its_true_error():
    pendulum = cw.load_world("pendulum")
    session = Session.begin(pendulum, cw.Timeline({0: "go"}, 3))
    while not session.finished:
        session.advance(None)
        errors = session.sides[0].errors()
    assert errors == pytest.approx(pendulum.domain.errors(pendulum, session.sides[0].history)[0])
    assert session.pictures(3)[0].shape == (12, HEIGHT, 384, 3)

    ramp = np.arange(24.0)[:, None]
    (frames,) = curve_frames([ramp], 12)
    inked = np.abs(frames[:, :, -2].astype(int) - Image.new("RGB", (1, 1), COLOURS[0]).getpixel((0, 0))).sum(-1)
    expected = MARGIN + (HEIGHT - 2 * MARGIN) * (1 - ramp[12:, 0] / 23)
    assert np.abs(inked.argmin(1) - expected).max() < 6


@pytest.mark.parametrize("timing", ["[3s]", "[3]", "[3 sec]", "[ 3 Seconds ]", "[3,0s]", "[3s, fade 0]", "[3s]."])
def test_a_timing_is_read_however_it_is_typed(timing):
    assert parse_timeline(f"one {timing}\ntwo", 6, 9) == cw.Timeline({0: "one", 3: "two"}, 9)


@pytest.mark.parametrize(
    "line",
    [
        *("b [3s, fde 2s]", "b [3s", "b 3s]", "b [2m]", "b [0:05]", "[3s] b", "b (3s)", "b [fade]"),
        *("b (30%", "b (70%) + c (30%", "b (70%) + c", "b + c (30%)", "b (70%) c (30%)", "b 70% + c 30%"),
    ],
)
def test_a_broken_timing_or_weight_names_its_line(line):
    with pytest.raises(cw.Refusal, match="line 2"):
        parse_timeline(f"a\n{line}", 6, 12)


@pytest.mark.parametrize("text", ["a battery (30%) blinks", "salt + pepper", "a sign [OPEN]", "100% wool", "the 1920s"])
def test_ordinary_words_stay_words(text):
    assert parse_blend(text) == parse_timeline(text, 6, 6).at(0) == {text: 1}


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


def test_the_prompts_to_come_are_encoded_ahead(world, monkeypatch):
    asked = []
    monkeypatch.setattr(world.text_encoder, "encode_ahead", asked.append)
    session = Session.begin(world, PLAN)
    session.advance(None)
    session.say("no gravity")
    assert asked == [[RED, "gravity pulls up"], ["no gravity", "gravity pulls up"]]


def test_guidance_repairs_an_erasure_in_islands(islands):
    session = Session.begin(islands.resized((32, 32)), cw.Timeline({0: "fly east"}, 2.25), rival=Rival(eta=0))
    session.advance(None)
    session.disturb(cw.Disturbance("erase", (0.25, 0.25, 0.75, 0.75)))
    guided, unguided = (side.errors()[-1] for side in finish(session, cw.default_guidance(islands)).sides)
    assert guided < 0.02 and unguided > 0.1


def test_the_widget_compares_where_guidance_is_known_to_help(islands, world):
    assert not Playground(world).compare.value
    playground = Playground(islands.resized((32, 32)))
    playground.step(), playground.step()
    assert playground.session.labels == ["CGI η 10", "CGI off"] and "CGI off" in playground.labels.value
    assert list(playground.chart.data[2].y) == playground.session.sides[0].errors()

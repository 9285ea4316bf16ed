"""The simulator, the text encoder, the scores, and the shipped weights."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import cycleworld_core as cw
from cycleworld_core.domains.balls import simulator as sim
from cycleworld_core.domains.balls.codec import MAP, to_latents
from cycleworld_core.domains.balls.drawing import colour_maps, render
from cycleworld_core.domains.balls.scores import Expected, score
from cycleworld_core.domains.balls.tracking import Tracks, track
from cycleworld_core.domains.balls.vocabulary import Scene, parse
from cycleworld_core.evaluation.statistics import Tally
from cycleworld_core.evaluation.trials import Protocol, codec_ceiling, run_trials
from cycleworld_core.models.codec import to_uint8

PRESENT = np.array([[1, 0, 0, 0], [0, 1, 1, 0], [1, 1, 0, 1], [1, 1, 1, 1]] * 4, bool)
DOWN = np.array(sim.GRAVITY["down"])


def simulated(chunks=14, gravity=DOWN):
    start = sim.random_start(PRESENT, np.random.default_rng(0))
    return start, *sim.simulate(start, np.broadcast_to(gravity, (len(PRESENT), 12 * chunks, 2)))


def scores_of(path, gravity=DOWN):
    chunks = path.shape[1] // 12
    path = np.where(PRESENT[:, None, :, None], path, np.nan)
    expected = Expected(PRESENT, np.broadcast_to(gravity, (len(path), chunks, 2)), np.zeros((len(path), chunks), int))
    return {k: t.estimate().value for k, t in score(Tracks(path, ~np.isnan(path[..., 0])), expected).items()}


def test_the_simulator_conserves_energy_and_keeps_balls_apart_and_inside():
    start, path, end = simulated(80)
    before, after = (((s.velocity**2).sum(-1) / 2 - s.position @ DOWN) * PRESENT for s in (start, end))
    np.testing.assert_allclose(after.sum(1), before.sum(1), atol=1e-9)
    assert np.abs(path - 0.5).max() < 0.5 - 0.9 * sim.RADIUS
    crowded = path[PRESENT.all(1)]
    assert np.linalg.norm(crowded[:, :, sim.PAIRS[0]] - crowded[:, :, sim.PAIRS[1]], axis=-1).min() > 1.85 * sim.RADIUS


def test_free_flight_is_a_parabola_and_a_head_on_collision_swaps_velocities():
    position = np.array([[[0.3, 0.3], [0.7, 0.3], [0, 0], [0, 0]]])
    velocity = np.array([[[0.3, 0], [-0.1, 0], [0, 0], [0, 0]]])
    _, end = sim.simulate(sim.State(position, velocity, np.array([[1, 1, 0, 0]], bool)), np.tile(DOWN, (1, 16, 1)))
    np.testing.assert_allclose(end.velocity[0, :2], [[-0.1, sim.G], [0.3, sim.G]])
    np.testing.assert_allclose(end.position[0, :2, 1], 0.3 + sim.G / 2)


@pytest.mark.parametrize(
    "prompt, colours, gravity, ignored",
    [
        ("A RED ball and a Blue ball bounce, gravity pulls down.", ("red", "blue"), "down", ()),
        ("gravity pulls to the left; crimson and golden spheres", ("red", "yellow"), "left", ()),
        ("a shiny green ball", ("green",), "none", ("shiny",)),
        ("no gravity", (), "none", ()),
        ("zero-gravity, blue ball", ("blue",), "none", ()),
        ("gravity off", (), "none", ()),
        ("the balls fall", (), "down", ()),
        ("balls fall upwards", (), "up", ()),
        ("a red ball but no blue ball, gravity", ("red",), "down", ("blue",)),
        ("a red ball on the left, gravity pulls right", ("red",), "right", ("left",)),
        ("gravity pulls up, not down", (), "up", ("down",)),
        ("a red ball without gravity", ("red",), "none", ()),
    ],
)
def test_prompts_are_read_as_meant(prompt, colours, gravity, ignored):
    assert parse(prompt) == Scene(colours, gravity, ignored)


@given(st.sets(st.sampled_from(list(sim.COLOURS))), st.sampled_from(list(sim.GRAVITY)), st.randoms())
def test_clause_order_does_not_matter(colours, gravity, random):
    scene = Scene(tuple(c for c in sim.COLOURS if c in colours), gravity)
    clauses = str(scene).split(", ")
    random.shuffle(clauses)
    assert parse(random.choice([". ", " and ", ", ", " "]).join(clauses).upper()) == scene


def test_later_colours_have_no_effect_and_unknown_prompts_are_refused():
    assert parse("a red ball, gravity pulls up", opening=False) == Scene((), "up", ("red",))
    with pytest.raises(cw.Refusal, match="full-size"):
        parse("a cat surfing")
    with pytest.raises(cw.Refusal, match="at once"):
        parse("gravity pulls left and gravity pulls up")


def test_tracking_finds_the_simulators_balls():
    position = simulated(1)[1][:, :3]
    tracks = track(to_uint8(render(torch.tensor(position).float(), torch.tensor(PRESENT[:, None]), 128)).numpy())
    assert (tracks.whole == PRESENT[:, None]).all() and (tracks.seen == PRESENT[:, None]).all()
    assert np.nanmax(np.abs(tracks.position - position)) < 0.3 / 128


def test_true_physics_scores_perfectly():
    scores = scores_of(simulated()[1])
    assert (scores["intact"], scores["fault_rate"], scores["obedience"]) == (1, 0, 1)
    assert scores["physics_error"] < 0.03 and scores["motion"] == pytest.approx(1, abs=0.05)


def test_each_score_catches_its_own_fault():
    path = simulated()[1]
    frozen, vanishing, jumping = path.copy(), path.copy(), path.copy()
    frozen[:, 12:] = path[:, 11:12]
    assert scores_of(frozen)["motion"] == 0 and scores_of(frozen)["obedience"] < 0.1
    vanishing[:, 84:] = np.nan
    scores = scores_of(vanishing)
    assert (scores["intact"], scores["fault_rate"]) == (0.5, pytest.approx(1 / 7))
    assert scores["physics_error"] == pytest.approx(2 * 7 / 13, abs=0.02)
    jumping[:, 90:, :, 0] += 0.3
    assert scores_of(jumping)["fault_rate"] == pytest.approx(1 / 13) and scores_of(jumping)["intact"] == 1
    assert scores_of(path, -DOWN)["obedience"] == scores_of(path, 0 * DOWN)["obedience"] == 0


def test_intervals_are_paired():
    noise = np.random.default_rng(0).normal(size=400)
    alone = Tally.of(noise).estimate()
    assert alone.high - alone.low == pytest.approx(2 * 1.96 / 20, rel=0.15)
    paired = Tally.of(noise + 1).estimate(minus=Tally.of(noise))
    assert (paired.low, paired.high) == (pytest.approx(1), pytest.approx(1))


def test_the_decoder_shows_faults_instead_of_repairing_them(balls):
    here, there = torch.full((1, 4, 4, 2), 0.3), torch.full((1, 4, 4, 2), 0.7)
    red = torch.tensor([1.0, 0, 0, 0])
    for maps, seen, whole in [
        (colour_maps(here, red, MAP), True, True),
        (colour_maps(here, 0.42 * red, MAP), True, False),
        (colour_maps(here, 0.1 * red, MAP), False, False),
        (colour_maps(here, red, MAP) + colour_maps(there, red, MAP), True, False),
    ]:
        tracks = track(balls.codec.frames(to_latents(maps), (128, 128), {}).numpy())
        assert (tracks.seen[0, 0, 0], tracks.whole[0, 0, 0]) == (seen, whole)


def test_the_shipped_codec_reaches_the_ceiling(balls):
    scores = codec_ceiling(balls, Protocol(16)).scores()
    assert scores["intact"].estimate().value >= 0.99 and scores["obedience"].estimate().value >= 0.99


def test_the_shipped_world_meets_its_targets(balls):
    scores = {
        k: t.estimate().value for k, t in run_trials(balls, Protocol(64), cw.default_guidance(balls)).scores().items()
    }
    assert scores["intact"] >= 0.9 and 0.75 <= scores["motion"] <= 1.25 and scores["obedience"] >= 0.9, scores


def test_the_shipped_world_follows_switches(balls):
    scores = run_trials(replace(balls, corrector=None), Protocol(16, seconds=18, switch_every=6)).scores()
    assert scores["obedience"].estimate().value >= 0.8


def test_a_context_that_the_world_never_saw_is_refused():
    with pytest.raises(cw.Refusal, match="context of 6 only"):
        cw.load_world("balls", context=9)

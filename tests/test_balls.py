"""The simulator, the text encoder, the scores, and the shipped weights."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import cycleworld_core as cw
from cycleworld_core.domains.balls import format_1
from cycleworld_core.domains.balls import simulator as sim
from cycleworld_core.domains.balls.codec import MAP, to_latents
from cycleworld_core.domains.balls.drawing import colour_maps, render
from cycleworld_core.domains.balls.scores import Expected, score
from cycleworld_core.domains.balls.tracking import Tracks, track
from cycleworld_core.domains.balls.vocabulary import GRAMMAR, Lexicon, LexiconConfig, Scene, parse
from cycleworld_core.evaluation.statistics import Tally
from cycleworld_core.evaluation.trials import Protocol, play, true_chunks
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
    "prompt, colours, gravity",
    [
        ("A RED ball and a Blue ball bounce, gravity pulls down.", ("red", "blue"), "down"),
        ("gravity pulls to the left; crimson and golden spheres", ("red", "yellow"), "left"),
        ("red, green and yellow balls, gravity pulls down", ("red", "green", "yellow"), "down"),
        ("a red ball, a blue ball and a yellow ball bounce, gravity pulls down", ("red", "blue", "yellow"), "down"),
        ("a green ball and a blue ball", ("green", "blue"), "none"),
        ("up", (), "up"),
        ("no gravity", (), "none"),
        ("zero-gravity, blue ball", ("blue",), "none"),
        ("gravity off", (), "none"),
        ("the balls fall", (), "down"),
        ("a red ball falls upwards", ("red",), "up"),
        ("a red ball without gravity", ("red",), "none"),
    ],
)
def test_prompts_are_read_as_meant_and_as_in_the_first_release(prompt, colours, gravity):
    assert parse(prompt) == Scene(colours, gravity) == Scene(*format_1.colours_and_gravity(prompt))


@pytest.mark.parametrize(
    "prompt, nearest",
    [
        ("gravity doesn't pull down", "no gravity"),
        ("gravity stops pulling down", "no gravity"),
        ("stop pulling left", "no gravity"),
        ("a red ball falls from the top", "a red ball, gravity pulls down"),
        ("a red ball on the left", "a red ball, no gravity"),
        ("a red ball left", "a red ball, no gravity"),
        ("a red ball in a green box", "a red ball, no gravity"),
        ("a red ball and no blue ball, gravity pulls up", "a red ball, gravity pulls up"),
        ("no red or blue ball", "a red ball and a blue ball, gravity pulls down"),
        ("gravity pulls lfet", "gravity pulls left"),
        ("gravity pulls -left", "gravity pulls left"),
        ("add a green ball", "a green ball, no gravity"),
        ("a red ball and a red ball", "a red ball, no gravity"),
        ("gravity pulls left and up", "gravity pulls left"),
        ("gravity pulls left, then right", "gravity pulls left"),
        ("a cat surfing", "a red ball and a blue ball, gravity pulls down"),
        ("the", "a red ball and a blue ball, gravity pulls down"),
    ],
)
def test_a_prompt_that_could_be_misread_is_refused_with_one_that_works(prompt, nearest):
    with pytest.raises(cw.Refusal, match=f'"{nearest}"'):
        parse(prompt)


@given(st.lists(st.sampled_from([*GRAMMAR.words, "not", "from", "lfet", ",", "and"]), max_size=8))
def test_the_nearest_prompt_always_works_and_a_denial_never_passes(words):
    if nearest := GRAMMAR.nearest(" ".join(words)):
        assert str(parse(nearest)) == nearest
    with pytest.raises(cw.Refusal):
        parse(" ".join([*words[:3], "not", *words[3:]]))


@given(st.sets(st.sampled_from(list(sim.COLOURS))), st.sampled_from(list(sim.GRAVITY)), st.randoms())
def test_clause_order_does_not_matter(colours, gravity, random):
    scene = Scene(tuple(c for c in sim.COLOURS if c in colours), gravity)
    clauses = str(scene).split(", ")
    random.shuffle(clauses)
    assert parse(random.choice([". ", " and ", ", ", " "]).join(clauses).upper()) == scene


def test_a_later_prompt_cannot_add_a_ball_or_drop_gravity_by_omission(balls):
    rollout = cw.Rollout(balls, decode=False)
    rollout.step("a red ball"), rollout.step("a red ball")
    with pytest.raises(cw.Refusal, match="only the first chooses"):
        rollout.step("now a green ball")
    with pytest.raises(cw.Refusal, match="only the first chooses"):
        cw.Timeline.every(3, ["a red ball, gravity pulls down", "a green ball"]).check(balls)


@pytest.mark.parametrize("prompt", ["a red ball and a ceiling", "a red ball with a floor", "a red ball, a lemon"])
def test_a_thing_is_not_read_as_a_direction_or_a_colour(prompt):
    with pytest.raises(cw.Refusal):
        parse(prompt)


def test_later_colours_are_listed_as_without_effect():
    reading = Lexicon(LexiconConfig()).read("a red ball, gravity pulls up", opening=False)
    assert (reading.text, reading.ignored) == ("gravity pulls up", ("red",))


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


def scored(world, protocol, guidance=None):
    trial = world.domain.trial(world, protocol, protocol.all_seeds)
    chunks = play(world, trial, protocol.all_seeds, guidance)
    return {name: tally.estimate().value for name, tally in world.domain.score(world, chunks).items()}


def test_the_shipped_codec_reaches_the_ceiling(balls):
    protocol = Protocol(16)
    scores = balls.domain.score(balls, true_chunks(balls, balls.domain.true_trial(balls, protocol, protocol.all_seeds)))
    assert scores["intact"].estimate().value >= 0.99 and scores["obedience"].estimate().value >= 0.99


def test_the_shipped_world_meets_its_targets(balls):
    scores = scored(balls, Protocol(64), cw.default_guidance(balls))
    assert scores["intact"] >= 0.9 and 0.75 <= scores["motion"] <= 1.25 and scores["obedience"] >= 0.9, scores


def test_the_shipped_world_follows_switches(balls):
    assert scored(replace(balls, corrector=None), Protocol(16, seconds=18, switch_every=6))["obedience"] >= 0.8


def test_a_context_that_the_world_never_saw_is_refused():
    with pytest.raises(cw.Refusal, match="context of 6 only"):
        cw.load_world("balls", context=9)

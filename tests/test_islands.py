"""The world `islands`: its simulator, codec and scores against known answers, and then the shipped weights."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw

import cycleworld_core as cw
from cycleworld_core.domains.islands import scores
from cycleworld_core.domains.islands.clips import FlightClips
from cycleworld_core.domains.islands.codec import paint, to_maps
from cycleworld_core.domains.islands.recipe import RECIPES, mirrored
from cycleworld_core.domains.islands.simulator import SCENERIES, SIDE, SPEED, make_maps, seen_from
from cycleworld_core.evaluation.bound import measure_bound
from cycleworld_core.evaluation.trials import Protocol, true_chunks
from cycleworld_core.models.corrector import PaperCorrector
from cycleworld_core.models.local import LocalConfig, LocalNetwork
from cycleworld_core.randomness import keyed_noise
from cycleworld_core.training.plan import Network
from support import close

MAPS = make_maps(torch.arange(4), keyed_noise((4, 2, SIDE, SIDE), "test"))
SHIFTS = st.tuples(st.floats(-0.1, 0.1), st.floats(-0.1, 0.1))


def moved(maps, x, y):
    return seen_from(maps, torch.tensor([[[x, y]]]).expand(len(maps), 1, 2))[:, 0]


def fly(world, guidance, chunks, prompt="fly east", **options):
    rollout = cw.Rollout(world, decode=False, **options)
    while len(rollout) < chunks:
        rollout.step(prompt, guidance)
    return rollout


def final_error(rollout):
    return rollout.world.domain.errors(rollout.world, rollout.history)[:, -1].mean()


def test_flying_east_slides_the_map_to_the_left():
    close(moved(MAPS, 3 / SIDE, -2 / SIDE), MAPS.roll((2, -3), (-2, -1)))


def test_maps_have_their_scenerys_mean_and_a_variance_of_one():
    maps = make_maps(torch.arange(4).repeat(256), keyed_noise((1024, 2, SIDE, SIDE))).unflatten(0, (256, 4))
    close(maps.mean((0, 3, 4)), torch.tensor([(s.height, s.moisture) for s in SCENERIES.values()]))
    close(maps.var((3, 4)).mean(0), torch.ones(4, 2), 0.06)


def test_pictures_have_no_seam_and_read_back_as_their_maps():
    pictures, rolled = (paint(maps, (384, 384)).float() for maps in (MAPS, MAPS.roll(16, -1)))
    assert (pictures.roll(192, 2) - rolled).abs().mean() < 0.05
    assert scores.map_error(scores.read_back(MAPS), MAPS).mean() < 0.02


@given(SHIFTS)
def test_scores_tell_a_shift_from_a_change(shift):
    after = moved(MAPS, *shift)
    close(scores.camera_move(MAPS, after), torch.tensor(shift).expand(4, 2), 1e-4)
    assert scores.likeness(after, MAPS).min() > 0.995 and scores.likeness(after.flip(0), MAPS).max() < 0.75


def test_the_truth_scores_perfectly_and_a_frozen_video_does_not(islands):
    trial = islands.domain.true_trial(islands, Protocol(2, 6, switch_every=1.5), [0, 1])
    chunks = true_chunks(islands, trial)
    frozen = [replace(chunk, latent=chunks[0].latent) for chunk in chunks]
    true, still = (
        {k: t.estimate().value for k, t in islands.domain.score(islands, x).items()} for x in (chunks, frozen)
    )
    assert true["map_error"] < 0.005 and true["wrong_coast"] < 0.01 and true["speed"] == pytest.approx(1, abs=1e-3)
    assert still["map_error"] > 0.5 and still["speed"] == pytest.approx(0, abs=1e-3) and still["likeness"] > 0.995


@pytest.mark.parametrize(
    "prompt, way",
    [
        ("fly north", (0, -1)),
        ("Fly to the West.", (-1, 0)),
        ("hover", (0, 0)),
        ("fly south-east", (0.5, 0.5)),
        ({"fly east": 3, "fly north": 1}, (0.75, -0.25)),
    ],
    ids=str,
)
def test_the_camera_goes_where_the_prompt_says(islands, prompt, way):
    for guidance, tolerance in ((None, 0.15), (cw.default_guidance(islands), 0.001)):
        maps = to_maps(fly(islands, guidance, 2, prompt).latents)
        close(scores.camera_move(maps[:, 11], maps[:, 23])[0] / (0.75 * SPEED), torch.tensor(way).float(), tolerance)


def test_the_first_prompt_chooses_the_scenery(islands):
    prompts = [f"hover over {scenery}" for scenery in SCENERIES]
    maps = to_maps(cw.Rollout(islands, range(4), decode=False).step(prompts).latent)
    close(maps.mean((1, 3, 4)), torch.tensor([(s.height, s.moisture) for s in SCENERIES.values()]), 0.25)


@pytest.mark.parametrize(
    "prompt, words",
    [
        ("a red ball, gravity pulls down", "--world balls"),
        ("no gravity", "--world balls"),
        ("don't fly north", '"hover"'),
        ("fly nroth", '"fly north"'),
        ("fly from the east", "not sure"),
        ("turn right", "not sure"),
        ("fly north and south", "at once"),
        ("a desert", '"fly east over a desert"'),
    ],
)
def test_a_prompt_that_could_be_misread_is_refused_with_a_remedy(islands, prompt, words):
    with pytest.raises(cw.Refusal, match=words):
        islands.text_encoder.read(prompt, opening=True)


def test_the_default_guidance_keeps_the_map_and_a_huge_step_does_too(islands):
    guidance = cw.default_guidance(islands)
    off, on, huge = (final_error(fly(islands, g, 20)) for g in (None, guidance, replace(guidance, eta=10_000)))
    assert max(on, huge) < 0.01 * off
    assert final_error(fly(islands, replace(guidance, eta=30, backtrack=False), 8)) > off


def test_the_local_corrector_is_far_more_exact_than_the_papers(islands):
    torch.manual_seed(0)
    clips = FlightClips().clips(0, 8, 2, steady=True)
    (previous, x), text = clips.latents.unbind(1), clips.text[:, 1]
    correctors = islands.corrector, cw.load_world("islands", corrector="paper").corrector
    local, paper, mirror = (
        cw.cycle_discrepancy(r.given(text), x, previous, torch.randn_like(x)).mean()
        for r in (*correctors, PaperCorrector(mirrored(islands.generator)))
    )
    assert 1000 * local < paper < 0.02 and mirror < 0.02


def test_the_local_corrector_gives_the_whole_chunk_before_also_across_a_turn(islands):
    torch.manual_seed(0)
    clips = FlightClips().clips(0, 16, 2)
    (previous, x), (earlier, text) = clips.latents.unbind(1), clips.text.unbind(1)
    assert (earlier != text).any()
    close(islands.corrector.whole(text, earlier).predict(x, x), previous, 0.01)


def test_the_variant_ccl_drifts_less_than_its_twin(islands):
    worlds = islands, cw.load_world("islands", variant="ccl")
    baseline, ccl = (final_error(fly(world, None, 20, seed=range(4))) for world in worlds)
    assert ccl < 0.9 * baseline


def test_the_bound_is_tight_for_an_error_that_is_known(islands):
    """With an exact R, adding 0.01 to every true chunk gives C = 1 and a drift of exactly n·δ."""

    def off_by_a_constant(z, step):
        return cw.Guidance(target="clean", k=3)(z, step) + 0.01

    row = measure_bound(islands, Protocol(2, 3), off_by_a_constant).rows["CGI on"]
    delta = 0.01 * np.prod(islands.chunk_shape) ** 0.5
    assert row["C"] == pytest.approx(1, abs=0.002) and row["δ"] == pytest.approx(delta, rel=0.02)
    assert row["last_drift"].value == pytest.approx(3 * delta, rel=0.02)
    assert [row["last_bound"], row["last_bound_by_theorem"]] == pytest.approx([3 * delta] * 2, rel=0.05)


@pytest.mark.parametrize("ground, ink", [("white", "crimson"), ("black", "white"), ("#14468a", "white")])
def test_a_drawing_becomes_land_and_stays(islands, tmp_path, ground, ink):
    picture = Image.new("RGB", (300, 300), ground)
    ImageDraw.Draw(picture).line([(80, 50), (80, 240), (220, 240)], ink, 12)
    picture.save(tmp_path / "L.png")
    rollout = fly(islands, cw.default_guidance(islands), 4, "hover", start=cw.read_start(islands, tmp_path / "L.png"))
    land = to_maps(rollout.latents)[0, -1, 0].numpy() > 0
    drawn = (np.array(picture.resize((SIDE, SIDE), Image.NEAREST)) != picture.getpixel((0, 0))).any(-1)
    assert land[drawn].all() and land[~drawn].mean() < 0.08


def test_a_video_of_its_own_continues_where_it_ended(islands, cli, tmp_path):
    cli("generate", "--prompt", "fly east", "--seconds", 1.5, "--out", tmp_path)
    run = cw.Run.load(tmp_path)
    assert run.origin.world == "islands" and run.chunks[1].guidance == cw.default_guidance(islands)
    assert (cw.read_start(islands, tmp_path / "video.mp4") - run.chunks[-1].latent).square().mean() < 0.05


def test_drift_says_that_the_cycle_helps(cli, tmp_path):
    report = json.loads(cli("eval", "drift", "--seeds", 5, "--seconds", 2.25, "--json", "--out", tmp_path))
    off, cgi, repetition = (report["arms"][name] for name in ("off", "cgi", "repetition"))
    assert report["seconds"] == [0.75, 1.5] and off["low"][1] < off["error"][1] < off["high"][1]
    assert 100 * cgi["error"][1] < min(off["error"][1], repetition["error"][1])
    assert cgi["motion"] == pytest.approx([1, 1], abs=0.01) and "The cycle helps here" in report["notes"][0]
    assert {path.name for path in tmp_path.iterdir()} == {f"drift.{x}" for x in ("md", "json", "png", "pdf")}


def test_the_recipe_makes_a_world_with_both_correctors(tmp_path, monkeypatch):
    monkeypatch.setattr("cycleworld_core.sampling.calibration.VIDEOS", 1)
    full = RECIPES["islands"]
    few = {"steps": 1, "batch": 1}
    recipe = replace(
        full,
        network=Network(12, 1, 12, 1),
        **{stage: replace(getattr(full, stage), **few) for stage in ("local", "corrector")},
        generator=replace(full.generator, **few, openings=1),
        ccl=replace(full.ccl, steps=2, batch=1, anchor=replace(full.ccl.anchor, batch=1, openings=0)),
        tuning=Protocol(1, 1.5, first_seed=0),
    )
    folder = recipe.train(tmp_path)
    assert cw.load_world(folder, variant="ccl").corrector.kind == "local"
    assert cw.load_world(folder, corrector="paper").corrector.kind == "paper"


@pytest.mark.parametrize("size", [(8, 8), (5, 6), (6, 7)])
def test_the_periodic_corrector_preserves_lengths_whatever_it_has_learned(size):
    """A wave that it shrank would be hidden from guidance, and could grow without limit."""
    network = LocalNetwork(LocalConfig(2, depth=0, periodic=size)).requires_grad_(False)
    network.phase.copy_(keyed_noise(network.phase.shape))
    x = keyed_noise((1, 3, 2, *size), "x")
    close(network(x, torch.zeros(1, 1, 1)).norm(dim=(3, 4)), x.norm(dim=(3, 4)))

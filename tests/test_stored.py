"""What users have stored: files of release 0.1.0 open whole, and damaged ones are refused."""

import json
import random
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import cycleworld_core as cw
from cycleworld_core.worlds.parts import WEIGHTS
from support import ROOT

STORED = ROOT / "tests" / "stored"
NONSENSE = [None, "x", -1, 0, 0.5, [], {}, [[]], float("nan"), 10**400]


def latents(chunks):
    return torch.cat([chunk.latent for chunk in chunks], 1)


def same(chunks, run):
    """Another CPU rounds differently, and so do the gradients of another release."""
    torch.testing.assert_close(latents(chunks), run.latents, atol=2e-4, rtol=0)


def test_a_run_opens_whole_and_repeats(balls):
    run = cw.Run.load(STORED / "run-1")
    assert run.timeline == cw.Timeline({0: "a red ball", 0.75: "gravity pulls up"}, 1.5)
    assert run.chunks[1].guidance == cw.Guidance(5, backtrack=False) and run.discrepancies[1] > 0
    assert run.latents.shape == (1, 6, 4, 12, 12) and len(list(run.pictures())) == 24
    same(run.repeat(balls), run)


def test_prompts_that_are_now_refused_repeat_extend_and_branch_as_they_were_read(balls, tmp_path):
    run = cw.Run.load(STORED / "run-1-misread")
    with pytest.raises(cw.Refusal):
        cw.Rollout(balls).step(run.chunks[0].text)
    same(run.repeat(balls), run)

    longer = cw.Timeline(run.timeline.segments, 3.75)
    (new,) = cw.generate(balls, longer, rollout=(extended := run.rollout(balls)))
    assert torch.equal(new.latent, run.rollout(balls).step("no gravity").latent)
    (again,) = cw.generate(balls, cw.Timeline(longer.segments[:2], 1.5), rollout=extended.branch(1))
    assert torch.equal(again.latent, extended.branch(1).step("gravity pulls down").latent)

    saved = cw.Run.save(tmp_path, extended, longer)
    assert [list(c.prompts[0])[-1].reading for c in saved.chunks] == [
        "a red ball, a green ball, no gravity",
        *("gravity pulls down", "gravity pulls up", "no gravity", "no gravity"),
    ]
    saved.timeline.check(balls)
    same(saved.repeat(balls), saved)


def test_a_world_and_its_corrector_open_whole_and_repeat_their_run():
    world = cw.load_world(STORED / "world-1", corrector=STORED / "corrector-1")
    assert set(world.variants) == {"ccl", "baseline", "untuned"} and world.card.domain == "balls"
    (pairing,) = json.loads((STORED / "corrector-1" / "corrector.json").read_text())["pairings"].values()
    assert world.corrector.pairing.scales == pairing["scales"]
    run = cw.Run.load(STORED / "run-1-of-world-1")
    again = list(run.repeat(world))
    same(again, run)
    assert again[1].discrepancy == pytest.approx(run.discrepancies[1], rel=1e-3)
    for variant in world.variants:
        assert cw.load_world(STORED / "world-1", variant=variant).corrector.pairing.scales


def test_a_timeline_opens_whole(balls):
    (timeline,) = cw.read_script(STORED / "timeline-1.json").videos
    assert timeline == cw.Timeline([cw.Segment(0, "a red ball"), cw.Segment(5, {"up": 0.7, "left": 0.3}, 2)], 12)
    timeline.check(balls)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_latents_that_were_saved_again_in_another_type_load(tmp_path, dtype):
    path = shutil.copytree(STORED / "run-1", tmp_path / "run") / "latents.safetensors"
    x = load_file(path)["latents"].to(dtype)
    save_file({"another": torch.ones(5, dtype=torch.float64), "latents": x}, path)
    assert torch.equal(cw.Run.load(path.parent).latents[0], x.float())
    for wrong in (x.int(), x[None], x * torch.nan, x[:1]):
        save_file({"latents": wrong}, path)
        with pytest.raises(cw.Refusal, match=r"latents\.safetensors"):
            cw.Run.load(path.parent)


@pytest.mark.parametrize("part", ["codec", "corrector", "generator"])
def test_weights_that_are_not_finite_are_refused(tmp_path, part):
    path = shutil.copytree(STORED / "world-1", tmp_path / "world") / part / WEIGHTS
    state = {key: x.clone() for key, x in load_file(path).items()}
    state[name := max(state)].view(-1)[-1] = torch.nan
    save_file(state, path)
    with pytest.raises(cw.Refusal, match=f"{part}.*{name} holds numbers that are not finite"):
        cw.load_world(tmp_path / "world")


def places(data):
    for key, value in list(data.items() if isinstance(data, dict) else enumerate(data)):
        yield data, key
        if isinstance(value, dict | list):
            yield from places(value)


def damage(folder, rng):
    """Spoil one file, and return it with what it held."""
    path = rng.choice(sorted(path for path in folder.rglob("*") if path.suffix in (".json", ".safetensors")))
    before = path.read_bytes()
    if path.suffix == ".json" and rng.random() < 0.9:
        data = json.loads(before)
        holder, key = rng.choice(list(places(data)))
        holder[key] = rng.choice(NONSENSE)
        if rng.random() < 0.2:
            del holder[key]
        path.write_text(json.dumps(data))
    else:
        at = rng.randrange(min(len(before), rng.choice([100, 10**9])))
        path.write_bytes(before[:at] + rng.choice([b"", b"7" + before[at + 1 :]]))
    return path, before


def use_run(folder, world):
    run = cw.Run.load(folder)
    list(run.repeat(world))


def use_world(folder, _):
    world = cw.load_world(folder)
    list(cw.generate(world, cw.Timeline({0: "a red ball"}, 1.5), guidance=cw.default_guidance(world)))


@pytest.mark.parametrize("name, use", [("run-1-of-world-1", use_run), ("world-1", use_world)])
def test_a_damaged_folder_works_or_is_refused(tmp_path, name, use):
    world = cw.load_world(STORED / "world-1", corrector=STORED / "corrector-1")
    folder, refused = shutil.copytree(STORED / name, tmp_path / name), 0
    for seed in range(60):
        path, before = damage(folder, random.Random(seed))
        try:
            use(folder, world)
        except cw.Refusal:
            refused += 1
        path.write_bytes(before)
    assert refused > 20

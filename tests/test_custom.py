"""Worlds from users' own data."""

import json
import shutil
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import cycleworld_core as cw
from cycleworld_app.cli import main
from cycleworld_core.domains.custom.corrector import StepFitting, train_steps
from cycleworld_core.domains.custom.store import PAIR, Split
from cycleworld_core.domains.pendulum import simulator as pendulum
from cycleworld_core.evaluation.trials import Protocol, reverse_errors
from cycleworld_core.io.video import write_video
from cycleworld_core.models.local import LocalConfig, LocalNetwork
from cycleworld_core.training.data.clips import LatentDataset
from cycleworld_core.training.job import Job
from cycleworld_core.training.learner import Optimiser

TINY = ("--network.dim", "12", "--network.num-heads", "2", "--network.ffn-dim", "16", "--network.num-layers", "1")
BRIEF = ("--tuning.seeds", "2", "--tuning.seconds", "1.5")
QUICK = (*TINY, *BRIEF, "--generator.steps", 2, "--corrector.steps", 2, "--corrector.width", 8, "--corrector.depth", 1)
SWINGS = pendulum.swings(3, 64, seed=0)
ONE = torch.ones(3, 1)
STORED = Path(__file__).parent / "stored" / "training-1-custom"


def clip(path, pictures=64, size=(32, 16)):
    write_video(
        path, [np.random.default_rng(0).integers(255, size=(pictures, *size[::-1], 3), dtype=np.uint8)], size, 16
    )


def walks(runs, seed):
    """Each action is added to the first feature. The second names the run."""
    actions = np.random.default_rng(seed).integers(-1, 2, (runs, 47))
    places = np.pad(actions.cumsum(1), ((0, 0), (1, 0)))
    return {"observations": np.stack(np.broadcast_arrays(places, np.arange(runs)[:, None]), -1), "actions": actions}


@pytest.fixture(scope="module")
def fit(tmp_path_factory):
    """A training folder with every stage. Only its local corrector has learnt anything."""
    folder = tmp_path_factory.mktemp("walks")
    np.savez(folder / "walks.npz", **walks(60, seed=0))
    stages = "--corrector.steps 150 --corrector.batch 4 --corrector.optimiser.lr 0.02 --ccl.steps 2 --ccl.batch 2"
    command = ["train", "custom", "--data", folder / "walks.npz", "--out", folder / "fit", *QUICK, *stages.split()]
    assert main([str(word) for word in command]) == 0
    return folder / "fit"


def true_states(world, protocol):
    (seeds,) = protocol.batches(world)
    trial = world.domain.true_trial(world, protocol, seeds)
    return world.codec.frames(trial.truth.flatten(1, 2), world.card.size, {}).round(), trial


def test_each_action_leads_from_its_state_to_the_next(fit):
    world = cw.load_world(fit / "world")
    states, trial = true_states(world, Protocol(6, 3))
    assert torch.equal(states[..., 0].diff(dim=1), trial.actions[..., 0])
    right, wrong = (reverse_errors(world, replace(trial, actions=s * trial.actions), range(6)) for s in (1, -1))
    assert right.mean() < wrong.mean() / 100


def test_no_run_serves_two_of_training_tuning_and_the_report(fit):
    world = cw.load_world(fit / "world")
    tuning, report = (
        true_states(world, p)[0][:, 0, 1].tolist() for p in (Protocol(64, 3, first_seed=0), Protocol(64, 3))
    )
    assert tuning == [5, 15, 25, 35, 45, 55] and report == [0, 10, 20, 30, 40, 50]
    clips = world.domain.clips(world).clips(0, 500, 1).latents[:, 0]
    assert (world.codec.frames(clips, world.card.size, {})[..., 1].round() % 5).all()


def test_training_ends_with_its_variants_a_report_and_a_strip(fit):
    world = cw.load_world(fit / "world")
    assert set(world.variants) == {"ccl", "baseline", "untuned"} and world.corrector.kind == "local"
    assert cw.default_guidance(world) is None  # Two videos cannot show a gain.
    assert set(json.loads((fit / "drift.json").read_text())["arms"]) == {"off", "cgi", "repetition"}
    assert "ccl, minus baseline" in json.loads((fit / "variants.json").read_text())["rows"]
    assert (fit / "strip.png").read_bytes().startswith(b"\x89PNG")


def test_a_shared_world_holds_no_data_and_is_measured_on_any(cli, fit, tmp_path):
    shutil.copytree(fit / "world", tmp_path / "world")
    assert {path.suffix for path in (tmp_path / "world").rglob("*.*")} == {".json", ".safetensors"}
    drift = ("eval", "drift", "--world", tmp_path / "world", "--seeds", 50, "--seconds", 60, "--json")
    cli(*drift, refused="--data")
    np.savez(tmp_path / "new.npz", **walks(7, seed=1))
    report = json.loads(cli(*drift, "--data", tmp_path / "new.npz"))
    assert report["seconds"] == [0.75, 1.5, 2.25]
    assert report["rows"]["2.25 s"]["error, off"]["samples"] == 7
    np.save(tmp_path / "passive.npy", SWINGS)
    cli(*drift, "--data", tmp_path / "passive.npy", refused="needs actions")


@given(st.lists(st.integers(PAIR, 200), min_size=1, max_size=25), st.integers(2, 10))
def test_a_split_uses_each_frame_once(lengths, every):
    split = Split.of(len(lengths), lengths.__getitem__, every)
    spans = [[(s.episode, range(s.first, s.end or lengths[s.episode])) for s in part] for part in vars(split).values()]
    parts = [{(episode, frame) for episode, frames in part for frame in frames} for part in spans]
    assert sum(map(len, parts)) == sum(lengths) and not any(a & b for a, b in combinations(parts, 2))
    assert parts[0] and all(len(frames) >= PAIR for part in spans for _, frames in part)


def test_the_local_corrector_takes_picture_k_back_k_steps():
    torch.manual_seed(0)
    network = LocalNetwork(LocalConfig(4, pictures=2, action_dim=1, width=8))
    torch.nn.init.normal_(network.last.weight, std=0.1)
    x, embedding = torch.randn(1, 2, 4, 3, 3), torch.randn(1, 1, 4)
    third, conditions = x[:, 1:, :2], network.conditions(embedding, 4)
    for n in (2, 1, 0):
        third = network.step(third, conditions[:, n])
    torch.testing.assert_close(network(x, embedding)[:, 1:, :2], third)


def test_the_chunk_before_is_the_mean_prediction_stepped_back_under_its_own_actions():
    torch.manual_seed(0)
    network = LocalNetwork(LocalConfig(2, action_dim=1, width=8))
    torch.nn.init.normal_(network.last.weight, std=0.1)
    x, (embedding, earlier) = torch.randn(1, 3, 2, 3, 3), torch.randn(2, 1, 1, 3)
    pictures, conditions = [network(x, embedding).mean(1, keepdim=True)], network.conditions(earlier, 3)
    for n in (2, 1):
        pictures.insert(0, network.step(pictures[0], conditions[:, n]))
    torch.testing.assert_close(network.chunk_before(x, embedding, earlier), torch.cat(pictures, 1))


def test_contraction_makes_the_corrector_blind_to_what_the_data_never_shows(tmp_path):
    """Two features are always equal and never change, so R must keep their sum and has no use for their difference."""
    torch.manual_seed(0)
    videos = list(torch.randn(200, 1, 1, 1, 1).expand(-1, 6, 2, 1, 1))
    source, start = LatentDataset(videos, [torch.zeros(1, 1)] * 200), LocalNetwork(LocalConfig(2, 1, 0, 0, 8, 1, 1))

    def gains(contraction):
        config = StepFitting(300, contraction=contraction, unrolled=0, optimiser=Optimiser(lr=0.02))
        network = train_steps(Job(tmp_path / str(contraction)), start, source, config)
        along, across, rest = network.step(torch.tensor([[0.1, 0.1], [0.1, -0.1], [0, 0]]).view(3, 1, 2, 1, 1), ONE)
        return [(each - rest).norm().item() / 0.02**0.5 for each in (along, across)]

    assert gains(0.0) == pytest.approx([1, 1], abs=0.05)
    assert gains(StepFitting(0).contraction) == pytest.approx([1, 0], abs=0.15)


def test_a_world_of_videos_reads_its_captions_and_resumes_inside_its_data(cli, tmp_path, caplog):
    for name, caption in (("a", "\ufeffCalm sea\r\n"), ("b", "rough sea")):
        clip(tmp_path / f"{name}.MP4", 48, (16, 16))
        (tmp_path / f"{name}.txt").write_text(caption, "utf-8")
    (tmp_path / "._a.MP4").write_text("what macOS leaves behind")
    command = ("train", "custom", "--data", tmp_path, "--out", tmp_path / "fit", "--codec", 8, *QUICK)
    cli(*command, "--paper-corrector.steps", 2)
    assert "PSNR" in caplog.text and (tmp_path / "fit" / "generator" / "sample.mp4").exists()
    world = cw.load_world(tmp_path / "fit" / "world", corrector="paper")
    assert world.text_encoder.read("a CALM blue sea", True).ignored == ("a", "blue")
    assert world.chunk_shape == (3, 8, 2, 2) and world.corrector.kind == "paper"
    written = (tmp_path / "fit" / "drift.json").stat().st_mtime_ns
    cli(*command, "--paper-corrector.steps", 2)
    assert (tmp_path / "fit" / "drift.json").stat().st_mtime_ns == written
    clip(tmp_path / "c.mp4", 48, (16, 16))
    cli(*command, refused="data was")


@pytest.mark.parametrize("recipe", ["custom", "paper"])
def test_a_later_stage_is_tuned_on_the_held_out_data_too(cli, tmp_path, caplog, recipe):
    np.savez(tmp_path / "walks.npz", **walks(20, seed=0))
    first = ("train", "custom", "--data", tmp_path / "walks.npz", "--out", tmp_path / "fit", *QUICK)
    cli(*first)
    caplog.clear()
    if recipe == "custom":
        cli(*first, "--paper-corrector.steps", 2)
    else:
        nothing = [word for stage in ("ode-reverse", "dmd-reverse", "ccl") for word in (f"--{stage}.steps", 0)]
        world = ("--world", tmp_path / "fit" / "world", "--wan-teacher", "None", "--wan-student", "None")
        cli("train", "paper", *world, "--out", tmp_path / "tuned", *nothing, *BRIEF)
    assert caplog.text.count("CGI changes the held out error") == caplog.text.count("Tuning guidance") == 1


def test_one_array_of_24_states_makes_a_world_that_gives_arrays_back(cli, tmp_path):
    states = np.concatenate([SWINGS[0, :24] + np.array([1e9, 0]), np.full((24, 1), 7)], -1)
    np.save(tmp_path / "states.npy", states)
    np.save(tmp_path / "start.npy", states[:12])
    cli("train", "custom", "--data", tmp_path / "states.npy", "--out", tmp_path / "fit", *QUICK)
    world = ("--world", tmp_path / "fit" / "world", "--prompt", "go", "--seconds", 3)
    cli("generate", *world, "--start", tmp_path / "start.npy", "--out", tmp_path / "run")
    made = np.loadtxt(tmp_path / "run" / "states.csv", delimiter=",")
    assert made.shape == (48, 3) and (made[:, 2] == 7).all()
    np.testing.assert_allclose(made[:12], states[:12], rtol=0, atol=1e-5)


def test_a_training_folder_of_the_first_release_resumes(cli, tmp_path):
    """It was stopped after 2 of the 4 steps of its corrector."""
    shutil.copytree(STORED / "folder", tmp_path / "fit")
    steps = ("--generator.steps", 4, "--corrector.steps", 4)
    cli("train", "custom", "--data", STORED / "states.npy", "--out", tmp_path / "fit", *TINY, *BRIEF, *steps)
    world, rows = cw.load_world(tmp_path / "fit" / "world"), np.load(STORED / "states.npy").reshape(-1, 2).astype(float)
    assert world.corrector.kind == "paper"
    np.testing.assert_allclose([world.codec.config.mean, world.codec.config.deviation], [rows.mean(0), rows.std(0)])


@pytest.mark.parametrize(
    "write, words",
    [
        (lambda d: None, "holds no videos"),
        (lambda d: (d / "a.mp4").write_text("no video"), "a.mp4 cannot be read"),
        (lambda d: clip(d / "a.mp4", pictures=8), "a.mp4 is too short"),
        (lambda d: (clip(d / "a.mp4"), clip(d / "b.mp4", size=(16, 16))), "b.mp4 is 16x16"),
        (lambda d: (clip(d / "a.mp4"), np.save(d / "b.npy", SWINGS)), "mixes"),
        (lambda d: (clip(d / "a.mp4"), clip(d / "b.mp4"), np.save(d / "b.npy", SWINGS[0])), "has actions"),
        (lambda d: np.save(d / "a.npy", SWINGS[:, :9]), "a.npy is too short"),
        (lambda d: np.save(d / "a.npy", np.where(SWINGS > 1, np.nan, SWINGS)), "not finite"),
        (lambda d: np.savez(d / "a.npz", SWINGS, SWINGS[..., :1]), "has 1 features"),
        (lambda d: np.savez(d / "a.npz", observations=SWINGS, actions=SWINGS[:, :60]), "60 actions for 64"),
        (lambda d: np.savez(d / "a.npz", observations=SWINGS, actions=SWINGS[:2]), "does not fit"),
        (lambda d: np.save(d / "a.npy", np.array([{}])), "not a plain NumPy array"),
        (lambda d: (d / "a.csv").write_text("x,y\n1,2\n3,\n"), "a.csv, line 3"),
        (lambda d: (d / "a.csv").write_text("x,note\n1,a\n3,b\n"), "use --columns"),
        (lambda d: (d / "a.csv").write_text("nan,2\n3,4\n"), "a.csv, line 1"),
        (lambda d: (d / "a.csv").write_text("time,x\n3,1\n2,1\n1,1\n"), "runs backwards"),
    ],
)
def test_unusable_data_is_named_before_training(cli, tmp_path, write, words):
    (data := tmp_path / "data").mkdir()
    write(data)
    cli("train", "custom", "--data", data, "--out", tmp_path / "fit", refused=words)
    assert not (tmp_path / "fit").exists()


def test_the_pendulum_conserves_energy_and_the_shipped_one_nearly_does(cli):
    energy = pendulum.energy(pendulum.swings(8, 960, seed=1))
    assert np.abs(energy / energy[:, :1] - 1).max() < 1e-3
    report = json.loads(cli("eval", "physics", "--world", "pendulum", "--seeds", 16, "--json"))
    assert report["rows"]["energy_drift"]["score"]["value"] < 0.15

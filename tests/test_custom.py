"""Worlds from users' own data."""

import json

import numpy as np
import pytest

import cycleworld_core as cw
from cycleworld_core.domains.pendulum import simulator as pendulum
from cycleworld_core.io.states import read_states
from cycleworld_core.io.video import write_video

QUICK = ("--generator.steps", 3, "--corrector.steps", 3, "--network.dim", 32, "--network.num-layers", 1)
SWINGS = pendulum.swings(3, 64, seed=0)


def clip(path, pictures=64, size=(32, 16)):
    write_video(
        path, [np.random.default_rng(0).integers(255, size=(pictures, *size[::-1], 3), dtype=np.uint8)], size, 16
    )


def test_a_world_of_videos_reads_its_captions(cli, tmp_path):
    (data := tmp_path / "data").mkdir()
    for name, caption in (("a", "\ufeffCalm sea\r\n"), ("b", "rough sea")):
        clip(data / f"{name}.MP4")
        (data / f"{name}.txt").write_text(caption, "utf-8")
    (data / "._a.MP4").write_text("what macOS leaves behind")
    cli("train", "custom", "--data", data, "--out", tmp_path / "fit", *QUICK)
    world = cw.load_world(tmp_path / "fit" / "world")
    assert world.text_encoder.read("a CALM blue sea", True).ignored == ("a", "blue")
    assert list(cw.generate(world, cw.Timeline({0: "calm"}, 1.5), guidance=cw.Guidance()))[1].frames.shape == (
        12,
        16,
        32,
        3,
    )
    clip(data / "c.mp4")
    cli("train", "custom", "--data", data, "--out", tmp_path / "fit", *QUICK, refused="data was")


def test_a_world_of_arrays_gives_arrays_back(cli, tmp_path):
    states = np.concatenate([SWINGS + np.array([1e9, 0]), np.full((3, 64, 1), 7)], -1)
    np.save(tmp_path / "states.npy", states)
    np.save(tmp_path / "start.npy", states[0, :12])
    cli("train", "custom", "--data", tmp_path / "states.npy", "--out", tmp_path / "fit", *QUICK)
    world = ("--world", tmp_path / "fit" / "world", "--prompt", "go", "--seconds", 3)
    cli("generate", *world, "--start", tmp_path / "start.npy", "--out", tmp_path / "run")
    made = np.loadtxt(tmp_path / "run" / "states.csv", delimiter=",")
    assert made.shape == (48, 3) and (made[:, 2] == 7).all()
    np.testing.assert_allclose(made[:12], states[0, :12], rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    "text", ["1.5,2\n-3,4e0\n", "\ufeffangle;rate\r\n1,5;2\r\n\r\n-3;4\r\n", 'x1\tx2\n"1.5"\t2\n-3\t4']
)
def test_a_table_of_states_reads_the_same_however_it_was_saved(tmp_path, text):
    (tmp_path / "s.csv").write_bytes(text.encode())
    assert read_states(tmp_path / "s.csv")[0].tolist() == [[1.5, 2], [-3, 4]]


@pytest.mark.parametrize(
    "write, words",
    [
        (lambda d: None, "holds no videos"),
        (lambda d: (d / "a.mp4").write_text("no video"), "a.mp4 cannot be read"),
        (lambda d: clip(d / "a.mp4", pictures=8), "a.mp4 is too short"),
        (lambda d: (clip(d / "a.mp4"), clip(d / "b.mp4", size=(16, 16))), "b.mp4 is 16x16"),
        (lambda d: (clip(d / "a.mp4"), np.save(d / "b.npy", SWINGS)), "mixes"),
        (lambda d: np.save(d / "a.npy", SWINGS[:, :9]), "a.npy is too short"),
        (lambda d: np.save(d / "a.npy", np.where(SWINGS > 1, np.nan, SWINGS)), "not finite"),
        (lambda d: np.savez(d / "a.npz", SWINGS, SWINGS[..., :1]), "has 1 features"),
        (lambda d: np.save(d / "a.npy", np.array([{}])), "not a plain NumPy array"),
        (lambda d: (d / "a.csv").write_text("x,y\n1,2\n3,\n"), "a.csv, line 3"),
        (lambda d: (d / "a.csv").write_text("nan,2\n3,4\n"), "a.csv, line 1"),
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

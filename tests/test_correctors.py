"""Fitting a corrector to a world, or to latents alone."""

import json
import shutil

import numpy as np
import pytest
import torch

import cycleworld_core as cw
from cycleworld_core.evaluation.appearance import appearance, drift_of
from cycleworld_core.training.fitting import fit_corrector
from support import (
    RED,
    ROOT,
)

STORED = ROOT / "tests" / "stored"
QUICK = ("--videos", 4, "--steps", 3, "--batch", 2, "--width", 2, "--tuning.seeds", 2, "--tuning.seconds", 1.5)


@pytest.mark.parametrize("kind", ["light", "full", "local"])
def test_a_corrector_is_fitted_for_a_generator_and_refused_by_a_stranger(cli, tmp_path, kind, caplog):
    command = ("train", "corrector", "--world", STORED / "world-1", "--kind", kind, *QUICK, "--out", tmp_path)
    assert f"--corrector {tmp_path / 'corrector'}" in cli(*command)
    assert "min to fit" in caplog.text and "mere repetition" in caplog.text
    world = cw.load_world(STORED / "world-1", corrector=tmp_path / "corrector")
    assert world.corrector.kind == ("local" if kind == "local" else "paper")
    assert world.corrector.pairing.preferred["target"] == ("noisy" if kind == "full" else "clean")
    assert list(cw.generate(world, cw.Timeline({0: RED}, 1.5), guidance=cw.Guidance()))[1].discrepancy > 0
    with pytest.raises(cw.Refusal, match="another codec"):
        cw.load_world("balls", corrector=tmp_path / "corrector")

    written = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.*")}
    cli(*command)
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.*")} == written


def test_with_no_truth_long_videos_are_described_and_cgi_stays_off(cli, tmp_path, caplog):
    world = shutil.copytree(STORED / "world-1", tmp_path / "world")
    card = json.loads((world / "world.json").read_text())
    (world / "world.json").write_text(json.dumps({**card, "domain": "general", "size": [32, 32]}))
    (tmp_path / "prompts.txt").write_text(RED)
    options = ("--world", world, "--kind", "local", "--data", tmp_path / "prompts.txt", *QUICK)
    cli("train", "corrector", *options, "--out", tmp_path / "fit")
    rows = json.loads((tmp_path / "fit" / "appearance.json").read_text())["rows"]
    assert set(rows["CGI"]) == {"colour_drift", "contrast_drift", "motion"} and rows["CGI"] != rows["off"]
    assert "colour drift" in caplog.text
    assert cw.default_guidance(cw.load_world(world, corrector=tmp_path / "fit")) is None


def test_appearance_is_measured_in_levels():
    grey = np.full((4, 2, 2, 3), 100, np.uint8)
    flashing = grey + 30
    flashing[::2, 0] += 10  # Half of the pixels, in every other picture.
    flashing[1::2, 1] += 10
    drift = {name: x.estimate().value for name, x in drift_of([appearance(grey), appearance(flashing)]).items()}
    assert drift == pytest.approx({"colour_drift": 35, "contrast_drift": 5, "motion": 10})


def sliding(videos, frames, seed=0):
    """Noise that moves a tenth of a cell to the right in each frame."""
    first = torch.fft.fft(torch.randn(videos, 1, 2, 4, 5, generator=torch.Generator().manual_seed(seed)))
    shifts = 0.1 * torch.arange(frames).view(-1, 1, 1, 1)
    return torch.fft.ifft(first * torch.exp(-2j * torch.pi * torch.fft.fftfreq(5) * shifts)).real


@pytest.mark.parametrize("chunk_frames", [1, 5])
def test_a_corrector_from_latents_takes_a_chunk_back_to_the_truth(chunk_frames):
    state = torch.get_rng_state()
    with torch.inference_mode():
        corrector = fit_corrector(sliding(20, 10), chunk_frames, steps=400, batch=2, depth=0, periodic=True)
        assert corrector.error < 0.01 * corrector.repetition_error and torch.equal(torch.get_rng_state(), state)
        previous, true = sliding(3, 2 * chunk_frames, seed=1).chunk(2, 1)
        off = true + torch.randn_like(true)
        guided = corrector.guide(off, previous)
    # R preserves lengths, and η = 10 goes half the way.
    assert (guided - true).norm() / (off - true).norm() == pytest.approx(0.5, abs=0.05)


def test_a_fit_from_latents_is_read_back_from_its_folder_and_only_for_the_same_latents(tmp_path):
    first, again = (fit_corrector(sliding(3, 4), 2, steps=2, width=4, out=tmp_path) for _ in range(2))
    assert (first.scale, first.error) == (again.scale, again.error)
    with pytest.raises(cw.Refusal, match=r"latents\.hash"):
        fit_corrector(sliding(3, 4, seed=1), 2, steps=2, width=4, out=tmp_path)
    with pytest.raises(cw.Refusal, match="transpose"):
        first.guide(sliding(1, 3).transpose(1, 2), sliding(1, 3).transpose(1, 2))


@pytest.mark.parametrize(
    "latents, words",
    [
        (sliding(1, 4), "two videos"),
        (sliding(2, 3), "fewer than two chunks"),
        (sliding(2, 4)[0], "not .frames, channels"),
        (sliding(2, 4) / 0, "not finite"),
        ([sliding(1, 4)[0], sliding(1, 4)[0, :, :1]], "Video 1 is"),
    ],
)
def test_latents_that_cannot_be_fitted_are_named(latents, words):
    with pytest.raises(cw.Refusal, match=words):
        fit_corrector(latents, 2)

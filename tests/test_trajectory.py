"""The trajectory corrector, on a point that actions push round a circle."""

import numpy as np
import pytest
import torch

import cycleworld_core as cw
from cycleworld_app.cli import main
from cycleworld_core.evaluation.trials import Protocol, play
from cycleworld_core.sampling.guiding import preferred_guidance
from test_custom import QUICK, clip

BRIEFLY = ("--trajectory-corrector.width", 32, "--trajectory-corrector.state", 4, "--trajectory-corrector.batch", 32)


def circling(runs, seed):
    rng = np.random.default_rng(seed)
    actions = rng.normal(0, 0.2, (runs, 47))
    angles = rng.uniform(0, 2 * np.pi, (runs, 1)) + np.pad(actions.cumsum(1), ((0, 0), (1, 0)))
    return {"observations": np.stack([np.cos(angles), np.sin(angles)], -1), "actions": actions[..., None]}


@pytest.fixture(scope="module")
def fit(tmp_path_factory):
    """Its generator has learnt nothing."""
    folder = tmp_path_factory.mktemp("circling")
    np.savez(folder / "runs.npz", **circling(80, seed=0))
    command = ["train", "custom", "--data", folder / "runs.npz", "--out", folder / "fit", *QUICK, *BRIEFLY]
    assert main([str(word) for word in [*command, "--trajectory-corrector.steps", 500]]) == 0
    return folder / "fit"


@pytest.fixture(scope="module")
def world(fit):
    return cw.load_world(fit / "world")


def test_it_is_the_default_corrector_and_the_local_one_is_kept(fit, world):
    assert world.corrector.kind == "trajectory"
    assert cw.load_world(fit / "world", corrector="local").corrector.kind == "local"


def test_it_rewinds_both_chunks_by_their_own_actions(world):
    clips = world.domain.clips(world).clips(0, 64, 2)
    (previous, x), (earlier, embedding) = clips.latents.unbind(1), clips.text.unbind(1)

    def errors(reverse):
        past = reverse.predict(x, x) - reverse.target(previous)
        return past.square().mean().item(), (reverse.own(x) - x).square().mean().item()

    past, own = errors(world.corrector.whole(embedding, earlier))
    assert past < 0.02 and own < 0.02  # The states vary by 1.
    assert errors(world.corrector.whole(embedding, earlier.roll(1, 0)))[0] > 10 * past
    assert errors(world.corrector.given(embedding)) == (0, own)


def test_its_guidance_leads_to_the_true_chunk(world):
    protocol = Protocol(8, 1.5)
    (seeds,) = protocol.batches(world)
    trial = world.domain.true_trial(world, protocol, seeds)
    off, on = (
        (play(world, trial, seeds, guidance)[1].latent - trial.truth[:, 1]).square().mean((1, 2)).median()
        for guidance in (None, preferred_guidance(world))
    )
    assert on < off / 20


def test_a_run_keeps_the_actions_of_its_start_and_so_repeats(cli, fit, world, tmp_path):
    data = circling(1, seed=1)
    np.save(tmp_path / "start.npy", data["observations"][0, :12])
    np.save(tmp_path / "moves.npy", data["actions"][0])
    inputs = ("--start", tmp_path / "start.npy", "--actions", tmp_path / "moves.npy", "--prompt", "go", "--cgi")
    cli("generate", "--world", fit / "world", *inputs, "--seconds", 1.5, "--out", tmp_path / "run")
    run = cw.Run.load(tmp_path / "run")
    np.testing.assert_array_equal(run.chunks[0].actions[0, 1:], data["actions"][0, :11])
    assert torch.equal(list(run.repeat(world))[1].latent, run.chunks[1].latent)


def test_ccl_trains_through_it(cli, tmp_path):
    np.savez(tmp_path / "runs.npz", **circling(3, seed=0))
    stages = ("--corrector.steps", 0, "--trajectory-corrector.steps", 2, "--ccl.steps", 2, "--ccl.batch", 2)
    cli("train", "custom", "--data", tmp_path / "runs.npz", "--out", tmp_path / "fit", *QUICK, *BRIEFLY, *stages)
    ccl, twin = (cw.load_world(tmp_path / "fit" / "world", variant=name).generator for name in ("ccl", "baseline"))
    assert not all(map(torch.equal, ccl.parameters(), twin.parameters()))


def test_a_codec_of_blocks_is_refused_before_anything_is_trained(cli, tmp_path):
    clip(tmp_path / "a.mp4", 48, (16, 16))
    options = ("--codec", 8, *QUICK, "--trajectory-corrector.steps", 2)
    cli("train", "custom", "--data", tmp_path / "a.mp4", "--out", tmp_path / "fit", *options, refused="whole:N")
    assert not (tmp_path / "fit" / "generator").exists()

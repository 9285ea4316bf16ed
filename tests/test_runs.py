"""Run folders, from Python and from the command line."""

import json
import signal
import subprocess
import sys
from dataclasses import asdict, replace

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import cycleworld_core as cw
from cycleworld_app.cli import main
from cycleworld_core.cycle.methods import Method, describe_guidance
from cycleworld_core.io.files import claimed
from cycleworld_core.io.video import read_pictures, write_video
from cycleworld_core.models.actions import ActionSpace
from cycleworld_core.worlds.saving import save_world
from support import COMMAND, ENVIRONMENT, RED, ROOT, random_network, wait_until

SHORT = ("--world", "balls", "--prompt", RED, "--prompt", "gravity pulls up", "--switch-every", 1.5, "--size", "64x64")


def test_a_run_holds_its_video_and_repeats_exactly(cli, tmp_path, balls):
    cli("generate", *SHORT, "--seed", 7, "--eta", 5, "--out", tmp_path / "run")
    assert {p.name for p in (tmp_path / "run").iterdir()} == {"run.json", "video.mp4", "latents.safetensors"}
    text = (tmp_path / "run" / "run.json").read_text()
    record, run = json.loads(text), cw.Run.load(tmp_path / "run")
    assert str(tmp_path) not in text and str(ROOT) not in text
    assert (record["format"], record["seed"], record["chunks"][1]["guidance"]["eta"]) == (2, 7, 5)
    assert [c["prompts"][0]["text"] for c in record["chunks"]] == [RED, RED, "gravity pulls up", "gravity pulls up"]
    assert torch.equal(load_file(tmp_path / "run" / "latents.safetensors")["latents"], run.latents[0])

    again = list(run.repeat(balls))
    assert torch.equal(torch.cat([c.latent for c in again], 1), run.latents)
    assert [c.discrepancy for c in again] == run.discrepancies
    saved, made = np.stack(list(run.pictures())), np.concatenate([c.frames for c in again])
    assert saved.shape == made.shape == (48, 64, 64, 3) and np.abs(saved.astype(int) - made).mean() < 3


def test_extending_a_saved_run_equals_never_stopping(tmp_path, balls):
    rollout = cw.Rollout(balls, 3)
    for prompt in (RED, {"left": 1, "up": 2}):
        rollout.step(prompt, cw.Guidance(), cw.Disturbance("noise", strength=0.2))
    run = cw.Run.save(tmp_path, rollout)
    assert torch.equal(run.rollout(balls).step("up").latent, rollout.step("up").latent)
    assert torch.equal(list(run.repeat(balls))[1].latent, rollout.history[1].latent)
    assert "<video" in run._repr_html_()


def test_other_weights_play_but_do_not_repeat(tmp_path, balls):
    rollout = cw.Rollout(balls)
    rollout.step(RED)
    run = cw.Run.save(tmp_path, rollout)
    assert len(list(run.pictures())) == 12
    with pytest.raises(cw.Refusal, match="another generator"):
        run.repeat(replace(balls, hashes={**balls.hashes, "generator": "0"}))


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
@pytest.mark.parametrize("how", ["SIGKILL", "SIGTERM"])
def test_a_killed_run_plays_and_opens(tmp_path, how):
    command = [*COMMAND, "generate", *map(str, SHORT), "--seconds", "3000", "--no-cgi", "--out", tmp_path]
    with subprocess.Popen(command, env=ENVIRONMENT, stderr=subprocess.PIPE, text=True) as process:
        wait_until(
            lambda: (tmp_path / "run.json").exists() and (tmp_path / "run.json").read_text().count('"index"') > 5
        )
        process.send_signal(getattr(signal, how))
        assert "Traceback" not in process.communicate()[1]
    run = cw.Run.load(tmp_path)
    assert len(run.chunks) > 5 and len(list(run.pictures())) >= 12 * len(run.chunks) - 1


def test_the_command_line_shows_each_reading(tmp_path, capsys):
    assert main(["generate", *map(str, SHORT), "--prompt", "a green ball, no gravity", "--out", str(tmp_path)]) == 0
    shown = capsys.readouterr().err
    assert "0 s: read as 'a red ball, a blue ball, gravity pulls down'." in shown
    assert "3 s: read as 'no gravity'. No effect: green" in shown


def test_a_run_repeats_as_it_was_read_even_if_the_reader_changes(tmp_path, balls):
    rollout = cw.Rollout(balls)
    rollout.step(RED), rollout.step("up")
    cw.Run.save(tmp_path, rollout, cw.Timeline({0: RED, 0.75: "up"}, 1.5))
    (tmp_path / "run.json").write_text((tmp_path / "run.json").read_text().replace('"up"', '"aloft"'))
    run = cw.Run.load(tmp_path)
    for again in (run.repeat(balls), cw.generate(balls, run.timeline)):
        assert torch.equal(torch.cat([chunk.latent for chunk in again], 1), rollout.latents)


def test_a_users_method_is_recorded_by_name_and_code_and_repeats_when_given_again(tmp_path, balls):
    def nudge(size):
        return Method("nudge", lambda z, step: step.denoise(z + size * step.noise()))

    rollout = cw.Rollout(balls)
    for size in (0, 0.1, 0.2):
        rollout.step(RED, nudge(size))
    run = cw.Run.save(tmp_path / "a", rollout.branch(3))
    assert [asdict(c.guidance) for c in run.chunks] == [describe_guidance(nudge(size)) for size in (0, 0.1, 0.2)]
    assert cw.Run.save(tmp_path / "b", run.rollout(balls)).chunks[2].guidance == run.chunks[2].guidance
    with pytest.raises(cw.Refusal, match="guided by nudge"):
        run.repeat(balls, nudge(0), nudge(0.1))
    again = run.repeat(balls, nudge(0.2), nudge(0), nudge(0.1))
    assert torch.equal(torch.cat([chunk.latent for chunk in again], 1), rollout.latents)


def test_actions_are_recorded_and_repeated(cli, tmp_path):
    pendulum = cw.load_world("pendulum")
    card = replace(pendulum.card, actions=ActionSpace((0.0,), (1.0,)), domain="general")
    generator = random_network(0, replace(pendulum.generator.config, text_dim=pendulum.text_encoder.text_dim + 12))
    save_world(replace(pendulum, card=card, generator=generator), tmp_path / "world")
    np.save(tmp_path / "a.npy", actions := np.random.default_rng(0).normal(size=(23, 1)))
    command = ("generate", "--world", tmp_path / "world", "--prompt", "go", "--seconds", 1.5, "--out", tmp_path / "run")
    cli(*command, refused="trained with actions")
    cli(*command, "--actions", tmp_path / "a.npy")
    run = cw.Run.load(tmp_path / "run")
    assert np.array_equal(torch.cat([chunk.actions[0] for chunk in run.chunks])[1:], actions)
    assert torch.equal(torch.cat([c.latent for c in run.repeat(cw.load_world(tmp_path / "world"))], 1), run.latents)
    assert len(list(run.pictures())) == 24


def test_a_second_writer_is_kept_out(cli, tmp_path):
    with claimed(tmp_path):
        cli("generate", *SHORT, "--out", tmp_path, "--overwrite", refused="Another process")


@pytest.mark.parametrize(
    "options, words",
    [
        (["--prompt", ""], "empty"),
        ([], "--prompt"),
        (["--prompt", RED, "--seconds", "-3"], "duration"),
        (["--prompt", RED, "--seconds", "nan"], "duration"),
        (["--prompt", RED, "--seconds", "1e9"], "duration"),
        (["--prompt", RED, "--switch-every", "0"], "duration"),
        (["--prompt", RED, "--eta", "nan"], "eta"),
        (["--prompt", RED, "--k", "x"], "--k"),
        (["--prompt", RED, "--window", "3", "1"], "window"),
        (["--prompt", RED, "--window", "1", "9"], "4 denoising steps"),
        (["--prompt", RED, "--no-cgi", "--eta", "5"], "--no-cgi"),
        (["--prompt", RED, "--seed", "-1"], "seed"),
        (["--prompt", RED, "--world", "nowhere"], "no world 'nowhere'"),
        (["--prompt", RED, "--variant", "x"], "no variant"),
        (["--prompt", RED, "--size", "65x64"], "multiples of 2"),
        (["--prompt", RED, "--size", "big"], "WIDTHxHEIGHT"),
        (["--prompt", RED, "--device", "abacus"], "device"),
        (["--prompt", RED, "--start", "missing.png"], "no file"),
        (["--prompt", RED, "--corrector", "missing"], "no corrector"),
        (["--prompt", RED, "--lora", "missing"], "no file"),
        (["--script", "missing.csv"], "Cannot read"),
    ],
)
def test_bad_values_are_refused_before_any_work(cli, tmp_path, options, words):
    cli("generate", "--world", "balls", *options, "--out", tmp_path / "run", refused=words)
    assert not (tmp_path / "run").exists()


def test_an_unwritable_folder_is_refused(cli, tmp_path):
    (tmp_path / "file").touch()
    cli("generate", *SHORT, "--out", tmp_path / "file" / "run", refused="Cannot write")


def test_a_video_continues_from_a_clip_or_a_picture(cli, tmp_path, balls):
    made = list(cw.generate(balls, cw.Timeline({0: "a green ball"}, 1.5), seed=1))
    write_video(tmp_path / "clip.mp4", (np.repeat(c.frames, 2, 0) for c in made), (256, 256), fps=32)
    start = cw.read_start(balls, tmp_path / "clip.mp4")
    assert (start - made[1].latent).norm() < 0.2 * start.norm()
    Image.fromarray(made[0].frames[0]).save(tmp_path / "still.png")
    options = ("--world", "balls", "--prompt", "gravity pulls down", "--seconds", 3)
    cli("generate", *options, "--start", tmp_path / "still.png", "--out", tmp_path / "run")
    assert [bool(c.prompts) for c in cw.Run.load(tmp_path / "run").chunks] == [False, True, True, True]
    last = list(read_pictures(tmp_path / "run" / "video.mp4"))[-1].astype(int)
    assert (last[..., 1] > 120).mean() > 0.02 > 10 * (last[..., 0] > 120).mean()


def test_the_other_commands_print_json(cli, tmp_path):
    (tmp_path / "s.csv").write_text("start,prompt\n0,a\n2,b")
    (video,) = json.loads(cli("script", tmp_path / "s.csv", "--json"))["videos"]
    assert [(s["start"], s["prompts"]) for s in video["segments"]] == [
        (t, [{"text": x, "weight": 1}]) for t, x in ((0, "a"), (2, "b"))
    ]
    worlds = {world["name"]: world for world in json.loads(cli("worlds", "--json"))["worlds"]}
    assert worlds["balls"]["installed"] and "non-commercial" in worlds["longlive"]["licence"]
    rows = json.loads(cli("bench", "--world", "balls", "--chunks", 2, "--json"))["rows"]
    assert rows["unguided"]["ms"] == pytest.approx(
        sum(rows[stage]["ms"] for stage in rows["unguided"]["counts"].split(" + "))
    )
    scores = json.loads(cli("eval", "physics", "--world", "balls", "--seeds", 2, "--seconds", 3, "--json"))["rows"]
    assert {"intact", "fault_rate", "physics_error", "motion", "obedience"} <= set(scores)


def test_help_and_the_list_of_worlds_do_not_import_torch():
    code = "import sys; from cycleworld_app.cli import main; main(['worlds']); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], env=ENVIRONMENT, capture_output=True).returncode == 0

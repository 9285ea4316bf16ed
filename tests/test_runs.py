"""Run folders, from Python and from the command line."""

import json
import signal
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import cycleworld_core as cw
from cycleworld_core.io.files import claimed
from cycleworld_core.io.video import read_pictures, write_video
from support import COMMAND, ENVIRONMENT, RED, ROOT, wait_until

SHORT = ("--prompt", RED, "--prompt", "gravity pulls up", "--switch-every", 1.5, "--size", "64x64")


def test_a_run_holds_its_video_and_repeats_exactly(cli, tmp_path, balls):
    cli("generate", *SHORT, "--seed", 7, "--eta", 5, "--out", tmp_path / "run")
    assert {p.name for p in (tmp_path / "run").iterdir()} == {"run.json", "video.mp4", "latents.safetensors"}
    text = (tmp_path / "run" / "run.json").read_text()
    record, run = json.loads(text), cw.Run.load(tmp_path / "run")
    assert str(tmp_path) not in text and str(ROOT) not in text
    assert (record["format"], record["seed"], record["chunks"][1]["guidance"]["eta"]) == (1, 7, 5)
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
    command = [*COMMAND, "generate", "--prompt", RED, "--seconds", "3000", "--no-cgi", "--out", tmp_path]
    with subprocess.Popen(command, env=ENVIRONMENT, stderr=subprocess.PIPE, text=True) as process:
        wait_until(
            lambda: (tmp_path / "run.json").exists() and (tmp_path / "run.json").read_text().count('"index"') > 5
        )
        process.send_signal(getattr(signal, how))
        assert "Traceback" not in process.communicate()[1]
    run = cw.Run.load(tmp_path)
    assert len(run.chunks) > 5 and len(list(run.pictures())) >= 12 * len(run.chunks) - 1


@pytest.mark.skipif(sys.platform == "win32", reason="needs resource limits")
@pytest.mark.parametrize("limit", [9_000, 40_000])
def test_a_run_opens_after_the_disk_fills(tmp_path, balls, limit):
    import resource

    before, made = resource.getrlimit(resource.RLIMIT_FSIZE), 0
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, before[1]))
    try:
        small = balls.resized((16, 16))
        with pytest.raises(OSError), cw.Run.record(tmp_path, small, 0) as add:
            for chunk in cw.generate(small, cw.Timeline({0: RED}, 30)):
                add(chunk)
                made += 1
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert len(cw.Run.load(tmp_path).chunks) == made > 0
    assert len(load_file(tmp_path / "latents.safetensors")["latents"]) >= 3 * made


def test_a_folder_is_not_overwritten_unasked_and_other_files_stay(cli, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "s.txt").write_text("a red ball\na blue ball\n")
    cli("generate", *SHORT, "--out", tmp_path, refused="--overwrite")
    cli("generate", "--script", tmp_path / "s.txt", "--seconds", 1, "--out", tmp_path, "--overwrite")
    assert [cw.Run.load(tmp_path / f"video-{n}").chunks[0].text for n in (1, 2)] == ["a red ball", "a blue ball"]
    cli("generate", "--prompt", "a cat surfing", "--out", tmp_path, "--overwrite", refused="knows none")
    assert (tmp_path / "video-1" / "video.mp4").exists()
    cli("generate", *SHORT, "--out", tmp_path, "--overwrite")
    assert {p.name for p in tmp_path.iterdir()} == {
        "notes.txt",
        "s.txt",
        "run.json",
        "video.mp4",
        "latents.safetensors",
    }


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
        (["--prompt", RED, "--corrector", "missing"], "Cannot read"),
        (["--prompt", RED, "--lora", "missing"], "no file"),
        (["--script", "missing.csv"], "Cannot read"),
    ],
)
def test_bad_values_are_refused_before_any_work(cli, tmp_path, options, words):
    cli("generate", *options, "--out", tmp_path / "run", refused=words)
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
    cli(
        "generate",
        "--prompt",
        "gravity pulls down",
        "--seconds",
        3,
        "--start",
        tmp_path / "still.png",
        "--out",
        tmp_path / "run",
    )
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
    rows = json.loads(cli("bench", "--chunks", 2, "--json"))["rows"]
    assert rows["unguided"]["ms"] == pytest.approx(
        sum(rows[stage]["ms"] for stage in rows["unguided"]["counts"].split(" + "))
    )
    scores = json.loads(cli("eval", "physics", "--seeds", 2, "--seconds", 3, "--json", "--out", tmp_path / "eval"))[
        "rows"
    ]
    assert {"intact", "fault_rate", "physics_error", "motion", "obedience"} <= set(scores)
    assert {p.suffix for p in (tmp_path / "eval").iterdir()} == {".json", ".md", ".html"}


def test_help_and_the_list_of_worlds_do_not_import_torch():
    code = "import sys; from cycleworld_app.cli import main; main(['worlds']); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], env=ENVIRONMENT, capture_output=True).returncode == 0


def test_a_run_of_format_1_opens_whole():
    run = cw.Run.load(ROOT / "tests" / "stored" / "run-1")
    assert run.timeline == cw.Timeline({0: "a red ball", 0.75: "gravity pulls up"}, 1.5)
    assert run.chunks[1].guidance == cw.Guidance(5) and run.discrepancies[1] > 0
    assert run.latents.shape == (1, 6, 4, 12, 12) and len(list(run.pictures())) == 24

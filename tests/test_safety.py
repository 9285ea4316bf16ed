"""Nothing of the user's is deleted, and a failure says what it is."""

import shutil
import sys
from contextlib import contextmanager
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import cycleworld_core as cw
from cycleworld_core.errors import explain, require_number
from cycleworld_core.io.files import write_json
from cycleworld_core.worlds.devices import choose_device
from cycleworld_core.worlds.saving import building
from support import RED, ROOT

STORED = ROOT / "tests" / "stored"
GENERATE = ("generate", "--world", STORED / "world-1", "--size", "32x32", "--seconds", 1)
needs_limits = pytest.mark.skipif(sys.platform == "win32", reason="needs resource limits")


@pytest.fixture(scope="module")
def world():
    return cw.load_world(STORED / "world-1", size=(32, 32))


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def put(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("mine")
    return dict.fromkeys(names, b"mine")


def made(world, chunks, seed=0):
    rollout = cw.Rollout(world, seed)
    for _ in range(chunks):
        rollout.step(RED)
    return rollout


@contextmanager
def interrupted(monkeypatch, owner, name, at):
    """Ctrl-C, just after this call of a method."""
    method, calls = getattr(owner, name), []

    def stopping(*arguments):
        result = method(*arguments)
        calls.append(None)
        if len(calls) == at:
            raise KeyboardInterrupt
        return result

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(owner, name, stopping)
        yield


@contextmanager
def files_limited_to(size):
    import resource

    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_world_that_is_built_again_keeps_the_users_files_and_is_never_a_mixture(tmp_path, monkeypatch):
    folder = shutil.copytree(STORED / "world-1", tmp_path / "world")
    hers = put(folder, "README.md", ".git/HEAD", "generator/notes.txt", "generator-mine/config.json")
    before = contents(folder)

    def build():
        with building(folder) as new:
            for part in ("generator", "codec", "corrector", "text_encoder"):
                shutil.copytree(STORED / "world-1" / part, new / part)
            write_json(new / "world.json", {"variants": {"baseline": "generator"}})
            return contents(new)

    for at in (1, 5, 14, 20):
        with interrupted(monkeypatch, Path, "rename", at):
            build()
        assert contents(folder) == before
    assert build() | hers == contents(folder)
    assert sorted(path.name for path in folder.glob("generator*")) == ["generator", "generator-mine"]


def test_overwrite_refuses_a_folder_that_is_no_run(cli, tmp_path):
    put(tmp_path, "a/states.csv", "a/video.mp4", "b/run.json")
    (tmp_path / "b" / "run.json").write_text('{"format": 1}')
    shutil.copytree(STORED / "run-1", tmp_path / "c" / "video-1")
    before = contents(tmp_path)
    for name in "abc":
        cli(*GENERATE, "--prompt", RED, "--out", tmp_path / name, "--overwrite", refused="no run")
    assert contents(tmp_path) == before


def test_overwrite_replaces_the_run_and_nothing_else(cli, tmp_path):
    folder = shutil.copytree(STORED / "run-1", tmp_path / "run")
    shutil.copytree(STORED / "run-1", folder / "video-2024")
    put(folder, "states.csv", "notes.txt")
    before = contents(folder)
    cli(*GENERATE, "--prompt", RED, "--out", folder, refused="--overwrite")
    cli(*GENERATE, "--prompt", "a cat surfing", "--out", folder, "--overwrite", refused="not sure")
    cli(*GENERATE, "--prompt", RED, "--start", folder / "video.mp4", "--out", folder, "--overwrite", refused="input")
    cli("generate", "--world", "pendulum", "--prompt", "go", "--out", folder, "--overwrite", refused="states.csv")
    assert contents(folder) == before
    cli(*GENERATE, "--prompt", RED, "--out", folder, "--overwrite")
    changed = {name for name, _ in contents(folder).items() ^ before.items()}
    assert changed == {"run.json", "video.mp4", "latents.safetensors"}
    assert np.stack(list(cw.Run.load(folder).pictures())).shape == (24, 32, 32, 3)


def test_each_video_of_a_script_replaces_only_its_own_run(cli, tmp_path):
    command = (*GENERATE, "--script", tmp_path / "s.txt", "--out", tmp_path / "out")
    (tmp_path / "s.txt").write_text("a red ball\na blue ball\na green ball\n")
    cli(*command)
    (tmp_path / "s.txt").write_text("up\nleft\n")
    cli(*command, refused="--overwrite")
    cli(*command, "--overwrite")
    texts = [cw.Run.load(tmp_path / "out" / f"video-{n}").chunks[0].text for n in (1, 2, 3)]
    assert texts == ["up", "left", "a green ball"]


@pytest.mark.parametrize("owner, method, at", [(cw.Rollout, "frames", 2), *((Path, "rename", n) for n in (1, 4, 6))])
def test_an_interrupted_save_leaves_the_old_run(tmp_path, world, monkeypatch, owner, method, at):
    cw.Run.save(tmp_path, made(world, 3))
    before, new = contents(tmp_path), made(world, 2, seed=1)
    with interrupted(monkeypatch, owner, method, at):
        cw.Run.save(tmp_path, new, overwrite=True)
    assert before.items() <= contents(tmp_path).items()
    assert cw.Run.load(tmp_path / "replacement.partial").seed == 1
    assert torch.equal(cw.Run.save(tmp_path, new, overwrite=True).latents, new.latents)
    assert {path.name for path in tmp_path.iterdir()} == before.keys()


def test_a_run_that_failed_or_was_killed_before_its_first_chunk_can_simply_be_tried_again(tmp_path, world):
    with pytest.raises(MemoryError), cw.Run.record(tmp_path / "failed", world, 0):
        shutil.copytree(tmp_path / "failed", tmp_path / "killed")
        raise MemoryError
    assert not (tmp_path / "failed").exists()
    assert len(cw.Run.save(tmp_path / "killed", made(world, 1)).chunks) == 1


@needs_limits
def test_a_run_opens_and_plays_to_its_end_wherever_the_disk_fills(tmp_path, world):
    noise = np.random.default_rng(0).integers(0, 256, (12, 32, 32, 3), np.uint8)
    chunks = list(made(world, 6).replay())
    for chunk in chunks:
        chunk.frames[:] = noise  # so that the video is the first file to reach the limit
    for limit in range(16_000, 40_000, 997):
        folder, written = tmp_path / str(limit), 0
        with files_limited_to(limit), pytest.raises(OSError), cw.Run.record(folder, world, 0) as add:
            for chunk in chunks:
                add(chunk)
                written += 1
        assert len(cw.Run.load(folder).chunks) == written > 0
        assert len(load_file(folder / "latents.safetensors")["latents"]) == 3 * written
        with av.open(str(folder / "video.mp4")) as video:
            assert len(list(video.decode(video=0))) >= 12 * written - 1


@needs_limits
@pytest.mark.parametrize("limit", [9_000, 30_000])
def test_a_run_opens_when_the_disk_fills_within_its_latents(tmp_path, balls, limit):
    small, written = balls.resized((16, 16)), 0
    with files_limited_to(limit), pytest.raises(OSError), cw.Run.record(tmp_path, small, 0) as add:
        for chunk in cw.generate(small, cw.Timeline({0: RED}, 30)):
            add(chunk)
            written += 1
    assert len(cw.Run.load(tmp_path).chunks) == written > 0
    assert len(load_file(tmp_path / "latents.safetensors")["latents"]) == 3 * written


@needs_limits
@pytest.mark.parametrize("save", [torch.save, save_file])
def test_a_full_disk_is_named(tmp_path, save):
    with files_limited_to(1000), pytest.raises(Exception) as failure:
        save({"x": torch.zeros(10**5)}, tmp_path / "x")
    assert explain(failure.value).startswith("The disk is full")


@pytest.mark.parametrize("allocate", [torch.empty, np.empty])
def test_running_out_of_memory_is_named_without_a_traceback(allocate, caplog):
    with pytest.raises((RuntimeError, MemoryError)) as failure:
        allocate(2**58)
    assert explain(failure.value).startswith("Out of memory") and not caplog.records
    assert explain(cw.Refusal("'out of memory' is no prompt")) == "'out of memory' is no prompt"


@pytest.mark.parametrize("value", [pytest.param(10**400, id="huge"), float("inf"), float("nan"), True, "1", None])
def test_no_odd_value_passes_for_a_number(value):
    with pytest.raises(cw.Refusal) as refusal:
        require_number("x", value, 0, 10)
    assert len(str(refusal.value)) < 100 and "None" not in str(refusal.value)


@pytest.mark.parametrize(
    "build, driver, cause",
    [(None, "smi", "has no CUDA"), ("13.0", None, "No NVIDIA driver"), ("13.0", "smi", "CUDA 13.0")],
)
def test_the_cause_of_a_missing_gpu_is_named(monkeypatch, build, driver, cause):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("torch.version.cuda", build)
    monkeypatch.setattr("shutil.which", lambda name: driver)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with pytest.raises(cw.Refusal, match=cause):
        choose_device(None, needs_gpu=True)

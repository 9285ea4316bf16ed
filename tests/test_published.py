"""The route from files laid out as published to an MP4, at tiny size with the real classes."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import huggingface_hub
import pytest
import torch
from diffusers import WanPipeline
from safetensors.torch import load_file, save_file
from transformers import T5Tokenizer, UMT5EncoderModel

import cycleworld_core as cw
from cycleworld_core.models import umt5
from cycleworld_core.models.transformer import TransformerConfig
from cycleworld_core.sampling.guiding import preferred_guidance
from cycleworld_core.worlds import catalogue, published
from cycleworld_core.worlds.checkpoints import wan_network
from cycleworld_core.worlds.lora import merge_lora, read_lora
from support import REFERENCE, close, reference_network, wait_until
from tiny_wan import LONGLIVE, add_tiny_wan, in_bfloat16, shrink, write_files

BRIEF_TUNING = ("--tuning.seeds", 1, "--tuning.seconds", 2)
REVISION = "0123456789" * 4
SMALL = ("--device", "cpu", "--size", "32x16")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("published"))


@pytest.fixture
def hub(files, monkeypatch, tmp_path):
    """Stands in for the downloads, and records them. They lie where the Hub's client keeps a revision."""
    asked, snapshot = [], tmp_path / "cache" / "snapshots" / REVISION
    shutil.copytree(files, snapshot)

    def download(repository, file):
        asked.append(file)
        return snapshot / Path(file).name

    def download_folder(repository, revision=None, **_):
        assert revision in (None, REVISION)
        if revision is None:  # A revision that the cache holds is not downloaded again.
            asked.append(repository)
        return snapshot / "wan"

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download_folder)
    monkeypatch.setattr(torch.hub, "download_url_to_file", lambda _, target: shutil.copy(files / "taew2_1.pth", target))
    monkeypatch.setattr(published, "GB", dict.fromkeys(published.GB, 0.001))
    for name, known in catalogue.PUBLISHED.items():
        monkeypatch.setitem(catalogue.PUBLISHED, name, replace(known, gigabytes=0.001, lora_gigabytes=0))
    return asked


def add_small(cli, name):
    cli("worlds", "add", name)
    shrink(name)


def add(cli, files, name, generator, *options, **expectation):
    local = ("--generator", generator, "--wan", files / "wan", "--taehv", files / "taew2_1.pth")
    return cli("worlds", "add", name, *local, *options, **expectation)


@pytest.mark.parametrize("name", list(catalogue.PUBLISHED))
def test_each_published_world_downloads_once_and_rolls_past_its_window(cli, hub, tmp_path, name, caplog):
    generate = ("generate", "--world", name, *SMALL, "--prompt", "a kite")
    cli(*generate, "--prompt", "a gull", "--seconds", 7.5, "--out", tmp_path / "run")
    assert catalogue.PUBLISHED[name].licence in caplog.text and len(hub) == 2 + (name == "longlive")
    run = cw.Run.load(tmp_path / "run")
    assert len(list(run.pictures())) == 4 * 30 - 3 and run.discrepancies == [None] * 10
    sources = json.loads((catalogue.find(name) / "sources.json").read_text())
    assert sources["generator"]["revision"] == sources["wan"]["revision"] == REVISION
    assert not any(str(tmp_path) in file.read_text() for file in catalogue.find(name).rglob("*.json"))
    hub.clear()
    cli(*generate, "--cgi", "--out", tmp_path / "other", refused="train corrector")
    assert not hub


def test_loaders_that_lack_a_world_wait_for_the_one_that_adds_it(hub):
    with ThreadPoolExecutor(3) as threads:
        folders = set(threads.map(published.obtain, ["causvid"] * 3))
    assert folders == {catalogue.find("causvid")} and len(hub) == 2


def test_a_world_finds_its_text_encoder_on_another_computer(hub, files, tmp_path, monkeypatch):
    def embed():
        return cw.load_world("longlive", device="cpu").text_encoder.embed("a kite")

    add_tiny_wan(tmp_path / "local")
    expected = embed()
    (tmp_path / "local").rename(tmp_path / "moved")
    assert torch.equal(embed(), expected) and hub == [umt5.WAN]
    monkeypatch.setenv("CYCLEWORLD_WAN", str(tmp_path / "moved" / "wan"))
    assert torch.equal(embed(), expected) and len(hub) == 1


def test_worlds_share_one_text_encoder_which_works_ahead(hub, monkeypatch):
    first, second = (cw.load_world(name, device="cpu").text_encoder for name in ("longlive", "causvid"))
    passes = []
    first._model.register_forward_hook(lambda *_: passes.append(threading.current_thread()))
    second.encode_ahead(["a  kite", "a gull", "a gull"])
    wait_until(lambda: len(passes) == 2)
    for text in ("a kite", "a gull"):
        second.embed(text)
    assert len(passes) == 2 and threading.current_thread() not in passes


def test_a_cpu_without_bfloat16_gives_the_same_text(files, tmp_path, monkeypatch):
    rows = []
    for has in (True, False):
        monkeypatch.setattr(umt5, "cpu_has_bfloat16", lambda has=has: has)
        encoder = umt5.Umt5(umt5.Umt5Config(str(shutil.copytree(files / "wan", tmp_path / str(has)))))
        rows.append(encoder.embed("a kite").float())
    assert any(isinstance(layer, umt5.WideLinear) for layer in encoder._model.modules())
    close(*rows, 0.05)


def test_the_whole_route_in_bfloat16(cli, tmp_path, monkeypatch):
    in_bfloat16(monkeypatch)
    name = add_tiny_wan(tmp_path / "files")
    fit = ("--kind", "local", "--videos", 2, "--steps", 3, *BRIEF_TUNING, "--out", tmp_path / "fit")
    cli("train", "corrector", "--world", name, "--device", "cpu", *fit)
    world = cw.load_world(name, device="cpu", corrector=tmp_path / "fit")
    guidance = preferred_guidance(world)
    assert world.precision == "bfloat16"

    off, on = cw.Rollout(world, decode=False), cw.Rollout(world, decode=False)
    for prompt in "aab":  # In turns, with one cache at a time, as on a GPU with room for no more.
        for rollout, guide in ((off, None), (on, guidance)):
            rollout.step(prompt, guide)
            rollout.release()
    assert on.history[1].discrepancy < off.history[1].discrepancy

    cw.Run.save(tmp_path / "run", on)
    run = cw.Run.load(tmp_path / "run")
    again = run.rollout(cw.load_world(name, device="cpu", corrector=tmp_path / "fit"))
    assert torch.equal(again.branch(2).step("b", guidance).latent, on.history[2].latent)
    assert len(list(run.pictures())) == 9 + 12 + 12


def test_longlive_is_the_base_with_its_lora_and_wans_own_text(hub, files):
    world, network = cw.load_world("longlive", device="cpu"), reference_network(LONGLIVE)
    merge_lora(network, read_lora(LONGLIVE / "lora.safetensors"))
    torch.testing.assert_close(
        world.generator.state_dict(), {k: x.bfloat16().float() for k, x in network.state_dict().items()}
    )

    encoder = UMT5EncoderModel.from_pretrained(files / "wan" / "text_encoder", dtype=torch.bfloat16)
    pipeline = WanPipeline(T5Tokenizer.from_pretrained(files / "wan" / "tokenizer"), encoder, None, None)
    for prompt in ("  a kite &amp; a\ngull ", "kite " * 200):
        (theirs,), _ = pipeline.encode_prompt(prompt, do_classifier_free_guidance=False, max_sequence_length=512)
        reading = world.text_encoder.read(prompt, True)
        ours = world.text_encoder.embed(reading.text)
        close(ours.float(), theirs[: len(ours)].float(), 0.1)
        assert not theirs[len(ours) :].any() and bool(reading.ignored) == (len(prompt) > 512)


@pytest.mark.parametrize("decoder", ["fast", "full"])
def test_a_branch_and_a_start_clip_replay_the_decoder(hub, tmp_path, decoder):
    world = cw.load_world("longlive", device="cpu", size=(32, 16), decoder=decoder)
    rollout = cw.Rollout(world)
    chunks = [rollout.step(prompt) for prompt in "aab"]
    assert (rollout.branch(2).step("b").frames == chunks[2].frames).all()
    cw.Run.save(tmp_path / "run", rollout)
    start = cw.read_start(world, tmp_path / "run" / "video.mp4")
    assert [len(c.frames) for c in cw.generate(world, cw.Timeline({0: "a"}, 3), start=start)] == [9, 12, 12, 12]


def test_a_corrector_plugs_into_another_generator_of_the_family(cli, hub, tmp_path):
    add_small(cli, "self-forcing")
    fit = ("--kind", "light", "--videos", 2, "--steps", 2, *BRIEF_TUNING, "--out", tmp_path / "fit")
    cli("train", "corrector", "--world", "self-forcing", "--device", "cpu", *fit)
    guided = ("--corrector", tmp_path / "fit" / "corrector", "--cgi", "--prompt", "a", "--seconds", 2)
    cli("generate", "--world", "causvid", *SMALL, *guided, "--out", tmp_path / "run")
    assert cw.Run.load(tmp_path / "run").discrepancies[1] > 0


def test_the_paper_recipe_runs_on_tiny_files(cli, hub, files, tmp_path):
    add_small(cli, "longlive")
    (tmp_path / "prompts.txt").write_text("a kite\na gull\n")
    options = "--window-chunks 2 --ode-pairs.pairs 1 --ode-pairs.solver-steps 2 --ode-reverse.steps 1 "
    options += "--dmd-reverse.steps 1 --ccl.steps 2 --ccl.lora-rank 2"
    cli(
        "train",
        "paper",
        "--device",
        "cpu",
        "--data",
        tmp_path / "prompts.txt",
        "--out",
        tmp_path / "fit",
        *options.split(),
    )
    world = cw.load_world(tmp_path / "fit" / "world", device="cpu")
    assert {"codec", "fast_codec"} <= {path.name for path in (tmp_path / "fit" / "world").iterdir()}
    assert (world.variant, world.card.licence) == ("ccl", catalogue.PUBLISHED["longlive"].licence)
    off, on = (list(cw.generate(world, cw.Timeline({0: "a"}, 1.5), 0, guide))[1] for guide in (None, cw.Guidance()))
    assert on.discrepancy < off.discrepancy


def test_the_real_key_lists_fit_on_meta_tensors(tmp_path):
    def manifest(name):
        shapes = json.loads((REFERENCE / "manifests" / name).read_text())["shapes"]
        return {key.removeprefix("model."): torch.empty(shape, device="meta") for key, shape in shapes.items()}

    network = wan_network(manifest("generator_1.3b.json"), TransformerConfig(), "the manifest")
    assert sum(p.numel() for p in network.parameters()) == 1_418_996_800
    torch.save({"generator_lora": manifest("longlive_lora.json")}, tmp_path / "lora.pt")
    lora = read_lora(tmp_path / "lora.pt")
    merge_lora(network, lora)
    assert len(lora.tensors) == 600


def test_loras_in_other_layouts_merge_alike_and_a_misfit_changes_nothing(tmp_path):
    def merged(tensors):
        save_file({key: x.clone() for key, x in tensors.items()}, tmp_path / "lora.safetensors")
        merge_lora(network := reference_network(LONGLIVE), read_lora(tmp_path / "lora.safetensors"))
        return network.state_dict()

    own = load_file(LONGLIVE / "lora.safetensors")
    comfy = {
        k.replace("base_model.model", "diffusion_model").replace("lora_A", "lora_down").replace("lora_B", "lora_up"): x
        for k, x in own.items()
    }
    halved = {k: 2 * x if "up" in k else x for k, x in comfy.items()} | {
        k.split(".lora")[0] + ".alpha": torch.tensor(2.0) for k in comfy
    }
    diffusers = {f"transformer.{key}": x for key, x in read_lora(LONGLIVE / "lora.safetensors").tensors.items()}
    for layout in (comfy, halved, diffusers):
        torch.testing.assert_close(merged(layout), merged(own))
    network = reference_network(REFERENCE / "self_forcing")
    with pytest.raises(cw.Refusal, match="does not fit"):
        merge_lora(network, read_lora(LONGLIVE / "lora.safetensors"))
    torch.testing.assert_close(network.state_dict(), reference_network(REFERENCE / "self_forcing").state_dict())


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_bad_files_are_named_and_leave_no_world(cli, files, tmp_path):
    (tmp_path / "cut.pt").write_bytes((files / "model.pt").read_bytes()[:50_000])
    torch.save({"generator": Trap(tmp_path / "ran")}, tmp_path / "code.pt")
    for generator, words in [
        (tmp_path / "cut.pt", "cut short"),
        (tmp_path / "code.pt", "more than plain weights"),
        (tmp_path / "missing.pt", "no file"),
        (files / "lora.pt", "none of the entries"),
        (REFERENCE / "causvid" / "weights.safetensors", "is missing"),
    ]:
        add(cli, files, "mine", generator, refused=words)
    assert not (tmp_path / "ran").exists() and not any(catalogue.home().iterdir())
    add(cli, files, "../mine", files / "model.pt", refused="cannot name")
    add(cli, files, "mine", files / "model.pt", "--like", "causvid")
    add(cli, files, "mine", files / "model.pt", refused="exists")
    assert len(cw.load_world("mine", device="cpu").card.sampler.timesteps) == 3


def test_no_gpu_no_network_and_no_room_are_named(cli, hub, monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    cli("generate", "--world", "longlive", "--prompt", "a", "--out", tmp_path / "run", refused="needs an NVIDIA GPU")
    for part, words in (("memory", "GB of memory"), ("world", "free disk space"), ("wan", "space for downloads")):
        with monkeypatch.context() as patch:
            patch.setitem(published.GB, part, 1e9)
            cli("worlds", "add", "longlive", refused=words)
    assert not hub

    def offline(*_):
        raise ConnectionError("Name or service not known.")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    cli("worlds", "add", "longlive", refused="Check the name and the network")


def test_a_world_loads_from_a_hub_repository_and_damage_is_named(monkeypatch, tmp_path, balls):
    folder = shutil.copytree(catalogue.find("balls"), tmp_path / "copy")
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda repo, file: folder / file)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda repo, **_: folder)
    assert cw.load_world("someone/balls").hashes == balls.hashes
    (weights,) = (folder / "generator").glob("*.safetensors")
    weights.write_bytes(weights.read_bytes()[:-10])
    with pytest.raises(cw.Refusal, match="cut short"):
        cw.load_world(folder)
    (folder / "world.json").write_text('{"format": 2}')
    with pytest.raises(cw.Refusal, match="Upgrade"):
        cw.load_world(folder)

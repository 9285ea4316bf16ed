"""The route from files laid out as published to an MP4, at tiny size with the real classes."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import pytest
import torch
from diffusers import AutoencoderKLWan, WanPipeline, WanTransformer3DModel
from safetensors.torch import load_file, save_file
from transformers import T5Tokenizer, UMT5Config, UMT5EncoderModel

import cycleworld_core as cw
from cycleworld_core.models.taehv import Taehv, TaehvConfig
from cycleworld_core.models.transformer import TransformerConfig
from cycleworld_core.worlds import catalogue, published
from cycleworld_core.worlds.checkpoints import wan_network
from cycleworld_core.worlds.lora import merge_lora, read_lora
from support import REFERENCE, TINY_VAE, close, reference_network

LONGLIVE = REFERENCE / "longlive"
SMALL = ("--device", "cpu", "--size", "32x16")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root, weights = tmp_path_factory.mktemp("published"), load_file(LONGLIVE / "weights.safetensors")
    torch.manual_seed(0)
    torch.save({"generator": weights}, root / "longlive_base.pt")
    torch.save(
        {"generator_lora": load_file(LONGLIVE / "lora.safetensors"), "critic_lora": {}, "step": 1}, root / "lora.pt"
    )
    wrapped = {key.replace("model.", "model._fsdp_wrapped_module.", 1): x for key, x in weights.items()}
    torch.save({"generator": {}, "generator_ema": wrapped}, root / "self_forcing_dmd.pt")
    torch.save({"generator": {key: x.bfloat16() for key, x in weights.items()}}, root / "model.pt")
    tiny = Taehv(TaehvConfig()).state_dict()
    torch.save(
        {**tiny, "decoder.7.conv.weight": tiny["decoder.7.conv.weight"].repeat(2, 1, 1, 1)}, root / "taew2_1.pth"
    )
    pieces = [(piece, -1.0) for piece in ("<pad>", "</s>", "<unk>", "▁", *"abcdefghijklmnopqrstuvwxyz")]
    T5Tokenizer(vocab=pieces, extra_ids=0).save_pretrained(root / "wan" / "tokenizer")
    config = UMT5Config(vocab_size=len(pieces), d_model=32, d_kv=8, d_ff=32, num_layers=2, num_heads=2)
    UMT5EncoderModel(config).save_pretrained(root / "wan" / "text_encoder")
    AutoencoderKLWan(**TINY_VAE).save_pretrained(root / "wan" / "vae")
    WanTransformer3DModel(
        num_attention_heads=2, attention_head_dim=32, text_dim=32, ffn_dim=96, num_layers=3
    ).save_pretrained(root / "wan" / "transformer")
    return root


@pytest.fixture
def hub(files, monkeypatch):
    """Stands in for the downloads, and records them."""
    asked = []
    monkeypatch.setattr(
        huggingface_hub, "hf_hub_download", lambda repo, file: asked.append((repo, file)) or files / Path(file).name
    )
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda repo, **_: asked.append(repo) or files / "wan")
    monkeypatch.setattr(
        torch.hub, "download_url_to_file", lambda url, target: shutil.copy(files / "taew2_1.pth", target)
    )
    monkeypatch.setattr(published, "GB", dict.fromkeys(published.GB, 0.001))
    return asked


def add_small(cli, name):
    cli("worlds", "add", name)
    card = catalogue.find(name) / "world.json"
    card.write_text(json.dumps({**json.loads(card.read_text()), "size": [32, 16]}))


def add(cli, files, name, generator, *options, **expectation):
    return cli(
        "worlds",
        "add",
        name,
        "--generator",
        generator,
        "--wan",
        files / "wan",
        "--taehv",
        files / "taew2_1.pth",
        *options,
        **expectation,
    )


@pytest.mark.parametrize("name", list(catalogue.PUBLISHED))
def test_each_published_world_downloads_once_and_rolls_past_its_window(cli, hub, tmp_path, name, caplog):
    cli(
        "generate",
        "--world",
        name,
        *SMALL,
        "--prompt",
        "a kite",
        "--prompt",
        "a gull",
        "--seconds",
        7.5,
        "--out",
        tmp_path / "run",
    )
    assert catalogue.PUBLISHED[name].licence in caplog.text and len(hub) == 2 + (name == "longlive")
    run = cw.Run.load(tmp_path / "run")
    assert len(list(run.pictures())) == 4 * 30 - 3 and run.discrepancies == [None] * 10
    hub.clear()
    cli(
        "generate",
        "--world",
        name,
        *SMALL,
        "--prompt",
        "a kite",
        "--cgi",
        "--out",
        tmp_path / "other",
        refused="train corrector",
    )
    assert not hub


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
    cli(
        "train",
        "corrector",
        "--world",
        "self-forcing",
        "--device",
        "cpu",
        "--videos",
        2,
        "--steps",
        2,
        "--out",
        tmp_path / "fit",
    )
    cli(
        "generate",
        "--world",
        "causvid",
        *SMALL,
        "--corrector",
        tmp_path / "fit" / "corrector",
        "--cgi",
        "--prompt",
        "a",
        "--seconds",
        2,
        "--out",
        tmp_path / "run",
    )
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
    assert list(cw.generate(world, cw.Timeline({0: "a"}, 1.5), guidance=cw.default_guidance(world)))[1].guidance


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

"""Adapters and checkpoints as the community ships them. Each is checked against a sum made under Wan's own names."""

import pytest
import torch
from safetensors.torch import load_file, save_file

import cycleworld_core as cw
from cycleworld_core.worlds.checkpoints import read_weights, wan_network
from cycleworld_core.worlds.lora import merge_lora, read_lora
from support import REFERENCE, reference_network

FOLDER = REFERENCE / "longlive"
WAN = {key.removeprefix("model."): x for key, x in load_file(FOLDER / "weights.safetensors").items()}
LAYERS = [
    *("blocks.1.self_attn.q", "blocks.2.cross_attn.o", "blocks.2.ffn.0", "head.head", "patch_embedding"),
    *("text_embedding.0", "time_embedding.2", "time_projection.1"),
]
RANK = 2


def factors(layers=LAYERS):
    torch.manual_seed(0)
    for layer in layers:
        rows, *columns = WAN[f"{layer}.weight"].shape
        yield layer, torch.randn(RANK, *columns), torch.randn(rows, RANK, *[1] * (len(columns) - 1))


def merged(tmp_path, tensors, network=None):
    save_file(tensors, tmp_path / "lora.safetensors")
    network = network or reference_network(FOLDER)
    merge_lora(network, read_lora(tmp_path / "lora.safetensors"))
    return network.state_dict()


def with_added(changes):
    state = {key: x + changes.get(key, 0) for key, x in WAN.items()}
    return wan_network(state, reference_network(FOLDER).config, "the sum").state_dict()


@pytest.mark.parametrize(
    "name, down, up, alpha",
    [
        (lambda layer: layer, "lora_A.default.weight", "lora_B.default.weight", None),
        (lambda layer: f"diffusion_model.{layer}", "lora_down.weight", "lora_up.weight", 3),
        (lambda layer: f"diffusion_model.{layer}", "lora_A.weight", "lora_B.weight", 1),
        (lambda layer: f"lora_unet_{layer.replace('.', '_')}", "lora_down.weight", "lora_up.weight", 1),
    ],
    ids=["DiffSynth", "ComfyUI", "ComfyUI with peft's names", "musubi"],
)
def test_an_adapter_on_any_layers_is_applied(tmp_path, name, down, up, alpha):
    tensors, changes = {}, {}
    for layer, a, b in factors():
        tensors |= {f"{name(layer)}.{down}": a, f"{name(layer)}.{up}": b}
        if alpha:
            tensors[f"{name(layer)}.alpha"] = torch.tensor(alpha)
        changes[f"{layer}.weight"] = (alpha or RANK) / RANK * torch.tensordot(b.flatten(1), a, 1)
    torch.testing.assert_close(merged(tmp_path, tensors), with_added(changes))


def test_an_extracted_adapters_differences_are_applied_to_every_weight(tmp_path):
    torch.manual_seed(0)
    changes = {key: torch.randn_like(x) for key, x in WAN.items()}
    names = {key: key.removesuffix(".weight") + ".diff" for key in WAN}
    tensors = {f"diffusion_model.{names[key].replace('.bias.diff', '.diff_b')}": x for key, x in changes.items()}
    torch.testing.assert_close(merged(tmp_path, tensors), with_added(changes))


@pytest.mark.parametrize(
    "extra, words",
    [
        ({"blocks.0.ffn.0.hada_w1_a": torch.ones(2)}, "blocks.0.ffn.0.hada_w1_a"),
        ({"img_emb.proj.0.diff": torch.ones(2)}, "img_emb.proj.0.diff matches no layer"),
        ({"blocks.0.ffn.0.lora_A.weight": torch.ones(2, 64)}, "blocks.0.ffn.0.lora_A.weight lacks"),
        ({"blocks.0.ffn.0.diff_b": torch.full([96], torch.nan)}, "blocks.0.ffn.0.diff_b holds numbers that are not"),
        (
            {"blocks.0.ffn.0.lora_A.weight": torch.ones(2, 80), "blocks.0.ffn.0.lora_B.weight": torch.ones(120, 2)},
            r"\[120, 80\], and the generator's is \[96, 64\]",
        ),
    ],
)
def test_a_tensor_that_cannot_be_applied_is_named_and_nothing_changes(tmp_path, extra, words):
    ((layer, a, b),), network = factors(["blocks.0.cross_attn.k"]), reference_network(FOLDER)
    with pytest.raises(cw.Refusal, match=words):
        merged(tmp_path, {f"{layer}.lora_A.weight": a, f"{layer}.lora_B.weight": b, **extra}, network)
    torch.testing.assert_close(network.state_dict(), with_added({}), atol=0, rtol=0)


def test_a_folder_is_refused_with_the_kind_of_file_that_was_expected(tmp_path):
    for read in (read_lora, read_weights):
        with pytest.raises(cw.Refusal, match=r"is a folder.*\.safetensors"):
            read(tmp_path)


@pytest.mark.parametrize("prefix", ["model.diffusion_model.", "diffusion_model.", "model._orig_mod."])
def test_a_generator_loads_under_any_prefix(tmp_path, prefix):
    save_file({prefix + key: x for key, x in WAN.items()}, tmp_path / "g.safetensors")
    network = reference_network(FOLDER)
    loaded = wan_network(read_weights(tmp_path / "g.safetensors"), network.config, "g")
    torch.testing.assert_close(loaded.state_dict(), network.state_dict(), atol=0, rtol=0)


def test_an_update_below_the_step_of_bfloat16_survives(tmp_path):
    network, name = reference_network(FOLDER).bfloat16(), "condition_embedder.time_proj.weight"
    before = network.state_dict()[name].double()
    update = 1e-3 * before * torch.randn(before.shape, generator=torch.Generator().manual_seed(0)).sign()
    after = merged(tmp_path, {"time_projection.1.diff": update.float()}, network)[name]

    def share_kept(weight):
        return float(((weight.bfloat16().double() - before) * update).sum() / update.square().sum())

    assert share_kept(before + update) == 0 and share_kept(after) == pytest.approx(1, abs=0.1)

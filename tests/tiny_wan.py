"""Files laid out as the publishers' are, at tiny size, and worlds made from them."""

import json

import torch
from diffusers import AutoencoderKLWan, WanTransformer3DModel
from safetensors.torch import load_file
from transformers import T5Tokenizer, UMT5Config, UMT5EncoderModel

from cycleworld_core.models.taehv import Taehv, TaehvConfig
from cycleworld_core.worlds import catalogue, devices, published
from support import REFERENCE, TINY_VAE

LONGLIVE = REFERENCE / "longlive"


def write_files(root):
    root.mkdir(parents=True, exist_ok=True)
    weights = load_file(LONGLIVE / "weights.safetensors")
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


def shrink(name):
    card = catalogue.find(name) / "world.json"
    card.write_text(json.dumps({**json.loads(card.read_text()), "size": [32, 16]}))


def add_tiny_wan(folder, name="longlive"):
    """Add a world of 32x16 pictures from local files, which are written into `folder`. It needs device="cpu"."""
    root = write_files(folder)
    files = published.Files(root / "longlive_base.pt", None, root / "lora.pt", root / "wan", root / "taew2_1.pth")
    published.add_world(name, files, like="longlive")
    shrink(name)
    return name


def in_bfloat16(monkeypatch):
    """Give worlds on the CPU the precision that they have on a GPU."""

    def as_on_a_gpu(device, precision):
        return getattr(torch, precision)

    # Modules import the function by name, so it is its code that must change.
    monkeypatch.setattr(devices.choose_dtype, "__code__", as_on_a_gpu.__code__)

import json
import zlib

import numpy as np
import pytest
import torch

from cycleworld_core.models.plain_codecs import PatchCodec, PatchCodecConfig
from cycleworld_core.models.taehv import Taehv, TaehvConfig
from cycleworld_core.models.wan_vae import WanVae, WanVaeConfig
from support import REFERENCE, TINY_VAE, close, reference_tensors


def formula_weight(key, shape):
    """The weights that the TAEHV vectors were recorded with."""
    z = (np.arange(np.prod(shape), dtype=np.int64) * 2654435761 + zlib.crc32(key.encode())) % 2**32
    for _ in range(2):
        z = ((z ^ (z >> 16)) * 73244475) % 2**32
    u = (z / 2**31 - 1).reshape(shape)
    value = (
        u * np.sqrt(3 / np.prod(shape[1:])) if key.endswith("weight") else 0.1 * u + 0.5 * (key == "decoder.22.bias")
    )
    return torch.tensor(value).float()


@pytest.fixture(scope="module")
def taehv():
    shapes = json.loads((REFERENCE / "manifests" / "taehv_wan21.json").read_text())["shapes"]
    codec = Taehv(TaehvConfig()).requires_grad_(False)
    codec.load_state_dict({key: formula_weight(key, shape) for key, shape in shapes.items()})
    return codec


def test_taehv_matches_the_reference_as_a_stream_and_in_a_batch(taehv):
    (inputs, expected), state = reference_tensors(REFERENCE / "taehv"), {}
    batch = torch.cat([torch.randn_like(inputs["latents"]), inputs["latents"]])
    pieces = [taehv.decode(chunk, (24, 16), state) for chunk in batch.split(3, 1)]
    assert [piece.shape[1] for piece in pieces] == [9, 12]
    close(torch.cat(pieces, 1)[1:], expected["decoded"])
    close(taehv.encode(inputs["video"]), expected["encoded"])


@torch.no_grad()
def test_the_wan_vae_streams_what_diffusers_decodes_at_once():
    torch.manual_seed(0)
    codec, latents, state = WanVae(WanVaeConfig(TINY_VAE)), torch.randn(1, 6, 16, 2, 4), {}
    mean, deviation = (
        torch.tensor(codec.vae.config[key]).view(1, -1, 1, 1, 1) for key in ("latents_mean", "latents_std")
    )
    whole = codec.vae.decode(latents.transpose(1, 2) * deviation + mean).sample
    close(
        torch.cat([codec.decode(chunk, (32, 16), state) for chunk in latents.split(3, 1)], 1),
        whole.transpose(1, 2) / 2 + 0.5,
        1e-5,
    )
    encoded = (codec.vae.encode(whole).latent_dist.mean - mean) / deviation
    close(codec.encode(whole.transpose(1, 2) / 2 + 0.5), encoded.transpose(1, 2), 1e-5)


def test_the_patch_codec_restores_video_of_low_rank():
    torch.manual_seed(0)
    flat = torch.rand(2, 2, 3, 4, 4).repeat_interleave(4, 1).repeat_interleave(8, -1).repeat_interleave(8, -2)
    codec = PatchCodec(PatchCodecConfig())
    codec.fit(flat.split(1))
    close(codec.decode(codec.encode(flat), (32, 32), {}), flat, 1e-3)

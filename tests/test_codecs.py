import json
import zlib

import numpy as np
import pytest
import torch
from diffusers import AutoencoderKL

import cycleworld_core as cw
from cycleworld_core.domains.custom.codecs import encoded, psnr, unfitted_codec
from cycleworld_core.domains.custom.datasets import read_dataset
from cycleworld_core.errors import Refusal
from cycleworld_core.evaluation.trials import TEST_SEEDS, Protocol, true_chunks
from cycleworld_core.models.codec import Codec
from cycleworld_core.models.plain_codecs import PatchCodec, PatchCodecConfig, PictureCodec, PictureCodecConfig
from cycleworld_core.models.taehv import Taehv, TaehvConfig
from cycleworld_core.models.wan_vae import WanVae, WanVaeConfig
from cycleworld_core.worlds.parts import load_part, save_part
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


def test_the_picture_codec_restores_mixtures_of_a_few_pictures():
    torch.manual_seed(0)
    mixtures = (torch.rand(2, 8, 3) @ torch.rand(3, 3 * 16 * 32)).view(2, 8, 3, 16, 32)
    codec = PictureCodec(PictureCodecConfig(3, (32, 16)))
    codec.fit(mixtures[:1].split(4, 1))
    close(codec.decode(codec.encode(mixtures[1:]), (32, 16), {}), mixtures[1:], 1e-3)


def test_a_long_clip_is_encoded_in_blocks_as_it_would_be_at_once(taehv):
    pictures = np.random.default_rng(0).integers(255, size=(141, 16, 16, 3), dtype=np.uint8)
    whole = taehv.encode(torch.tensor(pictures)[None].movedim(-1, -3) / 255)[0]
    close(torch.cat(list(encoded(taehv, pictures, "cpu"))), whole[:35])


@torch.no_grad()
def test_a_diffusers_vae_is_chosen_by_its_folder_and_codes_as_diffusers_does(tmp_path):
    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    vae = AutoencoderKL(**blocks, block_out_channels=(4, 4), norm_num_groups=2, scaling_factor=3.0, shift_factor=0.5)
    vae.save_pretrained(tmp_path / "model" / "vae")
    np.save(tmp_path / "clip.npy", np.zeros((24, 16, 16, 3), np.uint8))
    data = read_dataset(tmp_path / "clip.npy")
    save_part(unfitted_codec(str(tmp_path / "model"), data), tmp_path / "codec")
    codec, pictures = load_part(tmp_path / "codec", Codec), torch.rand(1, 8, 3, 16, 16)
    latents, theirs = codec.encode(pictures), vae.encode(2 * pictures[0] - 1).latent_dist.mean
    assert latents.shape[2:] == codec.latent_shape((16, 16))
    close(latents[0, 1, 4:8], 3 * (theirs[5] - 0.5))
    close(codec.decode(latents, (16, 16), {})[0], vae.decode(theirs).sample.clamp(-1, 1) / 2 + 0.5)
    with pytest.raises(Refusal, match="--codec must be"):
        unfitted_codec("the best", data)


def test_an_error_of_one_level_is_48_db():
    assert psnr([(np.zeros(9, np.uint8), np.ones(9, np.uint8))]) == pytest.approx(48.13, abs=0.01)


def test_a_world_on_wans_codec_keeps_each_action_with_its_picture(cli, tmp_path):
    """Its first latent frame holds one picture, and every later one four."""
    WanVae(WanVaeConfig(TINY_VAE)).vae.save_pretrained(tmp_path / "vae")
    np.savez(tmp_path / "a.npz", observations=np.zeros((61, 16, 16, 3), np.uint8), actions=np.arange(60.0))
    stages = ("--generator.steps", 1, "--generator.batch", 2, "--corrector.steps", 0, "--network.num-layers", 1)
    cli(
        "train", "custom", "--data", tmp_path / "a.npz", "--codec", tmp_path / "vae", "--out", tmp_path / "fit", *stages
    )
    world = cw.load_world(tmp_path / "fit" / "world")
    trial = world.domain.true_trial(world, Protocol(1, 1.5), [TEST_SEEDS])  # Frames 9 to 14 are held out.
    _, second = true_chunks(world, trial)
    assert second.actions.ravel().tolist() == list(range(44, 56))  # Frames 12 to 14 hold pictures 45 to 56.

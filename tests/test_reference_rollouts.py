"""The engine against numbers recorded from the published generators' own code."""

from dataclasses import replace

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

import cycleworld_core as cw
from cycleworld_core.models.schedule import Sampler
from cycleworld_core.worlds.acceleration import accelerate
from cycleworld_core.worlds.catalogue import PUBLISHED
from cycleworld_core.worlds.lora import merge_lora, read_lora
from cycleworld_core.worlds.published import card_like
from support import REFERENCE, close, random_world, reference_config, reference_network, reference_tensors

DEVICES = ["cpu", *(["cuda"] * torch.cuda.is_available())]


def pytest_generate_tests(metafunc):
    if "case" in metafunc.fixturenames:
        root = metafunc.config.getoption("--reference-dir")
        folders = [path.parent for path in sorted(root.rglob("weights.safetensors"))]
        cases = [(folder, name) for folder in folders for name in reference_config(folder)["cases"]]
        assert cases, f"{root} holds no reference set."
        metafunc.parametrize("folder, case", cases, ids=[f"{folder.name}/{name}" for folder, name in cases])


def reference_world(folder, case, device="cpu"):
    config = reference_config(folder)
    s, case, network = config["sampler"], config["cases"][case], reference_network(folder)
    if case["lora"]:
        scale = config["lora"]["alpha"] / config["lora"]["rank"]
        merge_lora(network, replace(read_lora(folder / "lora.safetensors"), scale=scale))
    sampler = Sampler(
        tuple(s["timesteps"]),
        shift=s["shift"],
        chunk_frames=s["chunk_frames"],
        context_frames=s["window_frames"],
        sink_frames=s["sink_frames"],
        global_sink=case["global_sink"] is not False,
        context_timestep=s["context_timestep"],
    )
    world = replace(random_world(sampler), generator=network.to(device), corrector=None)
    accelerate(world)
    return replace(
        world, card=replace(world.card, size=(8 * config["latent"]["width"], 8 * config["latent"]["height"]))
    )


def run_case(world, folder, name, guidance=None):
    config, (inputs, _) = reference_config(folder), reference_tensors(folder)
    case, segment = config["cases"][name], 0
    start = inputs[case["initial_latent"]] if case["initial_latent"] else None
    rollout = cw.Rollout(world, range(config["latent"]["batch"]), start=start, noise=inputs["noise"], decode=False)
    for _ in range(case["num_chunks"]):
        switches = case["switch_frames"][segment:]
        segment += bool(switches) and switches[0] <= len(rollout) * config["sampler"]["chunk_frames"]
        rollout.step([inputs[f"text.{text}"] for text in case["prompts"][segment]], guidance)
    return rollout


@pytest.mark.parametrize("device", DEVICES)
def test_rollout_matches(folder, case, device):
    with torch.backends.cudnn.flags(allow_tf32=False):
        rollout = run_case(reference_world(folder, case, device), folder, case)
    close(rollout.latents, reference_tensors(folder)[1][case], reference_config(folder)["tolerance"])


@pytest.mark.parametrize("name", ["longlive", "self_forcing", "causvid"])
def test_every_step_of_the_second_chunk_matches(name):
    folder, estimates = REFERENCE / name, []

    def record(z, step):
        estimates.append(step.denoise(z))
        return estimates[-1]

    run_case(reference_world(folder, "rollout"), folder, "rollout", record)
    expected = reference_tensors(folder)[1]["rollout.x0_steps"][1]
    close(torch.stack(estimates[: len(expected)]), expected)


def test_the_network_without_a_cache_is_the_teacher():
    folder = REFERENCE / "self_forcing"
    teacher, (inputs, expected) = reference_network(folder, "teacher.safetensors"), reference_tensors(folder)
    text = teacher.read(pad_sequence([inputs["text.a"], inputs["text.b"]], batch_first=True))
    close(teacher(inputs["teacher.x"], inputs["teacher.t"], text), expected["teacher.flow"])


def test_the_published_worlds_have_the_recorded_samplers():
    for name in PUBLISHED:
        sampler = card_like(name).sampler
        s = reference_config(REFERENCE / name.replace("-", "_"))["sampler"]
        assert (sampler.context_frames, sampler.sink_frames) == (s["window_frames"], s["sink_frames"])
        close(torch.tensor(sampler.steps()).T, torch.tensor([s["timesteps"], s["sigmas"]]).float(), 1e-6)

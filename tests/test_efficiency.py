"""What decides speed and memory on a GPU, checked without one."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partialmethod

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import cycleworld_core as cw
from cycleworld_core.evaluation.profiling.counting import count_mode
from cycleworld_core.evaluation.profiling.modes import Mode
from cycleworld_core.models import transformer
from cycleworld_core.models.transformer import TransformerConfig
from cycleworld_core.training.stages.denoising import denoising_loss
from cycleworld_core.worlds.acceleration import accelerate, compile_blocks, networks
from cycleworld_core.worlds.blank import TOKENS
from support import SMALL, close, random_world

# TFLOP and GiB. `local` does all that `unguided` does, so it stands for both.
BUDGETS = {"local": (140, 9), "fast": (170, 9), "paper": (840, 48), "paper-24gb": (1100, 16)}


def test_the_counter_agrees_with_the_closed_form():
    c, tokens = replace(TransformerConfig(), num_layers=2), 3 * 30 * 52
    block = 2 * tokens * c.dim * (6 * c.dim + 2 * c.ffn_dim) + 4 * tokens * c.dim * (4 * tokens + TOKENS + 1)
    expected = 4 * 2 * block + block + 2 * tokens * 3 * c.dim**2  # The context pass stops at the last block's keys.
    counted = count_mode("unguided", c)
    assert counted["tflop_per_chunk"] == pytest.approx(expected / 1e12, rel=0.005)
    assert counted["peak_gib"] > 2 * 2 * 2 * 4 * tokens * c.dim / 2**30  # at least the cache


@pytest.mark.parametrize("mode", BUDGETS)
def test_each_mode_fits_its_budget_at_full_size(mode):
    counted, (tflop, gib) = count_mode(mode), BUDGETS[mode]
    assert 0.9 * tflop < counted["tflop_per_chunk"] <= tflop and 0.7 * gib < counted["peak_gib"] <= gib, counted


class Watch(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.largest = set(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.add(func.name())
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not func.is_view and not func._schema.is_mutable:
            self.largest = max(self.largest, result.numel())
        return result


@pytest.mark.parametrize("guidance", [None, *(cw.Guidance(target=t, backtrack=False) for t in ("noisy", "clean"))])
def test_denoising_never_waits_for_the_device_and_unguided_never_copies_the_cache(guidance):
    rollout = cw.Rollout(random_world().resized((160, 160)), decode=False)
    for _ in range(5):
        rollout.step("a")
    with Watch() as watch:
        rollout.denoise("a", guidance)
    assert not watch.names & {"aten::_local_scalar_dense", "aten::nonzero", "aten::equal", "aten::is_nonzero"}
    assert guidance or watch.largest < rollout.prepare("a").cache.buffers[0][0].numel()


def play(world, etas, prompts):
    rollout = cw.Rollout(world, decode=False)
    for eta, prompt in zip(etas, prompts, strict=True):
        rollout.step(prompt, cw.Guidance(eta, window=(4, 4)))
    return rollout.latents


def test_compiled_blocks_agree_in_another_thread_and_are_not_compiled_again():
    torch._dynamo.reset()
    world = random_world()
    for network in networks(world):
        compile_blocks(network, backend="aot_eager")  # fullgraph: a graph break is an error

    def as_a_servers_worker():
        torch._dynamo.config.recompile_limit = 2  # too few, as PyTorch's 8 soon are
        return play(world, [10] * 7, "aaaaabb")

    with ThreadPoolExecutor(1) as thread:
        close(thread.submit(as_a_servers_worker).result(), play(random_world(), [10] * 7, "aaaaabb"))
    with torch.compiler.set_stance("fail_on_recompile"):
        play(world, range(1, 12), [*"cccccdd", torch.ones(3, 8), torch.ones(90, 8), "e", "e"])


def test_the_training_loss_compiles_whole():
    network, x, sigma = random_world().generator.requires_grad_(), torch.randn(2, 3, 16, 4, 6), torch.rand(2)
    arguments = (network, x, x.flip(0), sigma, torch.randn(2, 3, 8), x.flip(1), 0.05)
    close(torch.compile(denoising_loss, fullgraph=True, backend="aot_eager")(*arguments), denoising_loss(*arguments))


@pytest.mark.parametrize(
    "free_gib, batch, size, text_device, recomputes",
    [
        (18, 1, (60, 104), "cpu", True),
        (72, 1, (60, 104), "cuda", False),
        (72, 2, (60, 104), "cuda", True),
        (72, 1, (90, 160), "cuda", True),
    ],
)
def test_a_pass_recomputes_when_it_lacks_room(monkeypatch, free_gib, batch, size, text_device, recomputes):
    with torch.device("meta"):
        generator = transformer.CausalWan(TransformerConfig())
    world = replace(random_world(), generator=generator)
    monkeypatch.setattr(cw.World, "device", torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free_gib * 2**30, 0))
    accelerate(world)
    checkpointed, g = [], world.generator
    monkeypatch.setattr(transformer, "checkpoint", lambda block, h, *_, **__: checkpointed.append(block) or (h, None))
    g(torch.empty(batch, 3, 16, *size, device="meta"), 0.0, g.read(torch.empty(batch, 5, 4096, device="meta")))
    assert (world.text_encoder.device.type, bool(checkpointed)) == (text_device, recomputes)


def test_bench_times_whole_chunks_in_each_mode(cli, monkeypatch):
    monkeypatch.setattr(Mode, "world", partialmethod(Mode.world, config=SMALL))
    options = ("--world", "longlive", "--device", "cpu", "--size", "16x16", "--chunks", 1, "--json")
    rows = json.loads(cli("bench", *options, "--mode", "unguided", "local"))["rows"]
    assert list(rows) == ["unguided", "local"] and rows["local"]["fps"] == pytest.approx(12_000 / rows["local"]["ms"])
    cli("bench", *options, "--mode", "local", "--eta", 3, refused="sets the guidance")


def test_bench_times_a_world_of_arrays_that_takes_actions(cli, tmp_path):
    draw = np.random.default_rng(0).normal
    np.savez(tmp_path / "runs.npz", observations=draw(size=(10, 48, 3)), actions=draw(size=(10, 47)))
    brief = "--generator.steps 1 --corrector.steps 1 --network.dim 32 --tuning.seeds 1 --tuning.seconds 1.5"
    cli("train", "custom", "--data", tmp_path / "runs.npz", "--out", tmp_path / "out", *brief.split())
    rows = json.loads(cli("bench", "--world", tmp_path / "out", "--chunks", 1, "--json"))["rows"]
    assert rows["guided"]["counts"] == "context pass + guided denoising + decoding" and "video encoding" not in rows


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(
    "dtype, compiled, tolerance",
    [(torch.float32, False, 1e-3), (torch.float32, True, 1e-3), (torch.bfloat16, False, 0.25)],
)
def test_the_gpu_agrees_with_the_cpu(dtype, compiled, tolerance):
    world = random_world(device="cuda")
    for network in networks(world):
        network.to(dtype)
    accelerate(world, compiled)
    close(*(play(each, [10] * 9, "aaaaaaaab") for each in (world, random_world())), tolerance)

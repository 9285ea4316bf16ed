"""What decides speed and memory on a GPU, checked without one."""

from dataclasses import replace

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend
from torch.utils._python_dispatch import TorchDispatchMode

import cycleworld_core as cw
from cycleworld_core.evaluation.profiling.counting import count_mode
from cycleworld_core.models.graphs import Graphs
from cycleworld_core.models.transformer import TransformerConfig
from cycleworld_core.training.stages.denoising import denoising_loss
from cycleworld_core.worlds.acceleration import accelerate, choose_attention, compile_blocks, networks
from cycleworld_core.worlds.blank import TOKENS
from support import close, random_world

BUDGETS = {"unguided": (142, 22), "fast": (180, 22), "paper": (840, 48), "paper-24gb": (1100, 22)}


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
    assert 0.8 * tflop < counted["tflop_per_chunk"] <= tflop and counted["peak_gib"] <= gib, counted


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


@pytest.mark.parametrize("guidance", [None, cw.Guidance(), cw.Guidance(target="clean")])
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


def test_compiled_blocks_agree_and_are_not_compiled_again():
    torch._dynamo.reset()
    world = random_world()
    for network in networks(world):
        compile_blocks(network, backend="aot_eager")  # fullgraph: a graph break is an error
    close(play(world, [10] * 7, "aaaaabb"), play(random_world(), [10] * 7, "aaaaabb"))
    with torch.compiler.set_stance("fail_on_recompile"):
        play(world, range(1, 12), [*"cccccdd", torch.ones(3, 8), torch.ones(90, 8), "e", "e"])


def test_recorded_passes_agree_and_are_not_recorded_again(monkeypatch):
    """Like a CUDA graph, a trace keeps the addresses and the Python values that it was made with."""
    recorded = []

    def record(self, function, inputs):
        recorded.append(make_fx(lambda: function(inputs))())
        return recorded[-1]

    monkeypatch.setattr(Graphs, "record", record)
    world, prompts = random_world(), [*"aaaaab", torch.ones(90, 8), *"c" * 10]
    world.generator.graphed = True
    close(play(world, range(17), prompts), play(random_world(), range(17), prompts))
    assert len(recorded) == 3  # one for each slot of the ring


def test_the_attention_that_the_device_supports_comes_first():
    world = random_world()
    assert choose_attention(world)[0] == SDPBackend.FLASH_ATTENTION  # the CPU's only fused one
    close(play(world, [10] * 3, "aab"), play(random_world(), [10] * 3, "aab"))


def test_the_training_loss_compiles_whole():
    network, x, sigma = random_world().generator.requires_grad_(), torch.randn(2, 3, 16, 4, 6), torch.rand(2)
    arguments = (network, x, x.flip(0), sigma, torch.randn(2, 3, 8), x.flip(1))
    close(torch.compile(denoising_loss, fullgraph=True, backend="aot_eager")(*arguments), denoising_loss(*arguments))


@pytest.mark.parametrize("free_gib, text_device, recompute", [(18, "cpu", True), (72, "cuda", False)])
def test_a_small_gpu_keeps_the_text_encoder_off_and_recomputes(monkeypatch, free_gib, text_device, recompute):
    world = random_world().resized((832, 480))
    monkeypatch.setattr(cw.World, "device", torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free_gib * 2**30, 0))
    accelerate(replace(world, card=replace(world.card, needs_gpu=True)))
    assert (world.text_encoder.device.type, world.corrector.network.recompute) == (text_device, recompute)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(
    "dtype, compiled, tolerance",
    [(torch.float32, False, 1e-3), (torch.float32, True, 1e-3), (torch.bfloat16, False, 0.25)],
)
def test_the_gpu_agrees_with_the_cpu(dtype, compiled, tolerance):
    world = random_world(device="cuda")
    for network in networks(world):
        network.to(dtype)
    accelerate(world, compiled)  # with CUDA graphs
    close(*(play(each, [10] * 9, "aaaaaaaab") for each in (world, random_world())), tolerance)

"""The memory that training needs at full size, traced on fake tensors: python benchmarks/training_memory.py

It runs one generator and one critic update of the `paper` recipe's CCL stage, and one update of the light and the
full corrector, in one process. The figures count live tensors, without the allocator's overhead.
"""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import torch
from torch import Tensor

from cycleworld_core.evaluation.profiling.counting import Memory, faked
from cycleworld_core.models.transformer import CausalWan, TransformerConfig
from cycleworld_core.training.corrector import CorrectorRecipe
from cycleworld_core.training.data.prompts import embed
from cycleworld_core.training.job import Job
from cycleworld_core.training.recipes import PAPER
from cycleworld_core.training.stages import dmd
from cycleworld_core.training.stages.denoising import denoising_loss
from cycleworld_core.training.stages.self_forcing import window_loss
from cycleworld_core.training.stages.streams import Streams
from cycleworld_core.worlds.acceleration import GIB, networks
from cycleworld_core.worlds.blank import blank_world

CPU, JOB = torch.device("cpu"), Job(Path(), precision="bfloat16", recompute=True)
WAN_14B = TransformerConfig(5120, 40, 13824, 40)


def trainee(network: CausalWan, rank: int) -> tuple[CausalWan, list[Tensor]]:
    """The network as the stage prepares it, and room for two moments of the optimiser."""
    with patch.object(torch.nn.Module, "_apply", lambda module, *_: module):  # Fake weights cannot be moved.
        network = JOB.prepare(network, rank)
    return network, [torch.zeros_like(p) for p in network.parameters() if p.requires_grad for _ in range(2)]


def update(name: str, memory: Memory, loss: Callable[[], Tensor]) -> None:
    memory.peak = held = memory.now
    with JOB.autocast():
        value = loss()
    value.backward()
    print(f"{name}: {held / GIB:.1f} GiB of weights and moments, {memory.peak / GIB:.1f} GiB at the peak", flush=True)


def ccl() -> None:
    with faked() as memory:
        world = blank_world("longlive", CPU, torch.bfloat16)
        teacher = blank_world("longlive", CPU, torch.bfloat16, True, WAN_14B).generator
        critic, _critic_moments = trainee(blank_world("longlive", CPU, torch.bfloat16).generator, PAPER.ccl.lora_rank)
        _, _moments = trainee(world.generator, PAPER.ccl.lora_rank)
        for network in networks(world):
            network.recompute = True
        streams = Streams(world, [("a",), ("b",)], PAPER.ccl.batch, PAPER.window_chunks, PAPER.ccl.windows, seed=0)
        text, noising = embed(world, ["a"]), dmd.Noising.random(torch.zeros(1, 21, *world.chunk_shape[1:]))
        with JOB.autocast():
            samples = streams.advance(0, 1, gradient=False).latents

        def generator_loss() -> Tensor:
            window = streams.advance(0, 1, gradient=True, cycle=True)
            return window_loss(window, dmd.Scorers(teacher, critic, text, PAPER.ccl.cfg_weight), PAPER.ccl)["loss"]

        update("CCL, generator update", memory, generator_loss)
        world.generator.zero_grad()
        update("CCL, critic update", memory, lambda: dmd.critic_loss(samples, critic, text, noising))


def corrector(kind: str) -> None:
    config = replace(CorrectorRecipe(), kind=kind).fitting(large=True)
    with faked() as memory:
        world = blank_world("longlive", CPU, torch.bfloat16, light=kind == "light")
        network, _moments = trainee(world.need_corrector().network, config.lora_rank)
        x, text = torch.zeros(config.batch, *world.chunk_shape), embed(world, ["a"] * config.batch)
        update(
            f"{kind} corrector",
            memory,
            lambda: denoising_loss(network, x, x, torch.ones(len(x)), text, x, config.huber),
        )


if __name__ == "__main__":
    corrector("light")
    corrector("full")
    ccl()

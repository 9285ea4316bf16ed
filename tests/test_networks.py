"""A loaded network behaves as any PyTorch module does."""

from copy import deepcopy
from dataclasses import replace
from functools import partial

import pytest
import torch

import cycleworld_core as cw
from cycleworld_core.cycle.guidance import Step
from cycleworld_core.cycle.reverse import cycle_discrepancy
from cycleworld_core.models.transformer import TransformerConfig
from cycleworld_core.worlds.acceleration import accelerate
from support import SMALL, close, random_network, random_world


@pytest.fixture
def world():
    """Accelerated and used, so that whatever it would remember, it has."""
    accelerate(world := random_world())
    latents(world)
    return world


def latents(world):
    rollout = cw.Rollout(world, decode=False)
    for prompt in "aab":
        rollout.step(prompt)
    return rollout.latents


def test_every_parameter_gets_the_gradient_that_it_gets_in_training(world):
    x, embedding = torch.randn(1, 3, 16, 4, 6), torch.randn(1, 5, 8)

    def gradients(network):
        text = network.requires_grad_().read(embedding)
        network(x, 1000.0, text, 0, network.new_cache(1, (4, 6), 12, 3)).square().mean().backward()
        return {name: p.grad for name, p in network.named_parameters()}

    loaded = gradients(world.generator)
    assert all(gradient is not None and gradient.any() for gradient in loaded.values())
    torch.testing.assert_close(loaded, gradients(random_network(1).train()))


def test_a_lone_row_of_text_gives_what_attention_to_it_gives():
    network, x, embedding = (
        random_network(1, replace(SMALL, text_len=1)),
        torch.randn(2, 3, 16, 4, 6),
        torch.randn(2, 1, 8),
    )
    short, attended = (network.train(mode)(x, 500.0, network.read(embedding)) for mode in (False, True))
    torch.testing.assert_close(short, attended)


@pytest.mark.parametrize("copied", [False, True])
@pytest.mark.parametrize("assign", [False, True])
def test_equal_weights_give_equal_latents(world, copied, assign):
    generator, other = deepcopy(world.generator) if copied else world.generator, random_network(3)
    generator.load_state_dict(other.state_dict(), assign=assign)
    close(latents(replace(world, generator=generator)), latents(replace(world, generator=other)), 0)


def test_a_hook_on_a_projection_takes_effect(world):
    before = latents(world)
    world.generator.blocks[0].attn1.to_v.register_forward_hook(lambda _, inputs, output: -output)
    assert (latents(world) - before).abs().max() > 0.01


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("target", ["noisy", "clean"])
def test_guidance_can_be_called_directly_in_inference_mode(world, target, cached):
    def guided():
        torch.manual_seed(0)
        g, embedding, (previous, z, noise) = world.generator, torch.randn(1, 5, 8), torch.randn(3, 1, 3, 16, 4, 6)
        text = g.read(embedding)
        past = g.remember(previous, 0.0, text, 0, g.new_cache(1, (4, 6), 12, 3) if cached else None)
        denoise = partial(g.denoise, t=625.0, sigma=0.625, text=text, start=3, past=past)
        discrepancy = partial(cycle_discrepancy, world.corrector.given(embedding), previous=previous, noise=noise)
        return cw.Guidance(target=target, scale=20)(z, Step(1, denoise, discrepancy)), denoise(z)

    with torch.inference_mode():
        inside, unguided = guided()
    with torch.no_grad():
        close(inside, guided()[0], 0)
    assert (inside - unguided).abs().max() > 0.01


@pytest.mark.parametrize("sizes", [{"num_heads": -1}, {"num_layers": 0}, {"num_heads": 7}, {"dim": 36}])
def test_sizes_that_make_no_network_are_refused(sizes):
    with pytest.raises(cw.Refusal, match=next(iter(sizes))):
        TransformerConfig(**sizes)

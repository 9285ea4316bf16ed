"""CGI against independent answers."""

import copy
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from diffusers import WanTransformer3DModel
from hypothesis import given
from hypothesis import strategies as st

import cycleworld_core as cw
from cycleworld_core.cycle.methods import describe_guidance
from cycleworld_core.models.schedule import Sampler
from cycleworld_core.randomness import keyed_noise
from cycleworld_core.sampling.calibration import measure_scales, steps_to_minimum
from support import RED, SMALL, close, random_world

WORLD = random_world()


def stock(network):
    model = WanTransformer3DModel(
        num_attention_heads=2, attention_head_dim=16, text_dim=8, freq_dim=16, ffn_dim=48, num_layers=2
    )
    model.load_state_dict(network.state_dict())
    return model.requires_grad_(False)


def clean_estimate(model, history, z, t, sigma, text):
    """diffusers' own network on the whole sequence, under a block-causal mask. There is no cache."""
    x = torch.cat([*history, z], 1)
    chunk = torch.arange(len(history) + 1).repeat_interleave(z[0, :, 0].numel() // 4)
    mask = chunk[:, None] >= chunk
    hooks = [b.attn1.register_forward_pre_hook(lambda _, a: (*a[:2], mask, *a[3:])) for b in model.blocks]
    timesteps = torch.where(chunk == len(history), t, 0.0)[None]
    flow = model(x.transpose(1, 2), timesteps, F.pad(text, (0, 0, 0, SMALL.text_len - len(text)))[None]).sample
    for hook in hooks:
        hook.remove()
    return z - sigma * flow.transpose(1, 2)[:, -3:]


def algorithm_1(chunks, eta, k, window, target, seed=0):
    g, r, text = stock(WORLD.generator), stock(WORLD.corrector.network), WORLD.text_encoder.embed("a")
    history = []
    for n in range(chunks):

        def draw(*purpose, n=n):
            return keyed_noise(WORLD.chunk_shape, seed, n, *purpose)[None]

        x0 = 0
        for j, (t, sigma) in enumerate(WORLD.card.sampler.steps(), 1):
            z = (1 - sigma) * x0 + sigma * draw("denoise", j)
            if target == "clean":
                z = clean_estimate(g, history, z, t, sigma, text)
            for _ in range(k if n and window[0] <= j <= window[1] else 0):
                z = z.detach().requires_grad_()
                x0 = z if target == "clean" else clean_estimate(g, history, z, t, sigma, text)
                before = clean_estimate(r, [x0.flip(1)], draw("guidance", j), 1000.0, 1.0, text).flip(1)
                d = (history[-1] - before)[:, n == 1 :].square().mean()  # The video's first frame is left out.
                z = (z - eta * 20 * torch.autograd.grad(d, z)[0]).detach()
            x0 = z if target == "clean" else clean_estimate(g, history, z, t, sigma, text)
        history.append(x0)
    return torch.cat(history, 1)


def play(guidance, chunks=3, world=WORLD, seed=0):
    rollout = cw.Rollout(world, seed, decode=False)
    for _ in range(chunks):
        rollout.step("a", guidance)
    return rollout


@pytest.mark.parametrize("target", ["noisy", "clean"])
@pytest.mark.parametrize("k, window", [(1, (1, 4)), (2, (2, 3))])
def test_guidance_is_algorithm_1(target, k, window):
    guided = play(cw.Guidance(10, k, window, target)).latents
    close(guided, algorithm_1(3, 10, k, window, target), 2e-4)
    assert (guided - play(None).latents).abs().max() > 0.05


def test_the_gradient_agrees_with_finite_differences():
    seen = []

    def probe(z, step):
        moved = cw.Guidance(1, scale=100.0)(
            z, replace(step, denoise=lambda z: z, discrepancy=lambda z: step.discrepancy(step.denoise(z)))
        )
        gradient = (z - moved) / 100
        for direction in (
            gradient / gradient.norm(),
            F.normalize(gradient + gradient.std() * torch.randn_like(z), dim=(1, 2, 3, 4)),
        ):
            ahead, behind = (step.discrepancy(step.denoise(z + h * direction)) for h in (0.1, -0.1))
            seen.append(((ahead - behind).item() / 0.2, (gradient * direction).sum().item()))
        return step.denoise(z)

    play(probe, 2)
    assert len(seen) == 8
    for numeric, analytic in seen:
        assert numeric == pytest.approx(analytic, rel=0.01)


@pytest.mark.parametrize(
    "off", [cw.Guidance(0), cw.Guidance(0, target="clean"), cw.Guidance(k=0), cw.Guidance(scale=0)]
)
def test_no_step_is_no_guidance_bit_for_bit(off):
    guided, plain = play(off, 6), play(None, 6)
    assert torch.equal(guided.latents, plain.latents)
    assert [c.discrepancy for c in guided.history] == [c.discrepancy for c in plain.history]


@pytest.mark.parametrize("target", ["noisy", "clean"])
def test_guidance_changes_neither_cache_nor_weights(target):
    rollout = play(None, 5)
    networks = (WORLD.generator, WORLD.corrector.network)
    weights, cache = copy.deepcopy([n.state_dict() for n in networks]), rollout.prepare("a").cache
    visible, plain = cache.snapshot(3), rollout.denoise("a").latent
    rollout.denoise("a", cw.Guidance(target=target))
    torch.testing.assert_close(cache.snapshot(3), visible, atol=0, rtol=0)
    torch.testing.assert_close([n.state_dict() for n in networks], weights, atol=0, rtol=0)
    assert all(p.grad is None for n in networks for p in n.parameters())
    assert torch.equal(rollout.denoise("a").latent, plain)


def test_batch_rows_do_not_affect_each_other():
    batch = play(cw.Guidance(), seed=[5, 6])
    for row, seed in enumerate([5, 6]):
        single = play(cw.Guidance(), seed=seed)
        close(batch.latents[row], single.latents[0])
        assert batch.history[-1].discrepancy[row] == pytest.approx(single.history[-1].discrepancy, rel=1e-4)


@pytest.mark.parametrize("guidance", [cw.Guidance(), cw.Guidance(target="clean", conjugate=True)])
def test_a_step_that_is_not_finite_is_dropped_for_its_row_and_reported(caplog, guidance):
    def poisoned(z, step):
        factor = torch.tensor([float("nan"), 1.0])
        return guidance(z, replace(step, discrepancy=lambda x: step.discrepancy(x) * factor))

    rollout = play(poisoned, 2, seed=[0, 1])
    close(rollout.latents[0], play(None, 2, seed=0).latents[0])
    close(rollout.latents[1], play(guidance, 2, seed=1).latents[0])
    assert rollout.history[1].dropped == 4 and "dropped 4" in caplog.text


def test_recomputing_activations_changes_nothing():
    frugal = random_world()
    frugal.generator.recompute = frugal.corrector.network.recompute = True
    assert torch.equal(play(cw.Guidance(), 6, frugal).latents, play(cw.Guidance(), 6).latents)


def test_the_corrector_reads_the_previous_chunks_prompt():
    rollout = play(None, 2)
    noise, previous = rollout.noise("monitor"), rollout.history[-1].latent
    chunk, reverse = rollout.step("b"), WORLD.corrector.given(WORLD.text_encoder.embed("a")[None])
    assert chunk.discrepancy == cw.cycle_discrepancy(reverse, chunk.latent, previous, noise).item()


@given(st.floats(0.1, 10), st.floats(0, 3))
def test_the_derived_step_reaches_the_minimum_whatever_the_gain_and_the_floor(gain, floor):
    z = keyed_noise((3, 50)) + 5
    steps = steps_to_minimum(lambda x: (gain * (x - 5)).square().sum(1) + floor * 50 * gain**2, z)
    assert steps.tolist() == pytest.approx([1 / (2 * gain**2)] * 3, rel=0.06)


def test_the_step_scale_is_the_same_in_bfloat16(balls, monkeypatch):
    monkeypatch.setattr("cycleworld_core.sampling.calibration.VIDEOS", 4)
    rounded = copy.deepcopy(balls)
    rounded.generator.bfloat16(), rounded.corrector.network.bfloat16()
    assert measure_scales(rounded) == pytest.approx(measure_scales(balls), rel=0.3)


@pytest.mark.parametrize("target", ["noisy", "clean"])
@pytest.mark.parametrize("eta", [10, 300, 10_000])
def test_no_update_raises_the_discrepancy(target, eta):
    steps = []

    def watched(z, step):
        guided = cw.Guidance(eta, target=target, scale=1e4)(z, step)
        steps.append((step.discrepancy(step.denoise(z)), step.discrepancy(guided)))
        return guided

    play(watched, 3)
    assert all(after <= before for before, after in steps) and any(after < before for before, after in steps)


@pytest.mark.parametrize("target", ["noisy", "clean"])
@pytest.mark.parametrize("eta", [10, 300, 10_000])
def test_the_result_is_gs_estimate_after_the_update_that_was_taken(target, eta):
    """For G(z) = 2z and D = |x|², an update that is shortened to the minimum gives 0, and a short one is known too."""
    z = keyed_noise((3, 50))
    step = cw.Step(1, lambda z: 2 * z, lambda x: x.square().sum(1))
    gain = 8 if target == "noisy" else 2
    close(cw.Guidance(eta, target=target, scale=1e-3)(z, step), 2 * z * max(0, 1 - gain * eta * 1e-3))


@given(st.integers(0, 100), st.sampled_from([2.5, 10, 60]))
def test_conjugate_updates_solve_a_stretched_problem_that_plain_ones_do_not(seed, eta):
    z, goal, gains = keyed_noise((2, 3), seed) + 10, keyed_noise((2, 3), "goal") + 10, torch.tensor([1.0, 5, 25])
    step = cw.Step(1, lambda z: z, lambda x: (gains * (x - goal)).square().sum(1))
    plain, conjugate = (cw.Guidance(eta, 12, target="clean", scale=1, conjugate=c)(z, step) for c in (False, True))
    close(conjugate, z.lerp(goal, min(1, eta / 10)), 0.01)
    assert (plain - goal).abs().max() > 0.01


def best_of_two(z, step):
    first, second = step.denoise(z), step.denoise(z + 0.1 * step.noise("second try"))
    better = step.discrepancy(second) < step.discrepancy(first)
    return torch.where(better.view(-1, 1, 1, 1, 1), second, first)


def test_a_method_with_noise_repeats_in_a_branch_and_in_a_batch():
    rollout = play(best_of_two, 3, seed=[5, 6])
    assert torch.equal(rollout.branch(2).step("a", best_of_two).latent, rollout.history[2].latent)
    close(rollout.latents[1], play(best_of_two, 3, seed=6).latents[0])
    assert (rollout.latents - play(None, 3, seed=[5, 6]).latents).abs().max() > 0.01


def test_a_step_tells_its_time_and_the_chunk_before():
    seen = []
    rollout = play(lambda z, step: seen.append(step) or step.denoise(z), 2)
    assert [(step.t, step.sigma) for step in seen] == WORLD.card.sampler.steps()
    assert torch.equal(seen[0].previous, rollout.history[0].latent)
    assert not torch.equal(seen[0].noise(), seen[1].noise())


def test_methods_that_differ_are_described_differently():
    def scaled(factor):
        return lambda z, step: factor * step.denoise(z)

    def shifted(z, step, by=0):
        return step.denoise(z) + by

    def methods():
        return [
            *(scaled(x) for x in (1, 2, torch.ones(1), torch.zeros(1))),
            *(partial(shifted, by=x) for x in (1, 2)),
            *(cw.Method("mine", f) for f in (scaled(3), best_of_two)),
            lambda z, step: z + 1,
            lambda z, step: z - 1,
            *(eval("lambda z, step: sum(S * z for _ in range(2))", {"S": s}) for s in (1, 2)),
        ]

    described = [json.dumps(describe_guidance(method)) for method in methods()]
    assert len(set(described)) == 12 and described == [json.dumps(describe_guidance(m)) for m in methods()]


@pytest.mark.parametrize("wrong", [lambda z, step: z[:, :1], lambda z, step: z[0], lambda z, step: None])
def test_guidance_that_returns_no_chunk_is_refused_and_nothing_is_committed(wrong):
    rollout = play(None, 2)
    with pytest.raises(cw.Refusal, match="must return a latent"):
        rollout.step("a", wrong)
    assert len(rollout) == 2


def test_chunks_of_one_frame_have_a_discrepancy():
    world = random_world(Sampler(chunk_frames=1, context_frames=3, sink_frames=1))
    assert play(cw.Guidance(), 2, world).history[1].discrepancy > 0


def test_two_threads_commit_what_they_record():
    rollout = play(None, 1)
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(rollout.step, "ab" * 6))
    again = play(None, 1)
    for chunk in rollout.history[1:]:
        assert torch.equal(again.step(chunk.prompts).latent, chunk.latent)


def test_a_world_that_was_loaded_in_inference_mode_can_be_guided(balls):
    with torch.inference_mode():
        rollout = cw.Rollout(cw.load_world("balls"), decode=False)
        inside = [rollout.step(RED, cw.Guidance()).latent for _ in range(2)]
    plain = cw.Rollout(balls, decode=False)
    assert all(torch.equal(x, plain.step(RED, cw.Guidance()).latent) for x in inside)


def test_the_discrepancy_jumps_at_a_disturbance(balls):
    rollout = cw.Rollout(balls, range(8), decode=False)
    for _ in range(3):
        rollout.step(RED)
    calm = rollout.branch(3).step(RED).discrepancy
    hit = rollout.step(RED, disturbance=cw.Disturbance("erase")).discrepancy
    assert all(after > 5 * before for before, after in zip(calm, hit, strict=True))


@pytest.mark.parametrize(
    "bad",
    [
        {"eta": -1},
        {"eta": float("nan")},
        {"k": 1.5},
        {"window": (3, 2)},
        {"window": (0, 2)},
        {"target": "x"},
        {"scale": float("inf")},
    ],
)
def test_bad_settings_are_refused(bad):
    with pytest.raises(cw.Refusal):
        cw.Guidance(**bad)


def test_the_halves_of_a_step_work_under_a_callers_inference_mode():
    rollout = play(None, 2)
    with torch.inference_mode():
        rollout.release()
        rollout.prepare("a")
        inside = rollout.denoise("a", cw.Guidance()).latent
    assert torch.equal(inside, rollout.step("a", cw.Guidance()).latent)

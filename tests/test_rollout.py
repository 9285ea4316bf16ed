import gc
import threading
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import cycleworld_core as cw
from cycleworld_core.evaluation.profiling.counting import Memory, Work
from cycleworld_core.models.schedule import Sampler
from cycleworld_core.sampling.overlap import deliver
from support import RED, close, random_world

SAMPLERS = {
    "sink": Sampler(),
    "moving sink": Sampler(global_sink=False),
    "only a sink": Sampler(context_frames=6),
    "no sink": Sampler(context_frames=9, sink_frames=0),
    "wide sink": Sampler(context_frames=12, sink_frames=6),
    "fresh": Sampler(context_frames=9, sink_frames=0, fresh_context=True),
}
WORLDS = {name: random_world(replace(sampler, timesteps=(1000.0, 625.0))) for name, sampler in SAMPLERS.items()}


def play(world, prompts, seed=0, guidance=None):
    rollout = cw.Rollout(world, seed, decode=False)
    for prompt in prompts:
        rollout.step(prompt, guidance)
    return rollout


@pytest.mark.parametrize("name", WORLDS)
@settings(max_examples=6)
@given(st.lists(st.tuples(*[st.sampled_from("aab")] * 2), min_size=6, max_size=9))
def test_batch_rows_do_not_affect_each_other_even_when_they_switch_apart(name, prompts):
    together = play(WORLDS[name], prompts, [3, 4]).latents
    for row, seed in enumerate([3, 4]):
        close(together[row], play(WORLDS[name], [pair[row] for pair in prompts], seed).latents[0])


@pytest.mark.parametrize("name", WORLDS)
@settings(max_examples=6)
@given(st.text("aab", min_size=7, max_size=9), st.integers(0, 6))
def test_a_branch_repeats_its_parent_and_leaves_it_alone(name, prompts, at):
    parent = play(WORLDS[name], prompts)
    before, branch = parent.latents, parent.branch(at)
    branch.denoise("a proposal that is thrown away")
    for prompt in prompts[at:]:
        branch.step(prompt)
    assert torch.equal(branch.latents, before)
    assert torch.equal(parent.step("a").latent, branch.step("a").latent)


def test_a_switch_encodes_the_context_with_the_new_prompt():
    world = WORLDS["sink"]
    switched = play(world, "ab")
    given_under_b = cw.Rollout(world, start=switched.history[0].latent, decode=False).step("b")
    close(switched.history[1].latent, given_under_b.latent)


def test_a_long_rollout_has_flat_work_and_memory_past_1024_frames():
    world = random_world(Sampler(timesteps=(1000.0,)))
    rollout, costs = cw.Rollout(world, monitor=False, decode=False), []
    for n in range(350):
        if n in (10, 349):
            gc.collect()
            with Work() as work, Memory() as memory:
                rollout.step("a")
            costs.append((work.flop, memory.peak))
        else:
            rollout.step("a")
    assert costs[0] == costs[1]
    assert rollout.latents.shape[1] == 1050 and rollout.latents.isfinite().all()
    assert all(chunk.frames.size == 0 for chunk in rollout.history)


def test_attention_depends_only_on_relative_time_however_late():
    network, x, t = WORLDS["sink"].generator, torch.randn(1, 3, 16, 4, 6), torch.tensor([500.0])
    text = network.read(torch.ones(1, 2, 8))
    close(network(x, t, text, start=300_000), network(x, t, text, start=0))


def test_a_blend_is_the_weighted_mean_of_embeddings():
    world = WORLDS["sink"]
    a, b = map(world.text_encoder.embed, "ab")
    close(play(world, [{"a": 3, "b": 1}]).latents, play(world, [0.75 * a + 0.25 * b]).latents)


def test_an_interrupted_step_loses_nothing():
    world = random_world()
    rollout, expected, calls = play(world, "aaaaa"), play(world, "aaaaab"), []

    def interrupt(*_):
        calls.append(1)
        if len(calls) == 1:
            raise KeyboardInterrupt

    world.generator.blocks[0].register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        rollout.step("b")
    assert torch.equal(rollout.step("b").latent, expected.history[-1].latent)


def test_the_documented_chunk(balls):
    rollout = cw.Rollout(balls, seed=0)
    first = rollout.step(RED)
    with torch.inference_mode():
        second = rollout.step("gravity pulls up", guidance=cw.Guidance(eta=10, k=1, window=(1, 4)))
    assert first.frames.shape == (12, 256, 256, 3) and first.frames.dtype == np.uint8
    assert first.discrepancy is None and isinstance(second.discrepancy, float)
    assert np.array_equal(list(rollout.replay())[1].frames, second.frames)
    assert "image/webp" in second._repr_html_()
    batch = cw.Rollout(balls, [0, 1], monitor=False)
    assert batch.step(RED).frames.shape == (2, 12, 256, 256, 3) and batch.step(RED).discrepancy is None


@pytest.mark.parametrize(
    "act, words",
    [
        (lambda w: cw.Rollout(w, -1), "seed"),
        (lambda w: cw.Rollout(w, 1.5), "seed"),
        (lambda w: cw.Rollout(w, []), "seed"),
        (lambda w: cw.Rollout(w).step(" "), "empty"),
        (lambda w: cw.Rollout(w).step(None), "text"),
        (lambda w: cw.Rollout(w).step({RED: float("nan")}), "weight"),
        (lambda w: cw.Rollout(w).step({RED: 0}), "weight"),
        (lambda w: cw.Rollout(w, [0, 1, 2]).step([RED, RED]), "one per seed"),
        (lambda w: cw.Rollout(w).step(torch.zeros(2, 7)), "embedding"),
        (lambda w: cw.Rollout(w).step(RED, cw.Guidance(window=(1, 5))), "4 denoising steps"),
        (lambda w: cw.Rollout(replace(w, corrector=None)).step(RED, cw.Guidance()), "train corrector"),
        (lambda w: cw.Rollout(w, start=torch.zeros(1, 2, 4, 12, 12)), "multiple of 3"),
        (lambda w: cw.Rollout(w, noise=torch.zeros(1, 4, 1, 3, 4, 12, 12)).step(RED), "step 5 of chunk 0"),
        (lambda w: cw.Rollout(w).branch(1), "at must"),
        (lambda w: cw.generate(w, RED), "Timeline"),
    ],
)
def test_bad_input_is_refused(balls, act, words):
    with pytest.raises(cw.Refusal, match=words):
        act(balls)


@pytest.fixture
def overlapping(monkeypatch):
    monkeypatch.setattr("cycleworld_core.sampling.overlap.OVERLAPPING", {"cpu"})


def test_a_chunk_is_delivered_while_the_next_is_made(balls, overlapping):
    timeline, rollout, received = cw.Timeline({0: RED}, 3), cw.Rollout(balls, decode=False), []
    made = [threading.Event() for _ in range(5)]

    def chunks():
        for chunk in cw.generate(balls, timeline, rollout=rollout):
            made[chunk.index].set()
            yield chunk
        made[-1].set()

    def receive(chunk):
        assert made[chunk.index + 1].wait(60) and len(rollout) <= chunk.index + 2
        received.append(chunk.frames)

    deliver(rollout, chunks(), receive)
    assert np.array_equal(received, [chunk.frames for chunk in cw.generate(balls, timeline)])


@pytest.mark.parametrize("failing", [1, 3])
def test_a_failed_delivery_stops_the_video(balls, overlapping, failing):
    rollout = cw.Rollout(balls, decode=False)
    with pytest.raises(ZeroDivisionError):
        deliver(
            rollout, cw.generate(balls, cw.Timeline({0: RED}, 3), rollout=rollout), lambda c: 1 / (c.index - failing)
        )
    assert len(rollout) == min(failing + 2, 4)

"""The training loop, and each stage on its own."""

import copy
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from torch.nn.utils.rnn import pad_sequence

import cycleworld_core as cw
from cycleworld_core.domains.balls.clips import BallClips
from cycleworld_core.domains.balls.codec import to_maps
from cycleworld_core.domains.balls.recipe import mirrored
from cycleworld_core.models.actions import ActionSpace
from cycleworld_core.models.corrector import Corrector
from cycleworld_core.models.local import LocalNetwork
from cycleworld_core.models.schedule import Sampler, sigma_at
from cycleworld_core.training.corrector import local_config
from cycleworld_core.training.data.clips import Clips
from cycleworld_core.training.data.prompts import embed
from cycleworld_core.training.finishing import stored_as
from cycleworld_core.training.folder import Compute, open_folder
from cycleworld_core.training.job import Job
from cycleworld_core.training.learner import Learner, Optimiser
from cycleworld_core.training.loop import fit_one
from cycleworld_core.training.muon import Muon
from cycleworld_core.training.stages import dmd, ode
from cycleworld_core.training.stages.ccl import ANCHORED, train_ccl
from cycleworld_core.training.stages.denoising import Denoising, Pairs, draw_sigma, pair_loss, train_denoiser
from cycleworld_core.training.stages.local import LocalFitting, train_local
from cycleworld_core.training.stages.self_forcing import SelfForcing, Supervision, window_loss
from cycleworld_core.training.stages.streams import Streams
from support import (
    REFERENCE,
    ROOT,
    SMALL,
    close,
    random_network,
    random_world,
    reference_config,
    reference_network,
    reference_tensors,
)


def fit_line(folder, steps, poison=None):
    torch.manual_seed(0)
    model = torch.nn.Linear(3, 1)

    def loss(step):
        return model(torch.randn(4, 3)).square().mean() * (float("nan") if step == poison else 1)

    fit_one(Job(folder, save_every=2), steps, Learner(model, Optimiser(ema=0.5)), loss)
    return model.weight


def test_a_loss_that_is_not_finite_stops_and_keeps_the_last_good_state(tmp_path):
    with pytest.raises(cw.Refusal, match=r"not finite at step 3.*of step 2"):
        fit_line(tmp_path / "a" / "stage", 6, poison=3)
    assert torch.equal(fit_line(tmp_path / "a" / "stage", 6), fit_line(tmp_path / "b" / "stage", 6))


@pytest.mark.parametrize("damage", [lambda b: b[: len(b) // 2], lambda b: b[:300] + bytes([b[300] ^ 1]) + b[301:]])
def test_a_damaged_checkpoint_is_named(tmp_path, damage):
    fit_line(tmp_path, 2)
    (tmp_path / "checkpoint.pt").write_bytes(damage((tmp_path / "checkpoint.pt").read_bytes()))
    with pytest.raises(cw.Refusal, match=r"checkpoint\.pt is damaged"):
        fit_line(tmp_path, 4)


@pytest.mark.parametrize("case", ["middle", "clamped"])
def test_distribution_matching_matches_the_reference(case):
    folder = REFERENCE / "dmd"
    config, (inputs, expected) = reference_config(folder), reference_tensors(folder)
    teacher, critic = reference_network(folder, config["teacher"]), reference_network(folder, config["critic"])
    text = pad_sequence([inputs["text.a"], inputs["text.b"]], batch_first=True)
    latents = inputs["latents"].requires_grad_()
    draws = config["cases"][case]
    first, second = (
        dmd.Noising.of(torch.tensor(draws[f"{who}_draws"]), inputs[f"{who}_noise"]) for who in ("generator", "critic")
    )
    loss = dmd.generator_loss(
        latents, dmd.Scorers(teacher, critic, inputs["text.negative"].expand(2, -1, -1), 3), text, first
    )
    loss.backward()
    close(loss, expected[f"{case}.generator_loss"])
    close(latents.grad * latents.numel(), expected[f"{case}.latents_grad"] * latents.numel())
    close(dmd.critic_loss(latents, critic, text, second), expected[f"{case}.critic_loss"])


def test_the_schedule_matches_the_reference():
    tables = load_file(REFERENCE / "dmd" / "schedule.safetensors")
    for shift in (5, 8):
        close(sigma_at(tables[f"shift{shift}.timesteps"], shift), tables[f"shift{shift}.sigmas"], 1e-6)


def gradients(tmp_path, cycle_weight, dmd_weight=1.0, recompute=False, lora_rank=0):
    """Of Eq. 6 on a second window, in which the cache rolls after a switch."""
    job, world = Job(tmp_path, recompute=recompute), random_world()
    generator, reverse = job.trainee(world.generator, lora_rank), job.frozen(world.corrector.network)
    world = replace(world, generator=generator, corrector=replace(world.corrector, network=reverse))
    streams = Streams(world, [("a",), ("b",)], batch=2, window_chunks=3, windows=2, seed=0)
    streams.advance(0, 2, gradient=False)
    window = streams.advance(0, 2, gradient=True, cycle=True)
    teacher, critic = random_network(3), random_network(4)
    config = SelfForcing(cycle_weight=cycle_weight, dmd_weight=dmd_weight)
    window_loss(window, dmd.Scorers(teacher, critic, 0 * window.text, 3), config)["loss"].backward()
    assert all(p.grad is None for network in (reverse, teacher, critic) for p in network.parameters())
    return torch.cat([p.grad.flatten() for p in generator.parameters() if p.requires_grad])


def test_the_cycle_gradient_reaches_g_through_r_and_vanishes_at_zero(tmp_path):
    cycle = gradients(tmp_path, 0.1, dmd_weight=0)
    assert (cycle != 0).float().mean() > 0.99 and not gradients(tmp_path, 0, dmd_weight=0).any()
    torch.testing.assert_close(gradients(tmp_path, 0.1), gradients(tmp_path, 0) + cycle)


def test_with_a_fresh_context_the_cycle_gradient_agrees_with_finite_differences(tmp_path):
    """The keys and values of the context come from the same weights, and so must be part of it."""
    world = random_world(Sampler(context_frames=6, sink_frames=0, fresh_context=True))
    first = Streams(world, [("a",)], 2, 1, 2, seed=0)
    first.advance(0, 1, gradient=False)
    world = replace(world, generator=Job(tmp_path).trainee(world.generator))
    weight = world.generator.blocks[0].attn1.to_v.weight

    def cycle():
        (streams := Streams(world, [("a",)], 2, 1, 2, seed=0)).restore(first.state())
        return streams.advance(0, 1, gradient=True, cycle=True).cycle

    (gradient,) = torch.autograd.grad(cycle(), weight)
    values, start = [], weight.data
    for h in (0.05, -0.05):
        weight.data = start + h * gradient / gradient.norm()
        values.append(cycle().item())
    assert (values[0] - values[1]) / 0.1 == pytest.approx(gradient.norm().item(), rel=0.02)


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_gradient_checkpointing_gives_equal_gradients(tmp_path, lora_rank):
    plain = gradients(tmp_path, 0.1, lora_rank=lora_rank)
    assert plain.any()
    torch.testing.assert_close(gradients(tmp_path, 0.1, recompute=True, lora_rank=lora_rank), plain)


def test_denoising_learns_and_a_mirrored_generator_is_a_corrector(tmp_path, balls):
    job, clips, config = (
        Job(tmp_path),
        BallClips(scenes=64, chunks=8),
        Denoising(60, batch=16, optimiser=Optimiser(lr=1e-2)),
    )

    def held_out(network, reverse=False):
        torch.manual_seed(1)
        return pair_loss(job, network, clips, replace(config, batch=128), reverse)(10_000).item()

    torch.manual_seed(0)
    start = type(balls.generator)(replace(balls.generator.config, num_layers=1, ffn_dim=64))
    assert held_out(train_denoiser(job, start, clips, config)) < 0.7 * held_out(start)
    assert held_out(mirrored(balls.generator), reverse=True) < 0.5 * held_out(balls.generator, reverse=True)


def test_ode_pairs_follow_a_teacher_whose_answer_is_known(tmp_path):
    class Gaussian(type(random_network(0))):
        """The exact denoiser of data with a standard deviation of 2, whose flow only rescales."""

        def denoise(self, x, t, sigma, text):
            return x * 4 * (1 - sigma) / (4 * (1 - sigma) ** 2 + sigma**2)

    world = random_world()
    supervision = Supervision([("a",)], window_chunks=2, teacher=Gaussian(world.generator.config))
    pairs = ode.trajectories(Job(tmp_path), world, supervision, ode.OdeSampling(2, batch=2, solver_steps=600))
    states, _ = pairs.get(1)
    for state, sigma in zip(states.float(), [*pairs.sigmas, 0], strict=True):
        close(state, states[0].float() * (4 * (1 - sigma) ** 2 + sigma**2) ** 0.5, 0.06)


@pytest.mark.parametrize("t", [1000.0, 625.0])
def test_ode_regression_sees_what_a_rollout_sees(t):
    world = random_world(Sampler(timesteps=(t,)))
    noise = torch.randn(3, 1, 1, *world.chunk_shape)
    rollout = cw.Rollout(world, noise=noise, decode=False)
    for _ in range(3):
        rollout.step("a")
    noisy, text = torch.cat(list(noise[:, 0]), 1), embed(world, ["a"])
    assert (
        ode.ode_loss(world.generator, world.card.sampler, noisy, torch.tensor([t / 1000]), text, rollout.latents)
        < 1e-10
    )


def test_causvids_data_is_read(tmp_path):
    import lmdb

    world = random_world()
    states = torch.randn(2, 4, 6, *world.chunk_shape[1:]).half()
    with lmdb.open(str(tmp_path)) as store, store.begin(write=True) as writer:
        writer.put(b"latents_shape", " ".join(map(str, states.shape)).encode())
        for i, prompt in enumerate(["a", "é"]):
            writer.put(f"latents_{i}_data".encode(), states[i].numpy().tobytes())
            writer.put(f"prompts_{i}_data".encode(), prompt.encode())
    pairs = ode.read_causvid(tmp_path, world)
    torch.testing.assert_close(pairs.get(1), (states[1], world.text_encoder.embed("é")))


def test_a_checkpoint_of_format_1_resumes(tmp_path):
    (tmp_path / "stage").mkdir()
    shutil.copy(ROOT / "tests" / "stored" / "checkpoint-1.pt", tmp_path / "stage" / "checkpoint.pt")
    close(fit_line(tmp_path / "stage", 6, poison=0), fit_line(tmp_path / "new" / "stage", 6), 1e-5)


def test_a_teacher_is_told_the_right_balls_or_none():
    torch.manual_seed(0)
    clips = BallClips(scenes=32, chunks=8).clips(0, 64, 2, steady=True)
    named, shown = clips.text[:, 0, 1:].any(-1), to_maps(clips.latents[:, 0]).amax((1, 3, 4)) > 1
    told = named.any(1)
    assert 16 < told.sum() < 48 and torch.equal(named[told], shown[told])


@pytest.mark.parametrize("lora_rank", [0, 2])
@pytest.mark.parametrize("muon", [False, True])
def test_each_optimiser_moves_every_weight_that_is_trained(tmp_path, lora_rank, muon):
    learner = Learner(Job(tmp_path).trainee(random_network(0), lora_rank), Optimiser(muon=muon))
    before = [p.detach().clone() for p in learner.parameters]
    learner.learn(lambda slot: sum(p.sum() for p in learner.parameters), 0.5)
    assert before and not any(map(torch.equal, before, learner.parameters))


def test_muon_takes_the_steps_of_torchs():
    torch.manual_seed(0)
    start = [torch.randn(shape) for shape in ((8, 24), (24, 8), (8, 24))]
    ours, theirs = copy.deepcopy(start), copy.deepcopy(start)
    optimisers = Muon(ours, 0.1, 0.3), torch.optim.Muon(theirs, 0.1, 0.3, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        for a, b in zip(ours, theirs, strict=True):
            a.grad = b.grad = torch.randn_like(a)
        for optimiser in optimisers:
            optimiser.step()
    for before, a, b in zip(start, ours, theirs, strict=True):
        assert (a - b).norm() < 0.03 * (b - before).norm()  # Theirs rounds to bfloat16.


def test_the_fields_of_the_denoising_loss_act(tmp_path):
    sigma = draw_sigma(torch.zeros(1000), Pairs(noise_range=(0.25, 0.5), noise_shift=3, pure_noise_share=0))
    assert 0.5 <= sigma.min() < 0.51 and 0.74 < sigma.max() <= 0.75

    def loss(**settings):
        torch.manual_seed(0)
        return pair_loss(Job(tmp_path), world.generator, Drifting(world), Pairs(batch=2, openings=2, **settings))(0)

    world = world_with_actions()
    assert loss(huber=1000, opening_weight=0) == pytest.approx(1000, rel=1e-4)
    assert loss(huber=1000, opening_weight=2) == pytest.approx(3000, rel=1e-4)


def world_with_actions():
    """One action for each of a chunk's 12 pictures."""
    world = random_world()
    card = replace(world.card, actions=ActionSpace((0.0,), (0.1,)))
    return replace(world, card=card, generator=random_network(1, replace(SMALL, text_dim=SMALL.text_dim + 12)))


class Drifting:
    """Each picture adds its action to the latents."""

    def __init__(self, world):
        self.world = world

    def actions(self, batch, chunks):
        return 0.1 * torch.randn(batch, chunks, 12, 1)

    def clips(self, step, batch, chunks, steady=False):
        actions, text = self.actions(batch, chunks), embed(self.world, ["a"] * batch)
        moved = actions.flatten(1).cumsum(1)[:, 3::4].view(batch, chunks, 3, 1, 1, 1)
        texts = [self.world.card.actions.embed(text, each) for each in actions.unbind(1)]
        return Clips(torch.randn(batch, 1, 1, *self.world.chunk_shape[1:]) + moved, torch.stack(texts, 1))

    def openings(self, step, batch):
        return self.clips(step, batch, 1)


def test_a_local_corrector_learns_from_the_new_chunks_actions(tmp_path):
    world = world_with_actions()
    torch.manual_seed(0)
    start, source = LocalNetwork(replace(local_config(world), width=4, depth=1, kernel=1)), Drifting(world)
    config = LocalFitting(200, batch=4, optimiser=replace(LocalFitting(0).optimiser, lr=0.02))
    network = train_local(Job(tmp_path, precision="bfloat16"), start, source, config)
    clips = source.clips(0, 64, 2)
    (previous, x), text = clips.latents.unbind(1), clips.text[:, 1]
    before, after = ((each(x, text) - previous[:, -1:]).square().mean() for each in (start, network))
    assert after < 0.1 * before


@pytest.mark.parametrize("true_start", [False, True])
def test_rollouts_with_actions_go_on_from_a_checkpoint(true_start):
    world = world_with_actions()
    unbroken, resumed = (Streams(world, [("a",), ("b",)], 2, 2, 2, 0, Drifting(world), true_start) for _ in range(2))
    first = unbroken.advance(0, 1, gradient=False)
    resumed.restore(unbroken.state())
    assert torch.equal(unbroken.advance(0, 1, False).latents, resumed.advance(0, 1, False).latents)
    latents = unbroken.videos[0].rollout.latents
    assert latents.shape[1] == 12 + 3 * true_start and torch.equal(latents[:, :6], first.latents) != true_start
    if true_start:  # A true chunk moves all its numbers alike.
        assert (latents[0, 1] - latents[0, 0]).std() < 1e-6


def test_ccl_through_a_local_corrector_lowers_its_discrepancy(tmp_path):
    world = world_with_actions()
    world, source = replace(world, corrector=Corrector.of(LocalNetwork(local_config(world)))), Drifting(world)
    config = replace(ANCHORED, steps=8, batch=2, windows=1, cycle_scale=100, anchor=Pairs(batch=2), true_start=True)
    config = replace(config, lora_rank=0, optimiser=Optimiser(lr=3e-3, muon=False))
    with open_folder(tmp_path, "a test", Compute(precision="float32")) as folder:
        folder.sample = lambda *_: None  # This world cannot decode.
        tuned, variants = train_ccl(folder, world, config, Supervision([("a",)], source, window_chunks=1))

    def discrepancy(generator):
        streams = Streams(replace(world, generator=generator), [("a",)], 8, 1, 1, 99, source, true_start=True)
        return streams.advance(0, 4, gradient=False, cycle=True).cycle

    assert discrepancy(tuned.generator) < min(map(discrepancy, variants.values())) and len(variants) == 2


def test_a_frozen_network_takes_no_memory_and_a_trainee_leaves_its_start_alone(tmp_path):
    start = random_network(0)
    weights = copy.deepcopy(start.state_dict())
    assert Job(tmp_path).frozen(start).proj_out.weight.data_ptr() == start.proj_out.weight.data_ptr()
    Job(tmp_path).frozen(start).half()
    learner = Learner(Job(tmp_path).trainee(start), Optimiser())
    learner.learn(lambda slot: sum(p.sum() for p in learner.parameters), 0.5)
    torch.testing.assert_close(start.state_dict(), weights, atol=0, rtol=0)


def test_a_small_adapter_survives_its_merge_into_bfloat16(tmp_path):
    job, start = Job(tmp_path), random_network(0).bfloat16()
    trainee = job.trainee(start, lora_rank=2)
    layer, weight = trainee.blocks[0].attn1.to_q, start.blocks[0].attn1.to_q.weight.float()
    with torch.no_grad():
        a, b = layer.lora_A["default"].weight, layer.lora_B["default"].weight.normal_()
        update = b.mul_(1e-3 * weight.norm() / (b @ a).norm()) @ a
    merged = job.result(trainee, start)
    close(merged.blocks[0].attn1.to_q.weight, weight + update, 1e-7)
    stored = stored_as(merged, torch.bfloat16)
    kept = stored.blocks[0].attn1.to_q.weight.float() - weight
    assert (kept * update).sum() / update.square().sum() == pytest.approx(1, abs=0.2)
    assert torch.equal(stored.proj_out.weight, start.proj_out.weight)

import json
import shutil
import subprocess
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from torch.nn.utils.rnn import pad_sequence

import cycleworld_core as cw
from cycleworld_core.domains.balls.clips import BallClips
from cycleworld_core.domains.balls.codec import to_maps
from cycleworld_core.models.schedule import Sampler, sigma_at
from cycleworld_core.training import sweep
from cycleworld_core.training.job import Job
from cycleworld_core.training.learner import Learner, Optimiser
from cycleworld_core.training.loop import fit_one
from cycleworld_core.training.pipeline import mirrored
from cycleworld_core.training.recipes import TINY
from cycleworld_core.training.stages import dmd, ode
from cycleworld_core.training.stages.denoising import Denoising, pair_loss, train_denoiser
from cycleworld_core.training.stages.self_forcing import SelfForcing, window_loss
from cycleworld_core.training.stages.streams import Streams
from cycleworld_core.training.stages.teacher import Faculty
from cycleworld_core.worlds.parts import WEIGHTS
from cycleworld_core.worlds.saving import building
from support import (
    COMMAND,
    ENVIRONMENT,
    RED,
    REFERENCE,
    ROOT,
    TWO_PROCESSES,
    close,
    random_network,
    random_world,
    reference_config,
    reference_network,
    reference_tensors,
    wait_until,
)

STAGES = (
    "codec",
    "generator",
    "corrector",
    "teacher",
    "ode_forward",
    "ode_reverse",
    "dmd_forward",
    "dmd_reverse",
    "ccl",
    "baseline",
)


def results(folder):
    return {stage: load_file(folder / stage / "result" / WEIGHTS) for stage in STAGES}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return TINY.train(tmp_path_factory.mktemp("tiny")).parent


def test_the_tiny_recipe_runs_every_stage_into_a_world(tiny):
    stages = results(tiny)
    for a, b in [
        ("generator", "teacher"),
        ("generator", "ode_forward"),
        ("ode_forward", "dmd_forward"),
        ("ode_reverse", "dmd_reverse"),
        ("dmd_forward", "baseline"),
        ("baseline", "ccl"),
    ]:
        assert any(not torch.equal(x, stages[b][key]) for key, x in stages[a].items()), (a, b)
    assert (tiny / "ccl" / "sample.mp4").exists() and any((tiny / "ccl").glob("events.*"))
    for variant in ("ccl", "baseline"):
        world = cw.load_world(tiny / "world", variant=variant)
        assert list(cw.generate(world, cw.Timeline({0: RED}, 1.5), guidance=cw.Guidance()))[1].discrepancy > 0
    adapted = cw.load_world(tiny / "world", variant="baseline", lora=tiny / "ccl" / "adapter")
    assert adapted.corrector.pairing.scales and adapted.corrector.pairing.default is None


def test_a_killed_run_ends_with_the_same_weights(tiny, tmp_path, cli):
    command = [*COMMAND, "train", "tiny", "--out", tmp_path]
    with subprocess.Popen(command, env=ENVIRONMENT, stderr=subprocess.DEVNULL) as process:
        wait_until((tmp_path / "generator" / "checkpoint.pt").exists)
        process.kill()
    assert not (tmp_path / "world").exists()
    assert str(tmp_path / "world") in cli("train", "tiny", "--out", tmp_path)
    torch.testing.assert_close(results(tmp_path), results(tiny), atol=0, rtol=0)


def test_every_stage_resumes_exactly(tiny, tmp_path, monkeypatch):
    from cycleworld_core.training import loop

    save, stops = loop._save, 0

    def save_and_stop(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(loop, "_save", save_and_stop)
    while not (tmp_path / "world").exists():
        try:
            TINY.train(tmp_path)
        except KeyboardInterrupt:
            stops += 1
    assert stops > 2 * len(STAGES)
    torch.testing.assert_close(results(tmp_path), results(tiny), atol=0, rtol=0)


def test_two_processes_agree_with_one(tmp_path):
    stages = [stage for stage in STAGES if stage != "baseline"]
    critics = ("dmd_forward", "dmd_reverse", "ccl")
    # Muon orthogonalises in bfloat16, which magnifies the last digit of a gradient.
    plain = [f"--{stage}.optimiser.no-muon" for stage in stages]
    twice = [f"--{s}.optimiser.accumulate=2" for s in stages] + [
        f"--{s}.critic-optimiser.accumulate=2" for s in critics
    ]
    for command, name, options in ((TWO_PROCESSES, "two", plain), (COMMAND, "one", plain + twice)):
        done = subprocess.run(
            [*command, "train", "tiny", "--out", tmp_path / name, *options],
            env=ENVIRONMENT,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert done.returncode == 0, done.stderr[-3000:]
    one, two = results(tmp_path / "one"), results(tmp_path / "two")
    torch.testing.assert_close(two, one, atol=3e-4, rtol=0)
    adapters = [load_file(tmp_path / name / "ccl" / "adapter" / "adapter_model.safetensors") for name in ("one", "two")]
    a, b = (torch.cat([x.flatten() for key, x in sorted(each.items()) if "lora_B" in key]) for each in adapters)
    assert (a - b).norm() < 0.05 * a.norm()


def test_a_changed_recipe_a_foreign_folder_and_bad_options_are_named(tiny, tmp_path, cli):
    cli("train", "tiny", "--out", tiny, "--generator.steps", 7, refused="generator.steps was 6 and is now 7")
    (tmp_path / "thesis.txt").touch()
    cli("train", "tiny", "--out", tmp_path, refused="other files")
    cli("train", "tiny", refused="--out")
    cli("train", "tiny", "--out", tiny, "--speed", 9, refused="--speed")
    cli("train", "tiny", "--out", tiny, "--generator.batch", 0, refused="batch")
    cli("train", "paper", "--out", tmp_path / "new", refused="--data")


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
    teacher, critic, text = random_network(3), random_network(4), ode.embed(world, window.prompts)
    config = SelfForcing(cycle_weight=cycle_weight, dmd_weight=dmd_weight)
    window_loss(window, dmd.Scorers(teacher, critic, 0 * text, 3), text, dmd.Noising.random(window.latents), config)[
        "loss"
    ].backward()
    assert all(p.grad is None for network in (reverse, teacher, critic) for p in network.parameters())
    return torch.cat([p.grad.flatten() for p in generator.parameters() if p.requires_grad])


def test_the_cycle_gradient_reaches_g_through_r_and_vanishes_at_zero(tmp_path):
    cycle = gradients(tmp_path, 0.1, dmd_weight=0)
    assert (cycle != 0).float().mean() > 0.99 and not gradients(tmp_path, 0, dmd_weight=0).any()
    torch.testing.assert_close(gradients(tmp_path, 0.1), gradients(tmp_path, 0) + cycle)


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_gradient_checkpointing_gives_equal_gradients(tmp_path, lora_rank):
    plain = gradients(tmp_path, 0.1, lora_rank=lora_rank)
    assert plain.any()
    torch.testing.assert_close(gradients(tmp_path, 0.1, recompute=True, lora_rank=lora_rank), plain)


def test_ccl_leaves_r_alone_unless_asked_to_alternate(tiny, tmp_path):
    def shipped(folder):
        return load_file(folder / "world" / "corrector" / WEIGHTS)

    torch.testing.assert_close(shipped(tiny), {k: x.half() for k, x in results(tiny)["dmd_reverse"].items()})
    ccl = replace(TINY.ccl, alternate=True, anchor_weight=1.0, anchor=Denoising(0, batch=2))
    replace(TINY, ccl=ccl, compute=replace(TINY.compute, precision="bfloat16", recompute=True)).train(tmp_path)
    assert not torch.equal(
        shipped(tmp_path)["proj_out.weight"], results(tmp_path)["dmd_reverse"]["proj_out.weight"].half()
    )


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
    faculty = Faculty(Gaussian(world.generator.config), world.generator, [("a",)], window_chunks=2)
    pairs = ode.trajectories(Job(tmp_path), world, faculty, ode.OdeSampling(2, batch=2, solver_steps=600))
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
    noisy, text = torch.cat(list(noise[:, 0]), 1), ode.embed(world, ["a"])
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


@pytest.mark.parametrize("kind", ["light", "full"])
def test_a_corrector_is_fitted_for_a_generator_and_refused_by_a_stranger(cli, tmp_path, tiny, kind, caplog):
    said = cli(
        "train",
        "corrector",
        "--world",
        "balls",
        "--kind",
        kind,
        "--videos",
        20,
        "--steps",
        3,
        "--batch",
        4,
        "--out",
        tmp_path,
    )
    assert f"--corrector {tmp_path / 'corrector'}" in said
    assert "min to fit" in caplog.text and "repeating the nearest frame" in caplog.text
    (pairing,) = json.loads((tmp_path / "corrector" / "corrector.json").read_text())["pairings"].values()
    assert pairing["default"] is None  # Three steps teach nothing.
    world = cw.load_world("balls", corrector=tmp_path / "corrector")
    assert list(cw.generate(world, cw.Timeline({0: RED}, 1.5), guidance=cw.Guidance()))[1].discrepancy > 0
    with pytest.raises(cw.Refusal, match="another codec"):
        cw.load_world(tiny / "world", corrector=tmp_path / "corrector")


def test_a_checkpoint_of_format_1_resumes(tmp_path):
    (tmp_path / "stage").mkdir()
    shutil.copy(ROOT / "tests" / "stored" / "checkpoint-1.pt", tmp_path / "stage" / "checkpoint.pt")
    close(fit_line(tmp_path / "stage", 6, poison=0), fit_line(tmp_path / "new" / "stage", 6), 1e-5)


def test_without_a_generator_stage_the_students_start_from_the_teacher(tmp_path):
    still = ode.OdeRegression(1, batch=2, optimiser=Optimiser(lr=1e-12))
    skipped = {"generator": Denoising(0), "corrector": Denoising(0), "ode_forward": still, "ode_reverse": still}
    skipped |= dict.fromkeys(("dmd_forward", "dmd_reverse", "ccl"), SelfForcing())
    world = cw.load_world(replace(TINY, **skipped).train(tmp_path))
    teacher = load_file(next((tmp_path / "teacher" / "result").glob("*.safetensors")))
    for student in (world.generator, world.corrector.network):
        torch.testing.assert_close(student.state_dict(), teacher, atol=2e-3, rtol=1e-3)
    assert world.card.sampler.opening_timesteps is None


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


@pytest.mark.parametrize(
    "options, words",
    [
        ("balls --ccl.dmd-weight 1", "need a teacher"),
        ("tiny --ode-pairs.pairs 0", "ode_pairs.pairs"),
        ("tiny --window-chunks 0", "window_chunks"),
        ("tiny --sweep 0.2 --ccl.steps 0", "sweep needs"),
        ("tiny --sweep 0.2 --ccl.alternate", "one corrector"),
        ("distilled --ode-reverse.steps 0 --dmd-reverse.steps 0", "needs a corrector"),
        ("tiny --data {}", "knows none of the words"),
    ],
)
def test_what_a_late_stage_cannot_use_is_refused_before_the_first(cli, tmp_path, options, words):
    (tmp_path / "prompts.txt").write_text("a cat surfing\n")
    arguments = [word.format(tmp_path / "prompts.txt") for word in options.split()]
    cli("train", *arguments, "--out", tmp_path / "out", refused=words)
    assert not (tmp_path / "out" / "codec").exists()


def test_a_folder_serves_one_kind_of_training(tiny, cli):
    cli("train", "corrector", "--world", tiny / "world", "--out", tiny, refused="for training a world of balls")
    with pytest.raises(cw.Refusal, match="not a tuned world"):
        replace(sweep.TUNING, world="balls").train(tiny)


def test_arms_with_the_same_lambda_end_with_the_same_weights(tmp_path):
    skipped = dict.fromkeys(("ode_forward", "ode_reverse"), ode.OdeRegression())
    replace(TINY, sweep=(0.1,), dmd_forward=SelfForcing(), dmd_reverse=SelfForcing(), **skipped).train(tmp_path)
    ccl, twin, baseline = (
        load_file(tmp_path / name / "adapter" / "adapter_model.safetensors") for name in ("ccl", "ccl-0.1", "baseline")
    )
    assert all(torch.equal(ccl[key], twin[key]) for key in ccl)
    assert not all(torch.equal(ccl[key], baseline[key]) for key in ccl)


def test_a_result_survives_when_its_folder_cannot_be_replaced(tmp_path, monkeypatch):
    (tmp_path / "world").mkdir()
    (tmp_path / "world" / "weights").touch()

    def in_use(*_):
        raise PermissionError

    monkeypatch.setattr(type(tmp_path), "rename", in_use)
    with pytest.raises(PermissionError), building(tmp_path / "world"):
        pass
    assert (tmp_path / "world" / "weights").exists()

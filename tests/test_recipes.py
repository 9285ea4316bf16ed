"""Whole recipes, their folders and their options."""

import json
import math
import shutil
import subprocess
import sys
from contextlib import suppress
from dataclasses import fields, is_dataclass, replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import cycleworld_core as cw
from cycleworld_app.cli.parser import RECIPES as NAMES
from cycleworld_app.cli.parser import build_parser
from cycleworld_core.evaluation.trials import Protocol
from cycleworld_core.models.corrector import Corrector, Pairing
from cycleworld_core.models.local import LocalNetwork
from cycleworld_core.training import loop
from cycleworld_core.training.corrector import local_config
from cycleworld_core.training.finishing import finish
from cycleworld_core.training.folder import Compute, open_folder
from cycleworld_core.training.learner import Optimiser
from cycleworld_core.training.pipeline import PaperRecipe
from cycleworld_core.training.plan import Network
from cycleworld_core.training.recipes import PENDULUM, RECIPES, TINY
from cycleworld_core.training.stages import ode
from cycleworld_core.training.stages.denoising import Denoising
from cycleworld_core.training.stages.self_forcing import SelfForcing
from cycleworld_core.training.sweep import sweep_lambda
from cycleworld_core.worlds.parts import WEIGHTS
from support import (
    COMMAND,
    ENVIRONMENT,
    RED,
    ROOT,
    TWO_PROCESSES,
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
CHAIN = (  # a stage, and one that starts from its result
    ("generator", "teacher"),
    ("generator", "ode_forward"),
    ("corrector", "ode_reverse"),
    ("ode_forward", "dmd_forward"),
    ("ode_reverse", "dmd_reverse"),
    ("dmd_forward", "ccl"),
    ("dmd_forward", "baseline"),
)
STORED = ROOT / "tests" / "stored"


def results(folder):
    return {stage: load_file(folder / stage / "result" / WEIGHTS) for stage in STAGES}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return TINY.train(tmp_path_factory.mktemp("tiny")).parent


def test_the_tiny_recipe_runs_every_stage_into_a_world(tiny):
    stages = results(tiny)
    for a, b in [*CHAIN, ("baseline", "ccl")]:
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


def test_two_processes_agree_with_one(tiny, tmp_path, cli):
    stages = [stage for stage in STAGES if stage != "baseline"]
    twice = [f"--{stage}.optimiser.accumulate=2" for stage in stages]
    twice += [f"--{stage}.critic-optimiser.accumulate=2" for stage in ("dmd_forward", "dmd_reverse", "ccl")]
    command = [*TWO_PROCESSES, "train", "tiny", "--out", tmp_path / "two"]
    done = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-3000:]
    cli("train", "tiny", "--out", tmp_path / "one", *twice)

    def distance(a, b):
        return torch.cat([(a[key] - b[key]).flatten() for key in a]).norm().item()

    # The yardstick is what the second process's batches change, and each stage's own update.
    one, two, half = results(tmp_path / "one"), results(tmp_path / "two"), results(tiny)
    for stage in STAGES:
        assert distance(two[stage], one[stage]) < 0.01 * distance(half[stage], one[stage]), stage
    for start, stage in CHAIN:
        updates = [{key: x - run[start][key] for key, x in run[stage].items()} for run in (one, two)]
        assert distance(*updates) < 0.05 * distance(one[stage], one[start]), stage


def test_a_changed_recipe_a_foreign_folder_and_bad_options_are_named(tiny, tmp_path, cli):
    cli("train", "tiny", "--out", tiny, "--generator.steps", 7, refused="generator.steps was 6 and is now 7")
    (tmp_path / "thesis.txt").touch()
    cli("train", "tiny", "--out", tmp_path, refused="other files")
    cli("train", "tiny", refused="--out")
    cli("train", "paper", "--out", tmp_path / "new", refused="--data")


def test_ccl_leaves_r_alone_unless_asked_to_alternate(tiny, tmp_path):
    def shipped(folder):
        return load_file(folder / "world" / "corrector" / WEIGHTS)

    torch.testing.assert_close(shipped(tiny), {k: x.half() for k, x in results(tiny)["dmd_reverse"].items()})
    ccl = replace(TINY.ccl, alternate=True, anchor_weight=1.0, anchor=Denoising(0, batch=2))
    replace(TINY, ccl=ccl, compute=replace(TINY.compute, precision="bfloat16", recompute=True)).train(tmp_path)
    assert not torch.equal(
        shipped(tmp_path)["proj_out.weight"], results(tmp_path)["dmd_reverse"]["proj_out.weight"].half()
    )


def test_without_a_generator_stage_the_students_start_from_the_teacher(tmp_path):
    still = ode.OdeRegression(1, batch=2, optimiser=Optimiser(lr=1e-12))
    skipped = {"generator": Denoising(0), "corrector": Denoising(0), "ode_forward": still, "ode_reverse": still}
    skipped |= dict.fromkeys(("dmd_forward", "dmd_reverse", "ccl"), SelfForcing())
    world = cw.load_world(replace(TINY, **skipped).train(tmp_path))
    teacher = load_file(next((tmp_path / "teacher" / "result").glob("*.safetensors")))
    for student in (world.generator, world.corrector.network):
        torch.testing.assert_close(student.state_dict(), teacher, atol=2e-3, rtol=1e-3)
    assert world.card.sampler.opening_timesteps is None


@pytest.mark.parametrize(
    "options, words",
    [
        ("balls --ccl.dmd-weight 1 --compute.no-compile", "needs a teacher"),
        ("tiny --ode-pairs.pairs 0", "ode_pairs.pairs"),
        ("tiny --window-chunks 0", "window_chunks"),
        ("tiny --sweep 0.2 --ccl.steps 0", "sweep needs"),
        ("tiny --sweep 0.2 --ccl.alternate", "one corrector"),
        ("distilled --ode-reverse.steps 0 --dmd-reverse.steps 0", "needs a corrector"),
        ("tiny --data {}", "cat"),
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
        replace(RECIPES["paper"], world="balls", wan_teacher=None).train(tiny)


def test_arms_with_the_same_lambda_end_with_the_same_weights(tmp_path):
    skipped = dict.fromkeys(("ode_forward", "ode_reverse"), ode.OdeRegression())
    replace(TINY, sweep=(0.1,), dmd_forward=SelfForcing(), dmd_reverse=SelfForcing(), **skipped).train(tmp_path)
    ccl, twin, baseline = (
        load_file(tmp_path / name / "adapter" / "adapter_model.safetensors") for name in ("ccl", "ccl-0.1", "baseline")
    )
    assert all(torch.equal(ccl[key], twin[key]) for key in ccl)
    assert not all(torch.equal(ccl[key], baseline[key]) for key in ccl)
    with pytest.raises(cw.Refusal, match=r"ode_forward\.steps was 0"):
        replace(TINY, dmd_forward=SelfForcing(), dmd_reverse=SelfForcing()).train(tmp_path)


def files(folder):
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in folder.rglob("*") if path.is_file()}


def test_a_finished_training_changes_nothing_and_a_changed_one_keeps_the_users_files(tiny, tmp_path, cli):
    out = shutil.copytree(tiny, tmp_path / "out")
    for name in ("README.md", ".git/HEAD"):
        (out / "world" / name).parent.mkdir(exist_ok=True)
        (out / "world" / name).write_text("mine")
    before = files(out)
    TINY.train(out)
    assert files(out) == before

    (out / "finished.json").unlink()  # Release 0.1.0 kept no such record.
    TINY.train(out)
    assert files(out / "world").items() <= before.items()

    cli("train", "tiny", "--out", out, "--default-variant", "untuned", "--default-guidance.eta", 3)
    assert cw.load_world(out).variant == "untuned" and cw.default_guidance(cw.load_world(out)) == cw.Guidance(3)
    assert [(out / "world" / name).read_text() for name in ("README.md", ".git/HEAD")] == ["mine", "mine"]


def test_finishing_resumes_and_stores_each_corrector_in_its_precision(tiny, tmp_path, monkeypatch):
    world, paired = cw.load_world(tiny / "world"), []
    variants = {"other": cw.load_world(tiny / "world", variant="untuned").generator}
    local = replace(world, corrector=Corrector.of(LocalNetwork(replace(local_config(world), width=2))))

    def pair_once_and_stop(world, corrector, protocol, target):
        if len(paired) == stops + 1:
            raise KeyboardInterrupt
        paired.append((world.variant, corrector.kind))
        return Pairing({"clean": len(paired)})

    monkeypatch.setattr("cycleworld_core.evaluation.tuning.pair", pair_once_and_stop)
    for stops in range(4):  # noqa: B007
        with suppress(KeyboardInterrupt), open_folder(tmp_path, "a test", Compute()) as folder:
            finish(folder, local, TINY.tuning, variants, {"paper": world.corrector})
    assert len(set(paired)) == len(paired) == 4
    for number, (variant, kind) in enumerate(paired, 1):
        assert cw.load_world(tmp_path, variant=variant, corrector=kind).corrector.pairing.scales == {"clean": number}
    for part, dtype in ("corrector", torch.float32), ("corrector-paper", torch.float16):
        assert {x.dtype for x in load_file(tmp_path / "world" / part / WEIGHTS).values()} == {dtype}


def test_a_training_that_release_0_1_0_began_resumes(tmp_path):
    out = shutil.copytree(STORED / "training-1", tmp_path / "out")
    reached = torch.load(out / "corrector" / "checkpoint.pt")["learners"]["model"]["parameters"]
    recipe = replace(TINY, network=Network(12, 2, 16, 1))
    with pytest.raises(cw.Refusal, match=r"generator\.huber was 0\.05"):
        replace(recipe, generator=replace(TINY.generator, huber=0.1)).train(out)
    world = cw.load_world(recipe.train(out))
    names = [name for name, _ in world.corrector.network.named_parameters()]
    theirs = load_file(STORED / "training-1-corrector-unbroken.safetensors")
    ours, theirs = (torch.cat([run[name].flatten() for name in names]) for run in (results(out)["corrector"], theirs))
    assert (ours - theirs).norm() < 0.05 * (torch.cat([x.flatten() for x in reached]) - theirs).norm()


def test_a_pendulum_that_release_0_1_0_began_resumes_and_sweeps_lambda(tmp_path, monkeypatch):
    out = shutil.copytree(STORED / "training-1-pendulum", tmp_path / "out")
    short = {stage: replace(getattr(PENDULUM, stage), steps=4) for stage in ("generator", "corrector")}
    recipe = replace(PENDULUM, network=Network(12, 2, 16, 1), **short, tuning=TINY.tuning, compute=TINY.compute)
    saved, save = [], loop._save
    monkeypatch.setattr(loop, "_save", lambda path, step, parts: (saved.append(step), save(path, step, parts)))
    world = cw.load_world(recipe.train(out))
    assert saved == [4, 2, 4] and world.card.domain == "pendulum"

    ccl = replace(recipe.ccl, steps=2, batch=2, cycle_weight=0.3, cycle_scale=100)
    monkeypatch.setitem(RECIPES, "pendulum", replace(recipe, ccl=ccl))
    rows = sweep_lambda(world, Protocol(2, 1.5), tmp_path / "sweep").rows
    assert len({rows[f"λ = {weight}"]["energy_drift"].value for weight in (0, 0.15, 0.3, 0.6)}) == 4


def parsed(line):
    return build_parser().parse_args(["train", *line.split(), "--out", "unused"]).recipe


def test_options_keep_the_spellings_of_release_0_1_0():
    assert parsed(
        "tiny --ode_pairs.solver-steps=7 --ccl.guidance 2 --dmd-forward.cfg-weight 4 --no-baseline --sweep 0.2 1e-2 "
        "--ccl.optimiser.betas 0 0.5 --generator.optimiser.no_muon --compute.recompute --device mps --data a_b.txt"
    ) == replace(
        TINY,
        ode_pairs=replace(TINY.ode_pairs, solver_steps=7),
        ccl=replace(TINY.ccl, cfg_weight=2, optimiser=replace(TINY.ccl.optimiser, betas=(0, 0.5))),
        dmd_forward=replace(TINY.dmd_forward, guidance=4),
        generator=replace(TINY.generator, optimiser=Optimiser(muon=False)),
        compute=replace(TINY.compute, recompute=True, device="mps"),
        baseline=False,
        sweep=(0.2, 0.01),
        data=Path("a_b.txt"),
    )
    assert parsed("paper --wan-teacher None").wan_teacher is None and parsed("custom --size 96x64").size == (96, 64)


@pytest.mark.parametrize("name", NAMES)
def test_each_recipe_has_its_help_and_its_preset(name, capsys):
    assert parsed(name) == RECIPES[name]
    with pytest.raises(SystemExit):
        parsed(f"{name} --help")
    said = " ".join(capsys.readouterr().out.split())
    assert "--compute.recompute Gradient checkpointing. (default: " in said
    assert ("--size WxH" in said) == hasattr(RECIPES[name], "size")


@pytest.mark.parametrize(
    "option, words",
    [
        ("--generator.step 9", "--generator.step, perhaps for --generator.steps"),
        ("--generator.steps many", "'many' is not a whole number"),
        ("--default-variant best", "one of ccl"),
        ("--generator.optimiser.clip 0", "generator.optimiser.clip must be a number above 0"),
        ("--generator.optimiser.clip -1", "clip must be"),
        ("--generator.optimiser.ema 1", "ema must be a number from 0 to below 1"),
        ("--generator.optimiser.lr inf", "lr must be"),
        ("--generator.optimiser.betas 0.9 1", "betas must be"),
        ("--generator.pure-noise-share 7", "pure_noise_share must be"),
        ("--generator.steps " + "9" * 400, "steps must be a whole number"),
        ("--ccl.guidance nan", "cfg_weight must be"),
    ],
)
def test_a_bad_option_is_refused_while_parsing(option, words):
    with pytest.raises(cw.Refusal, match=words):
        parsed(f"tiny {option}")


def test_every_number_of_every_recipe_has_a_range():
    def unchecked(settings, path):
        for field in fields(settings):
            value = getattr(settings, field.name)
            if is_dataclass(value):
                yield from unchecked(value, f"{path}.{field.name}")
            elif type(value) in (int, float):
                with suppress(cw.Refusal):
                    replace(settings, **{field.name: math.nan})
                    yield f"{path}.{field.name}"

    assert not [path for name, recipe in RECIPES.items() for path in unchecked(recipe, name)]


def test_the_commands_help_needs_no_torch():
    code = "import sys; from cycleworld_app.cli.parser import *; build_parser(); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], env=ENVIRONMENT, check=True)


def test_a_stored_world_is_tuned_by_a_wan_teacher_and_keeps_its_correctors(tiny, tmp_path, monkeypatch):
    world = shutil.copytree(tiny / "world", tmp_path / "world")
    shutil.copytree(world / "corrector", world / "corrector-spare")
    card = json.loads((world / "world.json").read_text())
    (world / "world.json").write_text(json.dumps({**card, "needs_gpu": True, "precision": "bfloat16"}))
    (tmp_path / "prompts.txt").write_text(RED)
    teacher = cw.load_world(tiny).generator
    monkeypatch.setattr("cycleworld_core.training.pipeline.load_wan", lambda name: teacher)
    recipe = PaperRecipe(str(world), data=tmp_path / "prompts.txt", ccl=TINY.ccl, baseline=False, tuning=TINY.tuning)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(cw.Refusal, match="GPU"):  # also without a teacher
        recipe.train(tmp_path / "out")
    out = replace(recipe, wan_teacher="wan", compute=Compute(device="cpu")).train(tmp_path / "out")
    tuned, start = (cw.load_world(out, variant=name, corrector="spare", device="cpu") for name in ("ccl", "untuned"))
    assert tuned.card.name == "balls-tuned" and tuned.hashes["generator"] != start.hashes["generator"]
    assert {x.dtype for x in load_file(out / "generator" / WEIGHTS).values()} == {torch.bfloat16}

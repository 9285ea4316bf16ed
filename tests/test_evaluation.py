"""The drift bound, comparisons, the experiments, and the rule that makes CGI a default."""

import json
import math
import shutil
from dataclasses import replace
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

import cycleworld_core as cw
from cycleworld_core.evaluation import bound, comparison, drift, tuning
from cycleworld_core.evaluation.statistics import Tally
from cycleworld_core.evaluation.trials import Protocol
from support import ROOT

CONSTANTS = st.one_of(st.sampled_from([1, 1 + 1e-13, 1 - 1e-13]), st.floats(0.01, 3))
FEW = ("--seeds", 2, "--seconds", 2, "--json")


@pytest.fixture(scope="module")
def pendulum():
    return cw.load_world("pendulum")


@given(CONSTANTS, st.floats(0, 5), st.floats(0, 5), st.floats(0, 5), st.integers(0, 60))
def test_the_corollary_is_the_theorem_unrolled(c, delta, epsilon, start, n):
    drift = Fraction(start)
    for _ in range(n):
        drift = bound.step_bound(Fraction(c), Fraction(delta), drift, Fraction(epsilon))
    assert bound.horizon_bound(c, delta, epsilon, n, start) == pytest.approx(float(drift), rel=1e-9)
    gap = bound.horizon_bound(c, delta + 1, 0, n) - bound.horizon_bound(c, delta, 0, n)
    assert bound.advantage(c, delta + 1, delta, n) == pytest.approx(gap, rel=1e-9)


def test_long_horizons_neither_overflow_nor_give_nan():
    assert bound.horizon_bound(3, 1, 1, 10**6) == math.inf and bound.horizon_bound(3, 0, 0, 10**6) == 0
    assert bound.horizon_bound(0.5, 1, 1, 10**9, start=7) == pytest.approx(2)


def test_chaos_sets_a_floor_under_the_drift_of_balls(cli, tmp_path):
    curves = json.loads(cli("eval", "bound", "--world", "balls", *FEW, "--out", tmp_path))["curves"]
    assert curves["drift, CGI off"][0] == 0 < curves["perturbed simulator"][0] < curves["drift, CGI off"][1]
    assert (tmp_path / "bound.png").exists()


@pytest.mark.parametrize("name", ["eta", "k", "window", "budgets", "modes", "approximations"])
def test_an_experiment_reports_paired_differences(cli, name):
    rows = json.loads(cli("eval", "experiment", name, "--world", "pendulum", *FEW))["rows"]
    first, second, *_ = rows
    values = [rows[row]["energy_drift"]["value"] for row in (first, second, f"{second}, minus {first}")]
    assert values[2] == pytest.approx(values[1] - values[0]) and values[2] != 0


def test_a_renamed_pendulum_runs_the_ablation_the_bound_and_detection(cli, tmp_path):
    shutil.copytree(ROOT / "assets" / "pendulum", folder := tmp_path / "swing")
    (folder / "world.json").write_text((folder / "world.json").read_text().replace('"pendulum"', '"swing"', 1))
    ablation, limit, detection = (
        json.loads(cli("eval", *kind, "--world", folder, *FEW))["rows"]
        for kind in (["experiment", "ablation"], ["bound"], ["experiment", "detection"])
    )
    assert ablation["baseline + CGI by repetition"]["energy_drift"]["value"] > 0
    assert limit["CGI off"]["last_drift"]["value"] > 0 and list(detection) == ["energy off by 1%"]


def test_the_discrepancy_ranks_misplaced_balls_above_chance(cli):
    report = cli("eval", "experiment", "detection", "--world", "balls", "--seeds", 24, "--seconds", 15, "--json")
    assert json.loads(report)["rows"]["a ball off by a radius"]["area_under_ROC"]["value"] > 0.6


def test_a_users_method_is_compared_and_saved_to_a_new_folder(pendulum, tmp_path):
    same, damped = (lambda z, step: step.denoise(z)), cw.Method("damped", lambda z, step: 0.5 * step.denoise(z))
    report = cw.compare(pendulum, {"off": None, "same": same, "a|b $x$": damped}, seeds=8, seconds=3)
    change = report.rows["same, minus off"]["energy_drift"]
    assert (change.low, change.high) == (0, 0) and report.rows["a|b $x$, minus off"]["energy_drift"].low > 0.5
    assert {line.replace(r"\|", "").count("|") for line in repr(report).splitlines() if line.startswith("|")} == {4}
    report.save(tmp_path / "new" / "folder")
    saved = json.loads((tmp_path / "new" / "folder" / "report.json").read_text())
    assert saved["settings"]["a|b $x$"]["guidance"]["custom"] == "damped"
    with pytest.raises(cw.Refusal, match="exists"):
        report.save(tmp_path / "new" / "folder")


def test_a_report_is_replaced_only_on_request(cli, tmp_path):
    command = ("eval", "physics", "--world", "pendulum", "--out", tmp_path)
    cli(*command, *FEW)
    before = (tmp_path / "physics.json").read_text()
    cli(*command, "--seeds", 3, refused="--overwrite")
    assert (tmp_path / "physics.json").read_text() == before
    cli(*command, "--seeds", 3, "--overwrite")
    assert json.loads((tmp_path / "physics.json").read_text())["settings"]["seeds"] == 3


@pytest.mark.parametrize(
    "words, module, row", [(("experiment", "modes"), comparison, "clean, minus CGI off"), (("drift",), drift, "0.75 s")]
)
def test_a_report_that_was_stopped_keeps_its_finished_arms(cli, tmp_path, monkeypatch, words, module, row):
    measure, calls = module.play, []

    def stopping(*arguments):
        calls.append(arguments)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return measure(*arguments)

    monkeypatch.setattr(module, "play", stopping)
    command = ("eval", *words, "--world", "pendulum", *FEW)
    with pytest.raises(AssertionError, match="Stopped"):
        cli(*command, "--out", tmp_path)
    resumed = json.loads(cli(*command, "--out", tmp_path))["rows"]
    assert len(calls) == 4 and not list(tmp_path.glob("part-*"))
    assert resumed[row] == json.loads(cli(*command))["rows"][row]


def test_guidance_that_wins_by_freezing_the_motion_is_no_default(pendulum, monkeypatch):
    """A pendulum that is held in its last state keeps its energy exactly."""

    def frozen(z, step):
        return step.previous[:, -1:, -2:].repeat(1, 3, 4, 1, 1)

    protocol = Protocol(16, 15, first_seed=0)
    from_true_swings = pendulum.domain.true_trial(pendulum, protocol, protocol.all_seeds)
    monkeypatch.setattr(pendulum.domain, "trial", lambda *_: from_true_swings)
    report = cw.compare(pendulum, {"off": None, "frozen": frozen}, **vars(protocol))
    assert report.rows["frozen, minus off"]["energy_drift"].high < 0
    assert not tuning.helps(pendulum, frozen, protocol)


def test_tuning_finds_the_step_that_is_known_to_be_best(islands):
    """For an R that preserves lengths, η·s = N / 2 removes the whole residual of a mean over N numbers."""
    pairing = tuning.pair(islands, islands.corrector, Protocol(5, 1.5, first_seed=0))
    assert 10 * pairing.scales["clean"] == pytest.approx(math.prod(islands.chunk_shape) / 2, rel=0.02)
    assert pairing.default["target"] == "clean"


def test_a_few_lost_videos_do_not_stop_the_search_for_more_updates(pendulum, monkeypatch):
    errors = {1: [0.1, 0.1, 2], 8: [0.01, 0.01, 3], 32: [0.001, 0.001, 1]}
    monkeypatch.setattr(tuning, "measure_scores", lambda w, p, g: {"energy_drift": Tally.of(errors[g.k])})
    assert tuning.tune_updates(pendulum, cw.Guidance(), Protocol()) == cw.Guidance(k=32, window=(4, 4), conjugate=True)


def test_a_world_without_a_truth_says_so_and_never_turns_cgi_on(pendulum):
    world = replace(pendulum, card=replace(pendulum.card, domain="general"))
    assert tuning.pair(world, world.corrector).default is None
    with pytest.raises(cw.Refusal, match="no ground truth"):
        cw.compare(world, {"off": None})

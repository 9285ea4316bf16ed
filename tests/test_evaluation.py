"""The drift bound, the experiments, and the paper's protocols against stand-in scorers."""

import json
import math
import subprocess
import sys
import threading
from dataclasses import replace
from fractions import Fraction
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cycleworld_core.evaluation import bound
from cycleworld_core.evaluation.external import vbench
from cycleworld_core.evaluation.external.suite import Video
from cycleworld_core.evaluation.statistics import Estimate
from cycleworld_core.io.video import read_pictures
from cycleworld_core.training import sweep
from cycleworld_core.training.folder import Compute
from support import ENVIRONMENT, TWO_PROCESSES

SMALL = ("--size", "32x32", "--no-cgi", "--json")
CONSTANTS = st.one_of(st.sampled_from([1, 1 + 1e-13, 1 - 1e-13]), st.floats(0.01, 3))
KEY = "not-a-real-key"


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


def test_the_measured_drift_lies_under_its_bound(cli, tmp_path):
    curves = json.loads(cli("eval", "bound", "--seeds", 4, "--seconds", 4.5, "--json", "--out", tmp_path))["curves"]
    for side in ("CGI off", "CGI on"):
        drift, limit = curves[f"drift, {side}"], curves[f"bound, {side}"]
        assert drift[0] == 0 < drift[1] and all(a <= b for a, b in zip(drift, limit, strict=True))
    assert (tmp_path / "bound.html").exists() and curves["perturbed simulator"][0] > 0


@pytest.mark.parametrize("name", ["ablation", "eta", "budgets", "modes", "approximations"])
def test_an_experiment_reports_paired_differences(cli, name):
    rows = json.loads(cli("eval", "experiment", name, "--seeds", 2, "--seconds", 2, "--json"))["rows"]
    first, second, *_ = rows
    values = [rows[row]["physics_error"]["value"] for row in (first, second, f"{second}, minus {first}")]
    assert values[2] == pytest.approx(values[1] - values[0]) and values[2] != 0


def test_the_sweep_tunes_one_generator_for_each_lambda(cli, tmp_path, monkeypatch):
    short = replace(sweep.TUNING.ccl, steps=2, batch=2, anchor_weight=0)
    monkeypatch.setattr(sweep, "TUNING", replace(sweep.TUNING, ccl=short, compute=Compute()))
    monkeypatch.setattr("cycleworld_core.sampling.calibration.ROUNDS", 1)
    cli("eval", "experiment", "lambda", refused="--out")
    report = json.loads(cli("eval", "experiment", "lambda", "--seeds", 2, "--seconds", 2, "--out", tmp_path, "--json"))
    for weight, name in sweep.VARIANTS.items():
        trained = json.loads((tmp_path / "training" / name / "settings.json").read_text())
        assert trained[f"{name}.cycle_weight"] == weight and report["settings"][f"λ = {weight}"]["variant"] == name
    assert len({report["rows"][f"λ = {weight}"]["physics_error"]["value"] for weight in sweep.VARIANTS}) == 4


def test_a_world_without_a_ceiling_reports_none(cli):
    cli("eval", "physics", "--world", "pendulum", "--ceiling", refused="no ceiling")


def test_the_discrepancy_ranks_misplaced_balls_above_chance(cli):
    rows = json.loads(cli("eval", "experiment", "detection", "--seeds", 24, "--seconds", 15, "--json"))["rows"]
    assert rows["a ball off by a radius"]["area_under_ROC"]["value"] > 0.6


@pytest.mark.parametrize(
    "total, quality, semantic",
    [(84.26, 85.30, 80.09), (83.72, 85.42, 76.95), (84.36, 86.14, 77.25), (71.86, 77.20, 50.51)],
)
def test_vbenchs_total_matches_the_papers_table_1(total, quality, semantic):
    scores = {}
    for group, level in ((vbench.QUALITY, quality), (vbench.SEMANTIC, semantic)):
        scores |= {name: Estimate(*[low + level / 100 * (high - low)] * 3, 1) for name, (low, high) in group.items()}
    assert vbench.summarise(scores)["Total"].value == pytest.approx(total, abs=0.006)
    del scores["scene"]
    assert set(vbench.summarise(scores)) == {"Quality"}


def test_dynamic_degree_counts_half():
    scores = {name: Estimate(*[low] * 3, 1) for name, (low, _) in vbench.QUALITY.items()}
    assert vbench.summarise(scores | {"dynamic_degree": Estimate(1, 1, 1, 1)})["Quality"].value == pytest.approx(
        100 / 13
    )


@given(st.sets(st.text(min_size=1, max_size=400).filter(str.isprintable), min_size=2, max_size=4))
def test_any_prompts_give_safe_distinct_names(prompts):
    names = {Video(prompt + suffix).name for prompt in prompts for suffix in ("", "/" + "猫" * 300)}
    assert len(names) == 2 * len(prompts)
    assert all(len(name.encode()) <= 247 and not set(name) & set('/\\:*?"<>|') and name[0] != "." for name in names)


@pytest.fixture
def suite(tmp_path):
    (tmp_path / "prompts.txt").write_text("a red ball\nA red ball\na blue ball, up/up?\n")
    return "--prompts", tmp_path / "prompts.txt", "--out", tmp_path / "out"


def scorer(folder, script, body):
    (folder / script).parent.mkdir(parents=True, exist_ok=True)
    prelude = "import csv, json, os, sys\nif '--help' in sys.argv: sys.exit()\n"
    prelude += "a = dict(zip(sys.argv[1::2], sys.argv[2::2]))\n"
    (folder / script).write_text(f"{prelude}print(sys.argv, file=open('calls', 'a'))\n{body}")
    return "--python", sys.executable, "--scorer", folder


VBENCH = """
os.makedirs(a['--output_path'])
each = [{'video_path': n, 'video_results': 40 + 10 * i} for i, n in enumerate(os.listdir(a['--videos_path']))]
json.dump({a['--dimension']: [0.65, each]}, open(a['--output_path'] + '/x_eval_results.json', 'w'))
"""


def test_two_processes_share_the_videos_and_score_once(cli, tmp_path, suite):
    options = (*suite, *SMALL, "--seconds", 1.5, "--samples", 2, "--dimensions", "imaging_quality")
    command = ["eval", "vbench", *map(str, options + scorer(tmp_path / "vbench", "evaluate.py", VBENCH))]
    done = subprocess.run([*TWO_PROCESSES, *command], env=ENVIRONMENT, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0 and "3/3" in done.stderr, done.stderr[-3000:]  # the first process's half
    assert json.loads(done.stdout)["rows"]["imaging_quality"]["score"]["samples"] == 6
    assert len((tmp_path / "vbench" / "calls").read_text().splitlines()) == 1
    cli(*command, "--out", tmp_path / "alone")
    shared, alone = (
        {video.name: video.read_bytes() for video in (tmp_path / out / "videos").iterdir()} for out in ("out", "alone")
    )
    assert shared == alone


@pytest.mark.parametrize("seconds, script", [(1.5, "evaluate.py"), (7, "vbench2_beta_long/eval_long.py")])
def test_vbench_names_resumes_and_gives_no_partial_total(cli, tmp_path, suite, seconds, script):
    (tmp_path / "long.txt").write_text("a red ball, up\na red ball, left\na blue ball\n")
    options = (
        *suite,
        *SMALL,
        "--seconds",
        seconds,
        "--samples",
        2,
        "--batch",
        4,
        "--long-prompts",
        tmp_path / "long.txt",
        "--dimensions",
        "imaging_quality",
    )
    cli("eval", "vbench", *options, "--python", sys.executable, "--scorer", tmp_path, refused="has no")
    assert not (tmp_path / "out").exists()
    options += scorer(tmp_path / "vbench", script, VBENCH)
    report = json.loads(cli("eval", "vbench", *options))
    score = report["rows"]["imaging_quality"]["score"]
    assert 0.45 < score["low"] < score["value"] == 0.65 and score["samples"] == 6 and "no Total" in report["notes"][0]
    names = json.loads((tmp_path / "out" / "videos.json").read_text())["videos"]
    assert names["a red ball-1.mp4"] == {"prompt": "a red ball", "generated_from": "a red ball, up"}
    assert json.loads(cli("eval", "vbench", *options)) == report
    (call,) = (tmp_path / "vbench" / "calls").read_text().splitlines()
    assert ("--dev_flag" in call) == (seconds > 6)
    cli("eval", "vbench", *options, "--steps", 2, refused="other steps")


RATER = """
rows = list(csv.DictReader(open(a['--input_csv'])))
out = csv.writer(open(a['--output_csv'], 'w'))
out.writerows([['', 'videopath', 'score']] + [[i, r['videopath'], RATINGS[i % 3]] for i, r in enumerate(rows)])
"""


@pytest.mark.parametrize("ratings, share, unparsed", [([5.0, 3.0, 0.0], 50, 3), ([4.0] * 3, 100, 0)])
def test_videophy_cuts_three_clips_and_counts_unparsed_replies_apart(cli, tmp_path, suite, ratings, share, unparsed):
    rater = scorer(tmp_path / "rater", "inference.py", RATER.replace("RATINGS", str(ratings)))
    report = json.loads(
        cli("eval", "videophy", *suite, *SMALL, *rater, "--checkpoint", tmp_path, "--seconds", 20, "--batch", 3)
    )
    row = report["rows"]["all"]
    assert (row["PC"]["value"], row["clips"], row["not_parsed"], bool(report["notes"])) == (
        share,
        9,
        unparsed,
        not unparsed,
    )
    assert {len(list(read_pictures(clip))) for clip in (tmp_path / "out" / "clips").iterdir()} == {80}


@pytest.fixture
def gemini(monkeypatch):
    """A local stand-in for the service. It gives the listed replies in order."""
    replies, requests = [], []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            requests.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            status, body = replies.pop(0)
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("GOOGLE_GEMINI_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setenv("GEMINI_API_KEY", KEY)
        monkeypatch.delenv("GOOGLE_API_KEY", raising=False)
        yield replies, requests
        server.shutdown()


def says(text):
    return 200, {"candidates": [{"content": {"role": "model", "parts": [{"text": text}]}}]}


def test_pace_asks_first_retries_caches_and_never_scores_a_refusal(cli, tmp_path, suite, gemini, monkeypatch, caplog):
    (replies, requests), options = gemini, ("eval", "pace", *suite, *SMALL, "--seconds", 1.5)
    cli(*options, refused="up to 3 clips")
    assert not requests and not (tmp_path / "out").exists()

    replies += [(503, {}), says('{"score": 80, "reason": "fine"}'), (400, {"error": {"message": f"bad key {KEY}"}})]
    with pytest.raises(AssertionError, match=r"bad key \*\*\*"):
        cli(*options, "--yes")
    replies += [says("not JSON"), (200, {"promptFeedback": {"blockReason": "SAFETY"}})]
    for _ in range(2):
        row = json.loads(cli(*options, "--yes"))["rows"]["all"]
        assert (row["PACE"]["value"], row["no_verdict"], len(requests)) == (80, 2, 5)
    assert requests[0]["contents"][0]["parts"][0]["videoMetadata"] == {"fps": 8}
    assert "responseJsonSchema" in requests[0]["generationConfig"]
    assert KEY not in caplog.text and not any(
        KEY.encode() in p.read_bytes() for p in tmp_path.rglob("*") if p.is_file()
    )
    monkeypatch.delenv("GEMINI_API_KEY")
    cli(*options, "--yes", refused="GEMINI_API_KEY")

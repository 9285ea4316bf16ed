"""The paper's protocols against stand-in scorers."""

import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from hypothesis import given
from hypothesis import strategies as st

import cycleworld_core as cw
from cycleworld_core.evaluation.external import vbench
from cycleworld_core.evaluation.external.suite import Video, make_videos
from cycleworld_core.evaluation.statistics import Estimate
from cycleworld_core.io.video import read_pictures
from support import ENVIRONMENT, TWO_PROCESSES

SMALL = ("--world", "balls", "--size", "32x32", "--no-cgi", "--json")
KEY = "not-a-real-key"
SCORES = {
    "subject_consistency": 0.91,
    "background_consistency": 0.94,
    "temporal_flickering": 0.83,
    "motion_smoothness": 0.87,
    "dynamic_degree": 0.56,
    "aesthetic_quality": 0.63,
    "imaging_quality": 0.69,
    "object_class": 0.88,
    "multiple_objects": 0.72,
    "human_action": 0.96,
    "color": 0.81,
    "spatial_relationship": 0.77,
    "scene": 0.52,
    "appearance_style": 0.21,
    "temporal_style": 0.24,
    "overall_consistency": 0.26,
}


def test_the_summaries_are_those_of_vbenchs_own_script():
    """The answers are what scripts/cal_final_score.py gives for these made-up scores, at VBench's commit 45e79ec."""
    scores = {name: Estimate(score, score, score, 1) for name, score in SCORES.items()}
    summary = {name: estimate.value for name, estimate in vbench.summarise(scores).items()}
    assert summary == pytest.approx({"Quality": 69.497823, "Semantic": 76.453237, "Total": 70.888906}, abs=1e-5)
    del scores["scene"]
    assert set(vbench.summarise(scores)) == {"Quality"}


@given(st.sets(st.text(min_size=1, max_size=400).filter(str.isprintable), min_size=2, max_size=4))
def test_any_prompts_give_safe_distinct_names(prompts):
    names = {Video(prompt + suffix).name for prompt in prompts for suffix in ("", "/" + "猫" * 300)}
    assert len(names) == 2 * len(prompts)
    assert all(len(name.encode()) <= 247 and not set(name) & set('/\\:*?"<>|') and name[0] != "." for name in names)


@pytest.fixture
def suite(tmp_path):
    (tmp_path / "prompts.txt").write_text("a red ball\nA red ball\na blue ball, gravity pulls up\n")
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
    assert [path.name for path in (tmp_path / "out").glob("vbench*.json")] == ["vbench.json"]
    wider = json.loads(cli("eval", "vbench", *options, "--dimensions", "imaging_quality", "color"))
    kept = [json.loads((tmp_path / "out" / name).read_text()) for name in ("vbench-1.json", "vbench.json")]
    assert kept == [report, wider] and (tmp_path / "out" / "vbench-1.md").exists()


@pytest.fixture
def given_videos(tmp_path):
    """Options that score six videos of one prompt. The stand-in scorers never open them."""
    (tmp_path / "one.txt").write_text("a")
    for sample in range(6):
        (tmp_path / f"a-{sample}.mp4").touch()
    return (
        "eval",
        "vbench",
        "--prompts",
        tmp_path / "one.txt",
        "--videos",
        tmp_path,
        "--out",
        tmp_path / "out",
        "--json",
    )


LONG = """
os.makedirs(a['--output_path'])
videos = [f"{a['--videos_path']}/split_clip/a-{i}/a-{i}" for i in range(int(a['--num_of_samples_per_prompt']))]
clips = [{'video_path': f'{v}_{c:03}.mp4', 'video_results': i % 2} for i, v in enumerate(videos) for c in range(30)]
averaged = [{**clip, 'video_path': clip['video_path'] + '/a.mp4'} for clip in clips]
result = [0.5, averaged] if a['--dimension'] == 'subject_consistency' else [0.5, clips, averaged]
json.dump({a['--dimension']: result}, open(a['--output_path'] + '/x_eval_results.json', 'w'))
"""


def test_vbench_long_reads_every_sample_and_counts_videos_not_clips(cli, tmp_path, given_videos):
    """The stand-in answers in the two layouts that VBench-Long uses. Three videos score 0, and three score 1."""
    long = scorer(tmp_path / "vbench", "vbench2_beta_long/eval_long.py", LONG)
    options = (*given_videos, *long, "--samples", 6, "--dimensions", "subject_consistency", "color")
    cli(*options, refused="reads only 5")
    for row in json.loads(cli(*options, "--seconds", 60))["rows"].values():
        assert row["videos"] == 6 and row["score"]["high"] == pytest.approx(5 / 6)  # the binomial's 97.5th percentile


def test_a_failed_scorer_shows_its_cause(cli, tmp_path, given_videos, caplog):
    failing = scorer(tmp_path / "vbench", "evaluate.py", "print('no detectron2'); sys.exit('child\\nfailed')")
    cli(*given_videos, *failing, refused="status 1")
    assert "no detectron2\nchild\nfailed" in caplog.text


def test_videos_of_another_method_are_not_reused(balls, tmp_path):
    def scaled(factor):
        return lambda z, step: factor * step.denoise(z)

    arguments = [Video("a red ball")], tmp_path / "videos", 1.5
    for _ in range(2):
        make_videos(balls.resized((32, 32)), scaled(1.0), *arguments)
    with pytest.raises(cw.Refusal, match="other guidance"):
        make_videos(balls.resized((32, 32)), scaled(0.9), *arguments)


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
    return 200, {"candidates": [{"content": {"role": "model", "parts": [{"text": text}]}}], "modelVersion": "judge-001"}


def test_pace_asks_first_retries_caches_and_never_scores_a_refusal(cli, tmp_path, suite, gemini, monkeypatch, caplog):
    (replies, requests), options = gemini, ("eval", "pace", *suite, *SMALL, "--seconds", 1.5)
    cli(*options, refused="up to 3 clips")
    assert not requests and not (tmp_path / "out").exists()

    replies.append((404, {"error": {"message": "no longer available"}}))
    cli(*options, "--yes", refused="--model")
    assert not (tmp_path / "out").exists()
    requests.clear()

    replies.append(says('{"score": 0, "reason": "no video"}'))
    replies += [(503, {}), says('{"score": 80, "reason": "fine"}'), (400, {"error": {"message": f"bad key {KEY}"}})]
    with pytest.raises(AssertionError, match=r"bad key \*\*\*"):
        cli(*options, "--yes")
    replies += [says("not JSON"), (200, {"promptFeedback": {"blockReason": "SAFETY"}})]
    for _ in range(2):
        report = json.loads(cli(*options, "--yes"))
        row = report["rows"]["all"]
        assert (row["PACE"]["value"], row["no_verdict"], len(requests)) == (80, 2, 6)
    assert report["settings"]["judge_versions"] == ["judge-001"]
    assert requests[1]["contents"][0]["parts"][0]["videoMetadata"] == {"fps": 8}
    assert "responseJsonSchema" in requests[1]["generationConfig"]
    assert KEY not in caplog.text and not any(
        KEY.encode() in p.read_bytes() for p in tmp_path.rglob("*") if p.is_file()
    )
    monkeypatch.delenv("GEMINI_API_KEY")
    cli(*options, "--yes", refused="GEMINI_API_KEY")

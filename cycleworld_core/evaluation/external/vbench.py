"""VBench and VBench-Long, with the official normalisation."""

import math
import os
import shutil
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from tqdm.auto import tqdm

from cycleworld_core.errors import require
from cycleworld_core.evaluation.external.suite import Scorer, Video
from cycleworld_core.evaluation.report import Cell, Report
from cycleworld_core.evaluation.statistics import Estimate, Tally
from cycleworld_core.io.files import read_json
from cycleworld_core.randomness import seed_for

QUALITY = {  # each dimension's lowest and highest score
    "subject_consistency": (0.1462, 1),
    "background_consistency": (0.2615, 1),
    "temporal_flickering": (0.6293, 1),
    "motion_smoothness": (0.706, 0.9975),
    **dict.fromkeys(("dynamic_degree", "aesthetic_quality", "imaging_quality"), (0, 1)),
}
SEMANTIC = {
    **dict.fromkeys(("object_class", "multiple_objects", "human_action", "color", "spatial_relationship"), (0, 1)),
    "scene": (0, 0.8222),
    "appearance_style": (0.0009, 0.2855),
    "temporal_style": (0, 0.364),
    "overall_consistency": (0, 0.364),
}
RANGES: dict[str, tuple[float, float]] = {**QUALITY, **SEMANTIC}
LONG_FROM = 6.0  # seconds
SAMPLES = 5  # of each prompt. VBench reads no more, while VBench-Long can be told to.


def _shares(group: Mapping[str, object], part: float = 1) -> dict[str, float]:
    weights = {name: 0.5 if name == "dynamic_degree" else 1 for name in group}
    return {name: part * weight / sum(weights.values()) for name, weight in weights.items()}


SUMMARIES = {
    "Quality": _shares(QUALITY),
    "Semantic": _shares(SEMANTIC),
    "Total": _shares(QUALITY, 0.8) | _shares(SEMANTIC, 0.2),
}


def summarise(scores: Mapping[str, Estimate]) -> dict[str, Estimate]:
    """Quality, Semantic and Total from 0 to 100, each only if all its dimensions were scored.

    Their intervals take the dimensions as independent.
    """
    summary = {}
    for name, shares in SUMMARIES.items():
        if all(d in scores for d in shares):
            value = variance = 0.0
            for dimension, share in shares.items():
                s, (low, high) = scores[dimension], RANGES[dimension]
                assert s.value is not None and s.low is not None and s.high is not None
                value += 100 * share * (s.value - low) / (high - low)
                variance += (100 * share * (s.high - s.low) / 2 / (high - low)) ** 2
            margin = math.sqrt(variance)
            summary[name] = Estimate(value, value - margin, value + margin, sum(scores[d].samples for d in shares))
    return summary


def scorer_for(python: Path, folder: Path, seconds: float) -> Scorer:
    return Scorer(python, folder, "vbench2_beta_long/eval_long.py" if seconds > LONG_FROM else "evaluate.py")


def score_videos(
    scorer: Scorer,
    videos: Sequence[Video],
    folder: Path,
    dimensions: Sequence[str],
    out: Path,
    settings: Mapping[str, Any],
) -> Report:
    """Each dimension's result is kept, so a second run scores only what is left."""
    files = [folder / video.name for video in videos]
    key = seed_for(scorer.script, [(path.name, path.stat().st_size, path.stat().st_mtime) for path in files])
    work = out.absolute() / f"scores-{key:x}"
    # VBench-Long writes into the folder that it is given and reuses what it finds, so it gets one of its own.
    (work / "videos").mkdir(parents=True, exist_ok=True)
    for path in files:
        if not (target := work / "videos" / path.name).exists():
            try:
                os.link(path, target)
            except OSError:  # another disk, or one without links
                shutil.copy(path, target)
    long: list[object] = []
    if "long" in scorer.script:
        samples = 1 + max(video.sample for video in videos)
        long = ["--mode", "long_vbench_standard", "--num_of_samples_per_prompt", samples, "--dev_flag"]
    scores = {}
    for dimension in tqdm(dimensions, "scoring"):
        if not any((work / dimension).glob("*_eval_results.json")):
            scorer.run(
                "--videos_path", work / "videos", "--dimension", dimension, "--output_path", work / dimension, *long
            )
        found = sorted((work / dimension).glob("*_eval_results.json"))
        require(found, f"VBench wrote no result for {dimension}.")
        scores[dimension] = _estimate(dimension, read_json(found[-1])[dimension])
    rows: dict[str, dict[str, Cell]] = {
        name: {"score": score, "videos": score.samples} for name, score in (summarise(scores) | scores).items()
    }
    notes = [] if "Total" in rows else [f"There is no Total: {len(RANGES) - len(scores)} dimensions were not scored."]
    return Report("VBench-Long" if long else "VBench", settings, rows, notes)


def _estimate(dimension: str, result: Sequence[Any]) -> Estimate:
    """VBench's own aggregate, with the spread of its results between videos."""
    unit, by_video = 100 if dimension == "imaging_quality" else 1, defaultdict(list)
    for entry in result[1]:
        by_video[_video_of(entry["video_path"])].append(float(entry["video_results"]) / unit)
    values = [fmean(clips) for clips in by_video.values()]
    require(values, f"VBench scored no video for {dimension}. It knows only the prompts of its own suite.")
    spread, value = Tally.of(values).estimate(), float(result[0])
    assert spread.value is not None and spread.low is not None and spread.high is not None
    return Estimate(value, value + spread.low - spread.value, value + spread.high - spread.value, len(values))


def _video_of(path: str) -> str:
    """VBench-Long gives a result for each of a video's clips, which it keeps in split_clip/{video}/."""
    _, split, rest = path.replace("\\", "/").rpartition("/split_clip/")
    return rest.partition("/")[0] if split else path

"""Physical commonsense (PC): the share of clips that VideoPhy-2's rater gives 4 or 5."""

import csv
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from cycleworld_core.errors import require
from cycleworld_core.evaluation.external.clips import Clip, per_video
from cycleworld_core.evaluation.external.suite import Scorer
from cycleworld_core.evaluation.report import Cell, Report
from cycleworld_core.io.files import replacing
from cycleworld_core.randomness import seed_for


def rate_clips(
    scorer: Scorer, checkpoint: Path, clips: Sequence[Clip], out: Path, settings: Mapping[str, Any]
) -> Report:
    paths = [str(clip.path.absolute()) for clip in clips]
    key = seed_for(str(checkpoint), [(str(clip.path), clip.path.stat().st_mtime) for clip in clips])
    asked, answered = (out.absolute() / f"videophy-{key:x}-{part}.csv" for part in ("in", "out"))
    if not answered.exists():
        with asked.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([["videopath"], *([path] for path in paths)])
        with replacing(answered) as partial:
            scorer.run(
                "--input_csv", asked, "--checkpoint", checkpoint.absolute(), "--output_csv", partial, "--task", "pc"
            )
    with answered.open(encoding="utf-8", newline="") as file:
        given = {row["videopath"]: int(float(row["score"] or 0)) for row in csv.DictReader(file)}
    require(set(paths) <= set(given), f"The rater skipped {len(set(paths) - set(given))} clips. See {answered}.")
    ratings = [given[path] for path in paths]  # 0 is a reply that the rater could not parse
    counts = Counter(ratings)
    row: dict[str, Cell] = {
        "PC": per_video(clips, [100.0 * (r >= 4) if r else None for r in ratings]).estimate(),
        "clips": len(clips),
        "not_parsed": counts[0],
        **{f"rated_{r}": counts[r] for r in range(1, 6)},
    }
    constant = len(counts) == 1 and len(clips) > 1
    notes = ["Every clip got the same rating: check the rater."] if constant else []
    return Report("VideoPhy", settings, {"all": row}, notes)

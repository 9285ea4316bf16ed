"""Does the discrepancy notice when a chunk goes wrong?"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np
from scipy.stats import mannwhitneyu

from cycleworld_core.errors import require
from cycleworld_core.evaluation.comparison import videos
from cycleworld_core.evaluation.report import INTERVALS, Cell, Report, world_settings
from cycleworld_core.evaluation.statistics import Estimate, resamples
from cycleworld_core.evaluation.trials import Protocol
from cycleworld_core.models.world import World


def detection(world: World, protocol: Protocol) -> Report:
    """How well D ranks the chunks that have one of the domain's faults above the others."""
    world.need_corrector()
    discrepancies, kinds = [], defaultdict(list)
    for chunks, _ in videos(world, protocol, None, monitor=True):
        faults = world.domain.faults(world, chunks)
        require(faults, f"The world {world.card.name} has no faults that can be told from its pictures alone.")
        discrepancies.append(np.transpose([chunk.discrepancy for chunk in chunks[1:]]))
        for kind, masks in faults.items():
            kinds[kind].append(masks)
    rows: dict[str, Mapping[str, Cell]] = {}
    for kind, batches in kinds.items():
        wrong, eligible = np.concatenate(batches, 1)
        area = _area(np.concatenate(discrepancies), wrong, eligible)
        rows[kind] = {"area_under_ROC": area, "chunks": int((wrong & eligible).sum())}
    return Report("Detection by the discrepancy", {**world_settings(world), **asdict(protocol)}, rows, [INTERVALS])


def _area(score: Any, wrong: Any, eligible: Any) -> Estimate:
    def area(videos: Any) -> float:
        bad, good = (score[videos][(mask & eligible)[videos]] for mask in (wrong, ~wrong))
        return mannwhitneyu(bad, good).statistic / (len(bad) * len(good)) if len(bad) and len(good) else np.nan

    return Estimate.of(np.array([area(videos) for videos in resamples(len(score), 200)]), len(score))

"""A domain's scores for one setting, and paired comparisons of several."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path

from cycleworld_core.cycle.guidance import Guide
from cycleworld_core.domain import Trial
from cycleworld_core.errors import require
from cycleworld_core.evaluation.kept import Kept
from cycleworld_core.evaluation.report import INTERVALS, Cell, Report, world_settings
from cycleworld_core.evaluation.statistics import Tally
from cycleworld_core.evaluation.trials import TEST_SEEDS, Protocol, play, true_chunks
from cycleworld_core.models.world import World
from cycleworld_core.sampling.chunk import Chunk
from cycleworld_core.sampling.guiding import check_guidance

SECONDS = "seconds that it took"
Arm = Guide | tuple[World, Guide | None] | None
"""A guidance method or None for no guidance, optionally with another world of the same domain."""


def videos(
    world: World, protocol: Protocol, guidance: Guide | None, monitor: bool = False
) -> Iterator[tuple[Sequence[Chunk], Trial]]:
    """The protocol's videos, a batch at a time."""
    for seeds in protocol.batches(world):
        trial = world.domain.trial(world, protocol, seeds)
        yield play(world, trial, seeds, guidance, monitor), trial


def measure_scores(world: World, protocol: Protocol, guidance: Guide | None = None) -> dict[str, Tally]:
    return joined([world.domain.score(world, *batch) for batch in videos(world, protocol, guidance)])


def codec_ceiling(world: World, protocol: Protocol) -> dict[str, Tally]:
    """The scores of true videos that have passed through the codec: the best that any generator could get."""
    trials = (world.domain.true_trial(world, protocol, seeds) for seeds in protocol.batches(world))
    return joined([world.domain.score(world, true_chunks(world, trial), trial) for trial in trials])


def joined(batches: Sequence[Mapping[str, Tally]]) -> dict[str, Tally]:
    return {name: Tally.join([batch[name] for batch in batches]) for name in batches[0]}


def score_report(world: World, protocol: Protocol, guidance: Guide | None = None, ceiling: bool = False) -> Report:
    tallies = codec_ceiling(world, protocol) if ceiling else measure_scores(world, protocol, guidance)
    rows: dict[str, dict[str, Cell]] = {name: {"score": tally.estimate()} for name, tally in tallies.items()}
    for name, score in world.domain.scores.items():
        rows[name] |= {"better": score.better, "meaning": score.meaning}
    settings = {**world_settings(world, None if ceiling else guidance), **asdict(protocol)}
    return Report("The truth through the codec" if ceiling else "Scores against the truth", settings, rows, [INTERVALS])


def compare(
    world: World,
    arms: Mapping[str, Arm],
    seeds: int = 64,
    seconds: float = 30.0,
    *,
    switch_every: float = 10.0,
    first_seed: int = TEST_SEEDS,
    title: str = "Comparison",
    keep: Path | None = None,
) -> Report:
    """Score every arm on the same seeds and prompts, and give each one's paired difference from the first.

    keep: a folder in which finished arms wait for the others, so that a stopped comparison goes on from there.
    """
    protocol = Protocol(seeds, seconds, switch_every, first_seed)
    require(isinstance(arms, Mapping) and arms, 'Give the arms by name, as in {"off": None, "CGI": cw.Guidance()}.')
    pairs = {str(name): arm if isinstance(arm, tuple) else (world, arm) for name, arm in arms.items()}
    for name, (other, guidance) in pairs.items():
        require(other.card.domain == world.card.domain, f"The arm {name} is of another domain, with other scores.")
        check_guidance(other, guidance)
    tallies, rows, kept = {}, dict[str, Mapping[str, Cell]](), Kept(keep)
    for name, (other, guidance) in pairs.items():
        measure = partial(_timed_scores, other, protocol, guidance)
        tallies[name] = scores = kept.tallies((world_settings(other, guidance), protocol), measure)
        rows[name] = {
            **{key: scores[key].estimate() for key in world.domain.scores},
            "seconds": scores[SECONDS].total.item(),
        }
    kept.discard()
    first, *others = tallies
    for name in others:
        differences = {key: tallies[name][key].estimate(tallies[first][key]) for key in world.domain.scores}
        rows[f"{name}, minus {first}"] = differences
    settings = {**asdict(protocol), **{name: world_settings(*pair) for name, pair in pairs.items()}}
    directions = "; ".join(f"{key.replace('_', ' ')}: {s.better}" for key, s in world.domain.scores.items())
    return Report(title, settings, rows, [f"{INTERVALS} Differences are paired. Better is, for {directions}."])


def _timed_scores(world: World, protocol: Protocol, guidance: Guide | None) -> dict[str, Tally]:
    began = time.perf_counter()
    return measure_scores(world, protocol, guidance) | {SECONDS: Tally.of([time.perf_counter() - began])}

"""Evaluation in batches beside one video at a time: python benchmarks/batching.py"""

import statistics
import time

import cycleworld_core as cw
from cycleworld_core.evaluation.comparison import measure_scores
from cycleworld_core.evaluation.trials import BATCH, Protocol

SECONDS, ALONE, ROUNDS = 9, 16, 3


def seconds_per_video(world: cw.World, guidance: cw.Guidance | None, protocols: list[Protocol]) -> float:
    began = time.perf_counter()
    for protocol in protocols:
        measure_scores(world, protocol, guidance)
    return (time.perf_counter() - began) / sum(protocol.seeds for protocol in protocols)


if __name__ == "__main__":
    balls = cw.load_world("balls")
    sides = [Protocol(1, SECONDS, first_seed=seed) for seed in range(ALONE)], [Protocol(BATCH, SECONDS, first_seed=0)]
    for name, guide in (("Without CGI", None), ("With CGI", cw.Guidance())):
        rounds = [[seconds_per_video(balls, guide, side) for side in sides] for _ in range(ROUNDS)]  # in turn
        alone, batched = map(statistics.median, zip(*rounds, strict=True))
        print(
            f"{name}: {1000 * alone:.0f} ms a video alone, {1000 * batched:.0f} ms in a batch, {alone / batched:.1f}x"
        )

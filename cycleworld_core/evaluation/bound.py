"""The paper's drift bound (section 3.1), and its measurement in a world with ground truth. Norms are not squared."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from functools import reduce

import torch
from torch import Tensor

from cycleworld_core.cycle.guidance import Guide
from cycleworld_core.errors import require
from cycleworld_core.evaluation.report import Cell, Curve, Report, world_settings
from cycleworld_core.evaluation.statistics import Tally
from cycleworld_core.evaluation.trials import Protocol, play, reverses
from cycleworld_core.models.world import World

VIDEOS = 8  # at a time, since each is held several times over
LARGEST = 1e300  # JSON has no infinity.


def step_bound(c: float, cycle: float, drift: float, epsilon: float) -> float:
    """Theorem 1: e_n ≤ C·(d_cycle + e_{n−1} + ε_R)."""
    return c * (cycle + drift + epsilon)


def growth(c: float, n: int) -> float:
    """C·(Cⁿ − 1)/(C − 1), the sum of C¹ to Cⁿ. It is exact near C = 1, and infinite past the range of a float."""
    require(c > 0 and n >= 0, "C must be above 0, and n cannot be negative.")
    try:
        return float(n) if c == 1 else c * math.expm1(n * math.log(c)) / (c - 1)
    except OverflowError:
        return math.inf


def horizon_bound(c: float, delta: float, epsilon: float, n: int, start: float = 0.0) -> float:
    """Corollary 1: e_n ≤ Cⁿ·e_0 + (δ + ε_R)·growth."""
    power = math.exp(n * math.log(c)) if math.isfinite(total := growth(c, n)) else math.inf
    return _product(start, power) + _product(delta + epsilon, total)


def advantage(c: float, unconstrained: float, constrained: float, n: int) -> float:
    """Proposition 1: how much lower the bound is for a smaller worst cycle distance."""
    return _product(unconstrained - constrained, growth(c, n))


def _product(size: float, factor: float) -> float:
    """0 stays 0, even where the factor is infinite."""
    return size * factor if size else 0.0


def _unrolled(c: float, cycles: Sequence[float], epsilon: float) -> float:
    """Theorem 1, chunk after chunk, with each one's own cycle distance in place of the worst."""
    return reduce(lambda drift, cycle: min(step_bound(c, cycle, drift, epsilon), LARGEST), cycles, 0.0)


@torch.no_grad()
def measure_bound(world: World, protocol: Protocol, guidance: Guide) -> Report:
    """Each video starts from a true chunk, so e_0 = 0."""
    batches = [_terms(world, protocol, seeds, guidance) for seeds in protocol.batches(world, VIDEOS)]
    terms = {key: torch.cat([batch[key] for batch in batches]) for key in batches[0]}
    epsilon, chunks = terms["ε_R"].max().item(), terms["ε_R"].shape[1] + 1
    lines, rows = dict[str, list[float]](), dict[str, dict[str, Cell]]()
    for name in ("CGI off", "CGI on"):
        drift, cycle = terms[f"drift, {name}"], terms[f"cycle, {name}"]
        c = (drift[:, 1:] / terms[f"seen, {name}"]).nan_to_num(0, 0).max().item() or 1.0
        bounds = [min(horizon_bound(c, cycle.max().item(), epsilon, n), LARGEST) for n in range(chunks)]
        by_theorem = [_unrolled(c, video, epsilon) for video in cycle.tolist()]
        lines |= {f"drift, {name}": drift.mean(0).tolist(), f"bound, {name}": bounds}
        rows[name] = {
            "C": c,
            "largest_ε_R": epsilon,
            "δ": cycle.max().item(),
            "mean_cycle_distance": Tally.of(cycle).estimate(),
            "last_drift": Tally.of(drift[:, -1]).estimate(),
            "last_bound": bounds[-1],
            "last_bound_by_theorem": sum(by_theorem) / len(by_theorem),
        }
    if "twin" in terms:
        lines["perturbed simulator"] = terms["twin"].mean(0).tolist()
    seconds = [n * world.chunk_seconds for n in range(chunks)]
    curves = [Curve(name, "distance in latent space", seconds, line) for name, line in lines.items()]
    notes = ["C, ε_R and δ are the largest values seen, so each is only a lower estimate of the true constant."]
    return Report("The drift bound", {**world_settings(world, guidance), **asdict(protocol)}, rows, notes, curves)


def _terms(world: World, protocol: Protocol, seeds: Sequence[int], guidance: Guide) -> dict[str, Tensor]:
    """Distances [videos, chunks], on the part of a chunk that R predicts: all of it, or its last picture."""
    trial = world.domain.true_trial(world, protocol, seeds)
    assert trial.truth is not None
    backwards = list(reverses(world, trial, seeds))
    state = backwards[0][0].target

    def states(chunks: Sequence[Tensor]) -> Tensor:
        return torch.stack([state(x).cpu() for x in chunks], 1)

    def guesses(chunks: Sequence[Tensor]) -> Tensor:
        """R(z_n) for n ≥ 1, with the same ε for true and generated chunks."""
        return states(
            [r.predict(x.to(world.device), noise) for (r, noise), x in zip(backwards, chunks[1:], strict=False)]
        )

    truth, true_guesses = states(trial.truth.unbind(1)), guesses(trial.truth.unbind(1))
    terms = {"ε_R": _distance(true_guesses, truth[:, :-1])}
    if (twin := world.domain.nudged_truth(world, protocol, seeds)) is not None:
        terms["twin"] = _distance(states(twin.unbind(1)), truth)
    for name, guide in (("CGI off", None), ("CGI on", guidance)):
        latents = [chunk.latent for chunk in play(world, trial, seeds, guide)]
        z, seen = states(latents), guesses(latents)
        terms[f"drift, {name}"] = _distance(z, truth)
        terms[f"cycle, {name}"] = _distance(seen, z[:, :-1])
        terms[f"seen, {name}"] = _distance(seen, true_guesses)
    return terms


def _distance(a: Tensor, b: Tensor) -> Tensor:
    return (a - b).flatten(2).norm(dim=2)

"""The paper's drift bound (section 3.1), and its measurement in a world with ground truth. Norms are not squared."""

import math
from dataclasses import asdict, replace

import numpy as np
import torch
from torch import Tensor

from cycleworld_core.cycle.guidance import Guide
from cycleworld_core.cycle.reverse import predecessor
from cycleworld_core.errors import require
from cycleworld_core.evaluation.report import Cell, Report, world_settings
from cycleworld_core.evaluation.statistics import Tally
from cycleworld_core.evaluation.trials import Protocol, encode_truth, protocol_expectation, scored_world, true_start
from cycleworld_core.models.world import World
from cycleworld_core.sampling.generation import generate
from cycleworld_core.sampling.rollout import Rollout
from cycleworld_core.simulators import balls

NUDGE = 1 / 512  # of the perturbed simulator's start: a quarter of a scored pixel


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
    return (start and start * power) + (delta + epsilon and (delta + epsilon) * total)


def advantage(c: float, unconstrained: float, constrained: float, n: int) -> float:
    """Proposition 1: how much lower the bound is for a smaller worst cycle distance."""
    return unconstrained - constrained and (unconstrained - constrained) * growth(c, n)


@torch.no_grad()
def measure_bound(world: World, protocol: Protocol, guidance: Guide) -> Report:
    """Each video starts from an encoded true chunk, so e_0 = 0."""
    world, seeds = scored_world(world), protocol.all_seeds
    expected, timelines = protocol_expectation(world, protocol), [protocol.timeline(seed) for seed in seeds]
    start, chunks = true_start(expected, protocol.first_seed), expected.gravity.shape[1]

    def simulated(state: balls.State) -> Tensor:
        path, _ = balls.simulate(state, expected.gravity.repeat(balls.CHUNK, 1))
        return encode_truth(world, path, expected.present).cpu().unflatten(1, (chunks, -1))

    def backwards(z: Tensor) -> Tensor:
        """R(z_n) for n ≥ 1, with the same ε for true and generated chunks."""
        probe, guesses = Rollout(world, seeds, start=z[:, 0]), []
        for n in range(1, chunks):
            prompts = [timeline.at((n - 1) * world.chunk_seconds) for timeline in timelines]
            guesses.append(predecessor(probe.reverse(prompts), z[:, n].to(world.device), probe.noise("bound", n)).cpu())
        return torch.stack(guesses, 1)

    truth = simulated(start)
    true_guesses = backwards(truth)
    epsilon = _distance(true_guesses, truth[:, :-1])
    nudged = start.position + np.random.default_rng(0).normal(0, NUDGE, start.position.shape)
    curves = {"perturbed simulator": _distance(simulated(replace(start, position=nudged)), truth).mean(0).tolist()}
    rows: dict[str, dict[str, Cell]] = {}
    for name, guide in (("CGI off", None), ("CGI on", guidance)):
        rollout = Rollout(world, seeds, start=truth[:, 0], monitor=False, decode=False)
        list(generate(world, timelines, guidance=guide, rollout=rollout))
        z = rollout.latents.unflatten(1, (chunks, -1))
        guesses, drift = backwards(z), _distance(z, truth)
        cycle = _distance(guesses, z[:, :-1])
        c = (drift[:, 1:] / _distance(guesses, true_guesses)).max().item()
        bounds = [horizon_bound(c, cycle.max().item(), epsilon.max().item(), n) for n in range(chunks)]
        curves |= {f"drift, {name}": drift.mean(0).tolist(), f"bound, {name}": [min(b, 1e300) for b in bounds]}
        rows[name] = {
            "C": c,
            "largest_ε_R": epsilon.max().item(),
            "δ": cycle.max().item(),
            "mean_cycle_distance": Tally.of(cycle.numpy()).estimate(),
            "last_drift": Tally.of(drift[:, -1].numpy()).estimate(),
            "last_bound": min(bounds[-1], 1e300),
        }
    notes = ["C, ε_R and δ are the largest values seen, so each is only a lower estimate of the true constant."]
    return Report("The drift bound", {**world_settings(world, guidance), **asdict(protocol)}, rows, notes, curves)


def _distance(a: Tensor, b: Tensor) -> Tensor:
    return (a - b).flatten(2).norm(dim=2)

"""CGI on data that is not ours, and on an irreversible process: python benchmarks/other_data.py OUT

It needs `pip install gymnasium`. Each data set becomes a world through the `custom` recipe. Held-out trajectories
give the first chunk, and the error is that of the following ones, in standard deviations of the data.
"""

import sys
from dataclasses import replace
from pathlib import Path

import gymnasium
import numpy as np
import torch

import cycleworld_core as cw
from cycleworld_core.domains.custom.recipe import CustomRecipe
from cycleworld_core.evaluation.statistics import Tally
from cycleworld_core.training.recipes import PENDULUM

TRAINING, HELD_OUT, STEPS = 1000, 256, 48


def acrobot() -> np.ndarray:
    """Gymnasium's double pendulum without torque, sampled every 0.05 s."""
    task, runs = gymnasium.make("Acrobot-v1").unwrapped, []
    task.dt = 0.05
    for seed in range(TRAINING + HELD_OUT):
        task.reset(seed=seed, options={"low": -1.0, "high": 1.0})
        runs.append([task.step(1)[0] for _ in range(STEPS)])
    return np.array(runs, float)


def diffusion() -> np.ndarray:
    """Heat spreading along a ring of eight cells, under random kicks: it forgets its past."""
    rng = np.random.default_rng(0)
    states = [rng.normal(0, 3, (TRAINING + HELD_OUT, 8))]
    for _ in range(STEPS - 1):
        x = states[-1]
        states.append(x + 0.1 * (np.roll(x, 1, 1) - 2 * x + np.roll(x, -1, 1)) + rng.normal(0, 0.05, x.shape))
    return np.stack(states, 1)


def errors(world: cw.World, truth: torch.Tensor, guidance: cw.Guidance | None) -> Tally:
    rollout = cw.Rollout(world, range(len(truth)), start=truth[:, :3], monitor=False)
    for _ in range(STEPS // 12 - 1):
        rollout.step("go", guidance)
    return Tally.of((rollout.latents - truth)[:, 3:].flatten(1).square().mean(1).sqrt().numpy())


if __name__ == "__main__":
    out = Path(sys.argv[1])
    out.mkdir(parents=True, exist_ok=True)
    for make in (acrobot, diffusion):
        name, data = make.__name__, make()
        np.save(out / f"{name}.npy", data[:TRAINING])
        recipe = CustomRecipe(out / f"{name}.npy", network=PENDULUM.network)
        world = cw.load_world(replace(recipe, generator=replace(recipe.generator, steps=3000)).train(out / name))
        truth = world.codec.encode(torch.tensor(data[TRAINING:]))
        off = errors(world, truth, None)
        print(f"{name}: error {off.estimate():.4f} with CGI off; default {cw.default_guidance(world)}")
        for target in ("noisy", "clean"):
            change = errors(world, truth, cw.Guidance(target=target)).estimate(minus=off)
            print(f"  change with target={target}: {change:+.4f}")

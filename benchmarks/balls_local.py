"""Does a local corrector help in `balls`? python benchmarks/balls_local.py OUT

It is fitted on true clips, resumably, which takes about 40 minutes on one core.
"""

import sys
from dataclasses import replace
from pathlib import Path

import cycleworld_core as cw
from cycleworld_core.domains.balls.clips import BallClips
from cycleworld_core.domains.balls.codec import MAP
from cycleworld_core.domains.custom.corrector import StepFitting, train_steps
from cycleworld_core.evaluation.trials import Protocol
from cycleworld_core.evaluation.tuning import tune_scale, with_pairing
from cycleworld_core.models.corrector import LocalCorrector, Pairing
from cycleworld_core.models.local import LocalNetwork
from cycleworld_core.sampling.calibration import measure_scales
from cycleworld_core.training.fitting import held_out_errors
from cycleworld_core.training.folder import Compute, open_folder

FITTING = StepFitting(15_000, width=96, unrolled=0.1)

if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    world = cw.load_world("balls")
    config = replace(FITTING.network(world), patch=MAP)  # A place is one ball, and its neighbours are the others.
    with open_folder(Path(sys.argv[1]), "a local corrector of balls", Compute(precision="float32")) as folder:
        start = folder.fresh("local", lambda: LocalNetwork(config))
        corrector = LocalCorrector(folder.stage("local", train_steps, start, FITTING, source=BallClips()))
    print("R's error, and that of repetition:", *held_out_errors(corrector, BallClips(chunks=80), "cpu"))

    world, guidance = with_pairing(world, corrector, Pairing()), cw.Guidance(window=(4, 4), target="clean")
    scale = tune_scale(world, guidance, measure_scales(world, share=1)["clean"], Protocol(32, 30, first_seed=0))
    arms = {"off": None, "local R": replace(guidance, scale=scale)}
    print(cw.compare(world, arms, 128, 60, title=f"A switch every 10 s, at the step scale {scale}"))
    print(cw.compare(world, arms, 32, 120, switch_every=120, title="Steady gravity"))

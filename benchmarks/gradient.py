"""Does D's gradient point to the truth in `balls`? python benchmarks/gradient.py [CORRECTOR]

G continues true chunks, so the right answer is known. At each denoising step, the direction in which guidance would
move G's estimate is compared with the direction to that answer.
"""

import sys
from functools import partial

import torch
from torch import Tensor

import cycleworld_core as cw
from cycleworld_core.domains.balls.clips import BallClips
from cycleworld_core.evaluation.report import Cell, Report
from cycleworld_core.evaluation.statistics import Estimate, Tally

CHUNKS = 512
UNSEEN = 10**9  # a training step that no recipe reaches, whose clips come from simulations of their own
NUDGE = 0.01  # of z, for a finite difference


def mean(x: Tensor) -> Estimate:
    return Tally.of(x.numpy()).estimate()


def norm(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=(1, 2, 3, 4), keepdim=True)


@torch.no_grad()
def measure(world: cw.World) -> Report:
    torch.manual_seed(0)
    clips, rows = BallClips().clips(UNSEEN, CHUNKS, 2, steady=False), dict[str, dict[str, Cell]]()
    (previous, truth), reverse = clips.latents.unbind(1), world.need_corrector().given(clips.text[:, 0])
    whole = partial(cw.cycle_discrepancy, reverse, previous=previous, noise=torch.randn_like(truth))

    def probe(z: Tensor, step: cw.Step) -> Tensor:
        x = step.denoise(z)
        direct, nearest = (torch.func.grad(lambda x, s=skip: whole(x, skip=s).sum())(x) for skip in (0, 2))
        through = torch.func.grad(lambda z: whole(step.denoise(z)).sum())(z)
        moves = {
            "cosine, clean": -direct,
            "cosine, nearest frame only": -nearest,
            "cosine, through G": step.denoise(z - NUDGE * through / norm(through)) - x,
        }
        rows[f"step {step.number}"] = {
            "D": mean(whole(x)),
            **{name: mean(torch.cosine_similarity(m.flatten(1), (truth - x).flatten(1))) for name, m in moves.items()},
            "length that survives G": mean(norm(through) / norm(direct)),
        }
        return x

    cw.Rollout(world, range(CHUNKS), start=previous).denoise(clips.text[:, 1], probe)
    return Report("D's gradient", {"chunks": CHUNKS}, {**rows, "the true chunk": {"D": mean(whole(truth))}})


if __name__ == "__main__":
    print(measure(cw.load_world("balls", corrector=sys.argv[1] if sys.argv[1:] else None)).markdown())

"""What each stage of the paper's pipeline learns, on `balls`: python benchmarks/stages.py OUT

It trains the recipe `distilled` into OUT, or resumes it, and scores each stage's result beside its start.
"""

import sys
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

import cycleworld_core as cw
from cycleworld_core.cycle.reverse import predecessor
from cycleworld_core.domains.balls.clips import BallClips
from cycleworld_core.domains.balls.codec import BallCodec, to_maps
from cycleworld_core.domains.balls.domain import SIZE
from cycleworld_core.domains.balls.scores import intact_pictures
from cycleworld_core.domains.balls.tracking import track
from cycleworld_core.evaluation.comparison import codec_ceiling, measure_scores
from cycleworld_core.evaluation.report import Cell, Report
from cycleworld_core.evaluation.statistics import Tally
from cycleworld_core.evaluation.trials import Protocol
from cycleworld_core.models.corrector import PaperCorrector
from cycleworld_core.models.transformer import CausalWan
from cycleworld_core.training.data.clips import Clips
from cycleworld_core.training.data.prompts import read_stories
from cycleworld_core.training.folder import open_folder
from cycleworld_core.training.job import Job
from cycleworld_core.training.recipes import DISTILLED
from cycleworld_core.training.stages import ode
from cycleworld_core.training.stages.self_forcing import Supervision, train_self_forcing
from cycleworld_core.worlds.parts import load_part

PROTOCOL = Protocol(seeds=128, seconds=5)
UNSEEN = 10**9  # a training step that no recipe reaches, whose clips come from simulations of their own
Row = dict[str, Cell]


def supervision_of(out: Path, world: cw.World) -> Supervision:
    teacher = load_part(out / "teacher" / "result", CausalWan)
    return Supervision(read_stories(world, None), window_chunks=DISTILLED.window_chunks, teacher=teacher)


def teacher_scores(teacher: CausalWan, clips: Clips) -> Row:
    clean, sigma = clips.latents.flatten(1, 2), 0.8
    noisy = torch.lerp(clean, torch.randn_like(clean), sigma)
    estimate = teacher.denoise(noisy, 1000 * sigma, sigma, teacher.read(clips.text[:, 0]))
    return {"error": Tally.of((estimate - clean).square().flatten(1).numpy()).estimate()}


def reverse_scores(world: cw.World, network: CausalWan, clips: Clips) -> Row:
    (previous, x), reverse = clips.latents.unbind(1), PaperCorrector(network).given(clips.text[:, 0])
    guess, present = predecessor(reverse, x, torch.randn_like(x)), to_maps(previous).amax((1, 3, 4)) > 1
    intact = intact_pictures(track(world.codec.frames(guess, (SIZE, SIZE), {}).numpy()), present.numpy())
    return {
        "error": Tally.of((guess - previous).square().flatten(1).numpy()).estimate(),
        "intact": Tally.of(intact).estimate(),
    }


def jump_scores(world: cw.World, network: CausalWan, pairs: ode.Trajectories, reverse: bool) -> Row:
    """The error of one jump from pure noise to the end of the teacher's trajectory."""
    errors = []
    for states, text in map(pairs.get, range(pairs.count)):
        x = (states.flip(1) if reverse else states).float()
        errors.append(ode.ode_loss(network, world.card.sampler, x[:1], torch.ones(1), text[None], x[-1:]).item())
    return {"jump_error": Tally.of(errors).estimate()}


def forward_scores(world: cw.World, generator: CausalWan) -> Row:
    scores = measure_scores(replace(world, generator=generator), PROTOCOL)
    return {name: scores[name].estimate() for name in ("intact", "fault_rate", "physics_error")}


@torch.no_grad()
def measure(out: Path, world: cw.World) -> Report:
    def result(stage: str) -> CausalWan:
        return load_part(out / stage / "result", CausalWan)

    torch.manual_seed(0)
    clips, rows = BallClips().clips(UNSEEN, 512, 2, steady=True), dict[str, Row]()
    for name, codec in (("codec, untrained", BallCodec(world.codec.config)), ("codec", world.codec)):
        rows[name] = {"intact": codec_ceiling(replace(world, codec=codec), Protocol(16, 5))["intact"].estimate()}
    rows["teacher, untrained"] = teacher_scores(CausalWan(world.generator.config), clips)
    rows["teacher"] = teacher_scores(result("teacher"), clips)
    for stage in ("teacher", "ode_forward", "dmd_forward", "baseline", "ccl"):
        rows[f"G: {stage}"] = forward_scores(world, result(stage))
    for stage in ("teacher", "ode_reverse", "dmd_reverse"):
        rows[f"R: {stage}"] = reverse_scores(world, result(stage), clips)
    with TemporaryDirectory() as folder:
        sampling = replace(DISTILLED.ode_pairs, pairs=256)
        pairs = ode.trajectories(Job(Path(folder), UNSEEN), world, supervision_of(out, world), sampling)
        for row in ("G: teacher", "G: ode_forward", "R: teacher", "R: ode_reverse"):
            rows[row] |= jump_scores(world, result(row[3:]), pairs, reverse=row[0] == "R")
    return Report("What each stage learns", vars(PROTOCOL), rows)


def with_a_good_corrector(out: Path, world: cw.World) -> Report:
    """The distilled R is as weak as G. That of `balls` reads the same code, and has learned from true clips."""
    start, config = load_part(out / "dmd_forward" / "result", CausalWan), replace(DISTILLED.ccl, cycle_scale=3)
    student = replace(world, corrector=cw.load_world("balls").corrector)
    with open_folder(out, "a world of balls", DISTILLED.compute) as folder:
        folder.job = replace(folder.job, draws="ccl")
        tuned = folder.stage(
            "ccl-balls", train_self_forcing, start, config, world=student, supervision=supervision_of(out, world)
        )
    arms = {"baseline": cw.load_world(out, variant="baseline"), "ccl": world}
    arms["ccl, with the corrector of balls"] = replace(world, generator=tuned)
    return cw.compare(world, {name: (w, None) for name, w in arms.items()}, 128, 60, title="CCL on a weak generator")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    trained = cw.load_world(DISTILLED.train(Path(sys.argv[1])))
    for report in (measure, with_a_good_corrector):
        print(report(Path(sys.argv[1]), trained).markdown(), end="\n\n")

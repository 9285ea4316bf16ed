"""What can be measured on long videos that have no truth: drift of colour and contrast, and the amount of motion."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import asdict

import numpy as np
from numpy.typing import NDArray
from tqdm.auto import tqdm

from cycleworld_core.cycle.guidance import Guide
from cycleworld_core.evaluation.comparison import joined
from cycleworld_core.evaluation.report import INTERVALS, Cell, Report, world_settings
from cycleworld_core.evaluation.statistics import Tally
from cycleworld_core.evaluation.trials import Protocol
from cycleworld_core.models.world import World
from cycleworld_core.sampling.generation import generate
from cycleworld_core.sampling.timeline import Timeline

MEANING = (
    "In levels of 0 to 255. Colour drift and contrast drift are the changes of the mean colour and of the standard "
    "deviation, from a video's first tenth to its last. Motion is the mean change from picture to picture in the last "
    "tenth. Less drift is no gain if the motion falls with it."
)


def appearance(pictures: NDArray[np.uint8]) -> NDArray[np.float64]:
    """The mean red, green and blue of [pictures, height, width, 3], their contrast and their motion."""
    x = pictures.astype(np.float32)
    colour = x.mean((0, 1, 2), dtype=np.float64)
    return np.array([*colour, x.mean(-1).std((1, 2)).mean(), abs(np.diff(x, axis=0)).mean()])


def drift_of(chunks: Sequence[NDArray[np.float64]]) -> dict[str, Tally]:
    """From the `appearance` of each chunk of one video."""
    tenth = max(1, len(chunks) // 10)
    first, last = np.mean(chunks[:tenth], 0), np.mean(chunks[-tenth:], 0)
    change = abs(last - first)
    scores = {"colour_drift": change[:3].mean(), "contrast_drift": change[3], "motion": last[4]}
    return {name: Tally.of([value]) for name, value in scores.items()}


def compare_appearance(world: World, guidance: Guide, prompts: Sequence[str], protocol: Protocol) -> Report:
    """The same seeds without and with guidance, each under one prompt."""

    def video(seed: int, guide: Guide | None) -> dict[str, Tally]:
        timeline = Timeline({0: random.Random(seed).choice(prompts)}, protocol.seconds)
        return drift_of([appearance(chunk.frames) for chunk in generate(world, timeline, seed, guide)])

    off, on = (
        joined([video(seed, guide) for seed in tqdm(protocol.all_seeds, name, unit="video", leave=False)])
        for name, guide in (("off", None), ("CGI", guidance))
    )
    rows: dict[str, Mapping[str, Cell]] = {
        "off": {name: off[name].estimate() for name in off},
        "CGI": {name: on[name].estimate() for name in off},
        "CGI, minus off": {name: on[name].estimate(minus=off[name]) for name in off},
    }
    settings = {**world_settings(world, guidance), **asdict(protocol)}
    return Report(f"Videos of {protocol.seconds:g} s", settings, rows, [MEANING, INTERVALS])

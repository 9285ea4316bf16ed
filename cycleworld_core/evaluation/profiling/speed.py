"""Timing each stage of generation."""

import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from tqdm.auto import trange

from cycleworld_core.cycle.guidance import Guide
from cycleworld_core.errors import require_number
from cycleworld_core.evaluation.report import Cell, Report, world_settings
from cycleworld_core.io.video import VideoWriter
from cycleworld_core.models.world import World
from cycleworld_core.sampling.rollout import Rollout

MODES = {
    "unguided": ("context pass", "denoising", "decoding"),
    "unguided, as in the app": ("context pass", "denoising", "decoding", "discrepancy", "video encoding"),
    "guided": ("context pass", "guided denoising", "decoding"),
    "guided, as in the app": ("context pass", "guided denoising", "decoding", "discrepancy", "video encoding"),
}


@torch.no_grad()
def time_stages(world: World, guidance: Guide | None, chunks: int = 20) -> Report:
    """Medians over `chunks` chunks, once the context is full and the kernels are warm."""
    require_number("chunks", chunks, 1, 100_000, whole=True)
    seconds: dict[str, list[float]] = defaultdict(list)

    @contextmanager
    def timed(stage: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        if world.device.type != "cpu":
            torch.accelerator.synchronize(world.device)
        seconds[stage].append(time.perf_counter() - began)

    sampler, (first, *others) = world.card.sampler, world.card.examples
    rollout, warm = Rollout(world), sampler.context_frames // sampler.chunk_frames + 1
    with timed("first chunk"):
        rollout.step(first)
    with (
        TemporaryDirectory() as folder,
        closing(VideoWriter(Path(folder, "v.mp4"), world.card.size, world.card.fps)) as video,
    ):
        for n in trange(warm + chunks, leave=False, unit="chunk"):
            if n == warm:
                seconds = defaultdict(list, {"first chunk": seconds["first chunk"]})
            with timed("context pass"):
                rollout.prepare(first)
            with timed("denoising"):
                chunk = rollout.denoise(first)
            if guidance:
                with timed("guided denoising"):
                    rollout.denoise(first, guidance)
            if world.corrector:
                with timed("discrepancy"):
                    rollout.measure(chunk.prompts, "monitor")(chunk.latent)
            with timed("decoding"):
                frames = rollout.frames(chunk)
            if world.has_pictures:
                with timed("video encoding"):
                    video.write(frames)
            rollout.commit(chunk)
    for prompt in ([*others, first] * 3)[: 3 * bool(others)]:
        with timed("text"):
            world.text_encoder.embed(world.text_encoder.read(prompt, False).text)
        with timed("switch"):
            rollout.prepare(prompt)
        rollout.commit(rollout.denoise(prompt, last_step=1))

    median = {stage: statistics.median(times) for stage, times in seconds.items()}
    median["text"] = seconds["text"][0] if others else 0  # Later ones may come from a cache.
    rows: dict[str, dict[str, Cell]] = {stage: {"ms": 1000 * value} for stage, value in median.items()}
    for mode, stages in MODES.items():
        if stages[1] in median:
            total = sum(median.get(stage, 0) for stage in stages)
            speed = world.chunk_seconds / total
            counts = " + ".join(stage for stage in stages if stage in median)
            rows[mode] = {"ms": 1000 * total, "fps": speed * world.card.fps, "times_real_time": speed, "counts": counts}
    hardware = (
        torch.cuda.get_device_name(world.device)
        if world.device.type == "cuda"
        else f"{torch.get_num_threads()} threads"
    )
    settings = {**world_settings(world, guidance), "hardware": hardware, "precision": world.precision, "chunks": chunks}
    return Report("Time per chunk", settings, rows)

"""Timing generation: stage by stage, and in whole chunks."""

import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import cycle, islice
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

TOTALS = {
    "unguided": ("context pass", "denoising", "decoding"),
    "unguided, as in the app": ("context pass", "denoising", "decoding", "discrepancy", "video encoding"),
    "guided": ("context pass", "guided denoising", "decoding"),
    "guided, as in the app": ("context pass", "guided denoising", "decoding", "discrepancy", "video encoding"),
}


def now(device: torch.device) -> float:
    """The time once the device has finished its work."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def hardware(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else f"{torch.get_num_threads()} threads"


def matmul_peak(device: torch.device, dtype: torch.dtype) -> float:
    """FLOP/s of large matrix products, kept up for a second, since a GPU at its power limit slows down."""
    n = 2048 if device.type == "cpu" else 8192
    seconds: list[float] = []
    a, b = torch.randn(2, n, n, device=device, dtype=dtype)
    while sum(seconds) < 1 or len(seconds) < 3:
        began = now(device)
        for _ in range(4):
            torch.mm(a, b)
        seconds.append(now(device) - began)
    return 4 * 2 * n**3 / statistics.median(seconds)


def time_chunks(world: World, guidance: Guide | None, chunks: int = 20, monitor: bool = False) -> dict[str, Cell]:
    """Whole chunks, from the prompt to pictures on the CPU, once the context is full and the kernels are warm."""
    require_number("chunks", chunks, 1, 100_000, whole=True)
    sampler, prompt, cuda = world.card.sampler, world.card.examples[0], world.device.type == "cuda"
    rollout = Rollout(world, monitor=monitor)
    if cuda:
        torch.cuda.reset_peak_memory_stats(world.device)
    for _ in range(sampler.context_frames // sampler.chunk_frames):
        rollout.step(prompt)
    rollout.step(prompt, guidance)
    seconds = [rollout.step(prompt, guidance).compute_seconds for _ in trange(chunks, leave=False, unit="chunk")]
    median = statistics.median(seconds)
    return {
        "ms": 1000 * median,
        "slowest_ms": 1000 * max(seconds),
        "fps": world.chunk_pictures / median,
        "peak_gib": torch.cuda.max_memory_allocated(world.device) / 2**30 if cuda else None,
    }


@torch.no_grad()
def time_stages(world: World, guidance: Guide | None, chunks: int = 20) -> Report:
    """Medians over `chunks` chunks, once the context is full and the kernels are warm."""
    require_number("chunks", chunks, 1, 100_000, whole=True)
    seconds: dict[str, list[float]] = defaultdict(list)

    @contextmanager
    def timed(stage: str) -> Iterator[None]:
        began = now(world.device)
        yield
        seconds[stage].append(now(world.device) - began)

    sampler, (first, *others) = world.card.sampler, world.card.examples
    rollout, warm = Rollout(world), sampler.context_frames // sampler.chunk_frames + 1
    actions = world.typical_actions()
    with timed("first chunk"):
        rollout.step(first, actions=actions)
    with TemporaryDirectory() as folder, ExitStack() as stack:
        if world.has_pictures:
            video = stack.enter_context(closing(VideoWriter(Path(folder, "v.mp4"), world.card.size, world.card.fps)))
        for n in trange(warm + chunks, leave=False, unit="chunk"):
            if n == warm:
                seconds = defaultdict(list, {"first chunk": seconds["first chunk"]})
            with timed("context pass"):
                rollout.prepare(first, actions)
            with timed("denoising"):
                chunk = rollout.denoise(first, actions=actions)
            if guidance:
                with timed("guided denoising"):
                    rollout.denoise(first, guidance, actions=actions)
            if world.corrector:
                with timed("discrepancy"):
                    rollout.measure(chunk.prompts, "monitor", actions=chunk.actions)(chunk.latent)
            with timed("decoding"):
                frames = rollout.frames(chunk)
            if world.has_pictures:
                with timed("video encoding"):
                    video.write(frames)
            rollout.commit(chunk)
    switches = islice(cycle([*others, first]), 3) if others else ()
    for prompt in switches:
        with timed("text"):
            world.text_encoder.embed(world.text_encoder.read(prompt, False).text)
        with timed("switch"):
            rollout.prepare(prompt, actions)
        rollout.commit(rollout.denoise(prompt, actions=actions, last_step=1))

    median = {stage: statistics.median(times) for stage, times in seconds.items()}
    median["text"] = seconds["text"][0] if others else 0  # Later ones may come from a cache.
    rows: dict[str, dict[str, Cell]] = {stage: {"ms": 1000 * value} for stage, value in median.items()}
    for mode, stages in TOTALS.items():
        if stages[1] in median:
            total = sum(median.get(stage, 0) for stage in stages)
            speed = world.chunk_seconds / total
            counts = " + ".join(stage for stage in stages if stage in median)
            rows[mode] = {"ms": 1000 * total, "fps": speed * world.card.fps, "times_real_time": speed, "counts": counts}
    machine = {"hardware": hardware(world.device), "precision": world.precision, "chunks": chunks}
    return Report("Time per chunk", world_settings(world, guidance) | machine, rows)

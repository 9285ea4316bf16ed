"""A training folder: one sub-folder per stage, each made once and checked against the recipe."""

import copy
import json
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass, field, is_dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch

from cycleworld_core.errors import require
from cycleworld_core.evaluation import tuning
from cycleworld_core.evaluation.trials import Protocol
from cycleworld_core.io.files import claimed, holds_files, read_json, write_json
from cycleworld_core.io.video import write_video
from cycleworld_core.models.corrector import Corrector, Pairing
from cycleworld_core.models.transformer import CausalWan
from cycleworld_core.models.world import World
from cycleworld_core.processes import process_group, rank, together
from cycleworld_core.randomness import seed_for
from cycleworld_core.sampling.generation import generate
from cycleworld_core.sampling.timeline import Timeline
from cycleworld_core.training.job import Job
from cycleworld_core.worlds.acceleration import can_compile
from cycleworld_core.worlds.devices import choose_device
from cycleworld_core.worlds.loading import load_world
from cycleworld_core.worlds.parts import Part, load_part, save_part
from cycleworld_core.worlds.saving import building, generator_id, save_corrector, save_world

FORMAT = 1
MARKER, SETTINGS = "training.json", "settings.json"


@dataclass(frozen=True)
class Compute:
    """Only the seed is part of the recipe: the rest may change when a run is resumed."""

    seed: int = 0
    device: str | None = None
    """By default the CPU for small worlds, and CUDA for full-size ones."""
    precision: Literal["auto", "bfloat16", "float32"] = "auto"
    """auto takes bfloat16 on CUDA and on CPUs that have instructions for it."""
    compile: bool = False
    recompute: bool = False
    """Gradient checkpointing."""
    save_every: int = 500


@dataclass
class Workshop:
    job: Job
    settings: dict[str, Any] = field(default_factory=dict)
    """Of every stage so far, since each stage depends on those before it."""
    inherited: list[Path] = field(default_factory=list)
    """Parts that the finished world takes over from the one that it was tuned from."""

    def enter(self, name: str, settings: object) -> Job:
        """Refuse a stage's folder if it was begun under other settings."""
        self.note(name, settings)
        job, path = replace(self.job, folder=self.job.folder / name), self.job.folder / name / SETTINGS
        if path.exists():
            old = read_json(path)
            changes = [
                f"{key} was {old[key]} and is now {new}"
                for key, new in self.settings.items()
                if old.get(key, new) != new
            ]
            require(
                not changes,
                f"The recipe has changed since {job.folder} was begun: {'; '.join(changes[:3])}. "
                "Restore it, train into a new folder, or delete the folders of that stage and all later ones.",
            )
        together()
        if rank() == 0 and getattr(settings, "steps", True):
            job.folder.mkdir(exist_ok=True)
            write_json(path, self.settings)
        return job

    def fresh(self, name: str, build: Callable[[], Part]) -> Part:
        """An untrained part, the same at every start."""
        torch.manual_seed(seed_for(self.job.seed, name))
        return build()

    def note(self, name: str, settings: object) -> None:
        plain = asdict(settings) if is_dataclass(settings) and not isinstance(settings, type) else settings
        self.settings |= _flat(name, json.loads(json.dumps(plain, default=str)))

    def stage(self, name: str, settings: Any, start: Part, train: Callable[[Job], Part]) -> Part:
        """The stage's result: `start` if it has no steps, from disk if it is finished, and trained otherwise."""
        job = self.enter(name, settings)
        if not settings.steps:
            return start
        if not (job.folder / "result" / "config.json").exists():
            part = train(job)
            if rank() == 0:
                save_part(part, job.folder / "result")
            together()
        return load_part(job.folder / "result", type(start), next(start.parameters()).dtype)

    def sample(self, name: str, world: World) -> None:
        """A video that shows what the stage made."""
        path = self.job.folder / name / "sample.mp4"
        if rank() == 0 and world.has_pictures and path.parent.is_dir() and not path.exists():
            world = replace(world, generator=self.job.frozen(world.generator), corrector=None)
            world.codec.to(self.job.device)
            chunks = generate(world, Timeline({0: world.card.examples[0]}))
            write_video(path, (chunk.frames for chunk in chunks), world.card.size, world.card.fps)

    def finish(self, world: World, protocol: Protocol, variants: Mapping[str, CausalWan] | None = None) -> Path:
        """Write the world, and measure the step scales with the weights as they were stored."""
        target = self.job.folder / "world"
        dtype = torch.bfloat16 if world.card.needs_gpu else torch.float16
        if rank() == 0:
            with building(target) as folder:
                save_world(world, folder, dtype, variants)
                for part in self.inherited:
                    shutil.copytree(part, folder / part.name)
                if world.corrector:
                    stored = (load_world(folder, variant=v, device=self.job.device) for v in (None, *(variants or ())))
                    pairings = {generator_id(each): pair(each, world.corrector, protocol) for each in stored}
                    save_corrector(world.corrector, world.card, pairings, folder / "corrector", dtype)
        together()
        return target


def pair(world: World, corrector: Corrector, protocol: Protocol) -> Pairing:
    network = copy.deepcopy(corrector.network).to(world.generator.proj_out.weight)
    network.recompute = world.generator.recompute
    return tuning.pair(world, replace(corrector, network=network), protocol)


@contextmanager
def open_workshop(out: Path, making: str, compute: Compute, needs_gpu: bool) -> Iterator[Workshop]:
    """A folder serves one kind of work, since the stages of different kinds share names."""
    require(compute.save_every > 0, "save_every must be 1 or more.")
    with (
        process_group(choose_device(compute.device, needs_gpu)) as device,
        claimed(out) if rank() == 0 else nullcontext(),
    ):
        if rank() == 0:
            if (out / MARKER).exists():
                made = read_json(out / MARKER, FORMAT).get("making")
                require(made == making, f"The folder {out} is for training {made}, not {making}. Choose a new one.")
            else:
                require(not holds_files(out), f"The folder {out} holds other files. Train into a new or empty one.")
                write_json(out / MARKER, {"format": FORMAT, "making": making})
        together()
        precision = compute.precision
        if precision == "auto":
            able = device.type == "cuda" or (device.type == "cpu" and torch.cpu._is_avx512_bf16_supported())
            precision = "bfloat16" if able else "float32"
        compiling = compute.compile and can_compile(device)
        job = Job(out, compute.seed, str(device), precision, compiling, compute.recompute, compute.save_every)
        torch.set_flush_denormal(True)  # They make a CPU several times slower.
        try:
            yield Workshop(job, {"seed": compute.seed})
        finally:
            torch.set_flush_denormal(False)


def _flat(prefix: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        return {prefix: value}
    return {key: leaf for name, inner in value.items() for key, leaf in _flat(f"{prefix}.{name}", inner).items()}

"""A training folder: one sub-folder per stage, each made once and checked against the recipe."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass, field, is_dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import torch

from cycleworld_core.errors import require
from cycleworld_core.io.files import claimed, holds_files, read_json, write_json
from cycleworld_core.io.video import write_video
from cycleworld_core.models.world import World
from cycleworld_core.processes import process_group, rank, together
from cycleworld_core.randomness import seed_for
from cycleworld_core.sampling.generation import generate
from cycleworld_core.sampling.timeline import Timeline
from cycleworld_core.training.job import Job
from cycleworld_core.training.settings import Range, Settings
from cycleworld_core.worlds import catalogue, hub
from cycleworld_core.worlds.acceleration import can_compile
from cycleworld_core.worlds.devices import choose_device
from cycleworld_core.worlds.parts import Part, load_part, save_part

FORMAT = 1
MARKER, SETTINGS = "training.json", "settings.json"


@dataclass(frozen=True)
class Compute(Settings):
    """Only the seed is part of the recipe: the rest may change when a run is resumed."""

    seed: Annotated[int, Range(-(2**63), 2**63)] = 0
    device: str | None = None
    """By default the CPU for small worlds, and CUDA for full-size ones."""
    precision: Literal["auto", "bfloat16", "float32"] = "auto"
    """auto takes bfloat16 on CUDA and on CPUs that have instructions for it."""
    compile: bool = False
    recompute: bool = False
    """Gradient checkpointing."""
    save_every: Annotated[int, Range(1, 10**8)] = 500


@dataclass
class TrainingFolder:
    job: Job
    settings: dict[str, Any] = field(default_factory=dict)
    """Of every stage so far, since each stage depends on those before it."""

    @property
    def path(self) -> Path:
        return self.job.folder

    def stage(self, name: str, train: Callable[..., Part], start: Part, config: Any, **inputs: Any) -> Part:
        """The result of `train(job, start, config=config, **inputs)`, frozen, in float32 and on the CPU.

        A stage without steps gives `start`, a finished one is read from disk, and an unfinished one resumes.
        """
        job = self.enter(name, config)
        if not config.steps:
            return start
        finished = (job.folder / "result" / "config.json").exists()
        together()  # All processes have looked before the first one writes.
        if not finished:
            part = train(job, start, config=config, **inputs)
            if rank() == 0:
                save_part(part, job.folder / "result")
            together()
        return load_part(job.folder / "result", type(start))

    def enter(self, name: str, settings: object) -> Job:
        """A stage's job. Its folder is refused if it was begun under other settings."""
        self.note(name, settings)
        job, path = replace(self.job, folder=self.path / name), self.path / name / SETTINGS
        if begun := path.exists():
            old = _migrated(read_json(path))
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
        if rank() == 0 and not begun and getattr(settings, "steps", True):
            job.folder.mkdir(exist_ok=True)
            write_json(path, self.settings)
        return job

    def fresh(self, name: str, build: Callable[[], Part]) -> Part:
        """An untrained part, the same at every start."""
        torch.manual_seed(seed_for(self.job.seed, name))
        return build()

    def note(self, name: str, settings: object) -> None:
        """Record something else that the later stages depend on."""
        plain = asdict(settings) if is_dataclass(settings) and not isinstance(settings, type) else settings
        self.settings |= _flat(name, json.loads(json.dumps(plain, default=str)))

    def sample(self, name: str, world: World) -> None:
        """A video that shows what the stage made."""
        path = self.path / name / "sample.mp4"
        if rank() == 0 and world.has_pictures and path.parent.is_dir() and not path.exists():
            world = replace(world, generator=self.job.frozen(world.generator), corrector=None)
            world.codec.to(self.job.device)
            timeline = Timeline({0: world.card.examples[0]})
            chunks = generate(world, timeline, actions=world.typical_actions(timeline.chunks(world)))
            write_video(path, (chunk.frames for chunk in chunks), world.card.size, world.card.fps)


@contextmanager
def open_folder(out: Path, making: str, compute: Compute, needs_gpu: bool = False) -> Iterator[TrainingFolder]:
    """A folder serves one kind of work, `making`, since the stages of different kinds share names."""
    out = Path(out)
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
            yield TrainingFolder(job, {"seed": compute.seed})
        finally:
            torch.set_flush_denormal(False)


def runs_on_gpu(source: str) -> bool:
    """Whether a world's default device is CUDA, found out without loading its weights."""
    if folder := catalogue.find(source):
        return bool(read_json(folder / catalogue.CARD).get("needs_gpu"))
    if source in catalogue.PUBLISHED:
        return True
    if catalogue.is_hub_id(source):
        return bool(read_json(hub.download(source, catalogue.CARD)).get("needs_gpu"))
    raise catalogue.unknown(source)


def _migrated(settings: dict[str, Any]) -> dict[str, Any]:
    """Release 0.1.0 had another name for one setting, and fixed values for a few."""
    fixed: dict[str, dict[str, Any]] = {  # each beside a setting that it did record
        "pure_noise_share": {"huber": 0.05, "opening_weight": 0.5, "noise_range": [0.05, 1], "noise_shift": 5},
        "lr": {"eps": 1e-8},
        "alternate": {"true_start": False},
    }
    migrated = {key.replace(".guidance", ".cfg_weight"): value for key, value in settings.items()}
    for owner, _, name in (key.rpartition(".") for key in settings):
        for added, value in fixed.get(name, {}).items():
            migrated.setdefault(f"{owner}.{added}", value)
    return migrated


def _flat(prefix: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        return {prefix: value}
    return {key: leaf for name, inner in value.items() for key, leaf in _flat(f"{prefix}.{name}", inner).items()}

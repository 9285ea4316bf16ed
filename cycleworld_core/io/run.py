"""Run folders: a video, its latents, and all that is needed to repeat it."""

import base64
import csv
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from itertools import chain, pairwise
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cycleworld_core import __version__
from cycleworld_core.errors import Refusal, parsed, require
from cycleworld_core.io.files import claimed, holds_files, read_json
from cycleworld_core.io.growing import GrowingJson, GrowingTensor, read_grown
from cycleworld_core.io.records import from_record, to_record
from cycleworld_core.io.text import as_text_cell
from cycleworld_core.io.video import VideoWriter, read_pictures
from cycleworld_core.models.codec import Size
from cycleworld_core.models.schedule import Sampler
from cycleworld_core.models.world import World
from cycleworld_core.sampling.chunk import Chunk
from cycleworld_core.sampling.rollout import Rollout
from cycleworld_core.sampling.timeline import Timeline

FORMAT = 1
MAX_PACKED = 4 * 2**30
RECORD, LATENTS, VIDEO, STATES = FILES = ("run.json", "latents.safetensors", "video.mp4", "states.csv")


@dataclass(frozen=True)
class Origin:
    """What made a run."""

    version: str
    world: str
    variant: str | None
    seed: int
    device: str
    precision: str
    size: Size
    fps: float
    sampler: Sampler
    step_scales: dict[str, float]
    weights: dict[str, str]

    @classmethod
    def of(cls, world: World, seed: int) -> "Origin":
        card, scales = world.card, dict(world.corrector.pairing.scales) if world.corrector else {}
        where = (world.device.type, world.precision)
        return cls(
            __version__,
            card.name,
            world.variant,
            seed,
            *where,
            card.size,
            card.fps,
            card.sampler,
            scales,
            dict(world.hashes),
        )


@dataclass(frozen=True, eq=False)
class Run:
    folder: Path
    origin: Origin = field(repr=False)
    timeline: Timeline = field(repr=False)
    chunks: list[Chunk] = field(repr=False)

    @staticmethod
    @contextmanager
    def record(
        folder: str | Path, world: World, seed: int, timeline: Timeline | None = None, overwrite: bool = False
    ) -> Iterator[Callable[[Chunk], None]]:
        """Yield a function that writes each chunk as it is made."""
        folder = Path(folder)
        with claimed(folder), ExitStack() as stack:
            check_output(folder, overwrite)
            remove_runs(folder)
            fields = {"format": FORMAT, **asdict(Origin.of(world, seed)), "timeline": timeline and timeline.to_json()}
            latents = GrowingTensor(folder / LATENTS, "latents", world.chunk_shape[1:])
            record = GrowingJson(folder / RECORD, fields, "chunks")
            show: Callable[[Any], None]
            if world.has_pictures:
                show = stack.enter_context(closing(VideoWriter(folder / VIDEO, world.card.size, world.card.fps))).write
            else:
                table = stack.enter_context((folder / STATES).open("w", buffering=1))
                show = partial(np.savetxt, table, fmt="%.17g", delimiter=",")

            def add(chunk: Chunk) -> None:
                entry = to_record(chunk)
                require(chunk.frames.size, "A run needs pictures, and this rollout has decode=False.")
                show(chunk.frames.reshape(chunk.frames.shape[-4 if world.has_pictures else -2 :]))
                latents.append(chunk.latent[0])
                record.append(entry)

            yield add

    @classmethod
    def save(
        cls, folder: str | Path, rollout: Rollout, timeline: Timeline | None = None, overwrite: bool = False
    ) -> "Run":
        require(len(rollout), "There is nothing to save yet.")
        require(rollout.given_noise is None, "A run repeats from its seed, so it cannot hold given noise.")
        for chunk in rollout.history:  # before anything is replaced
            to_record(chunk)
        with cls.record(folder, rollout.world, rollout.seeds[0], timeline, overwrite) as add:
            for chunk in rollout.replay():
                add(chunk)
        return cls.load(folder)

    @classmethod
    def load(cls, folder: str | Path) -> "Run":
        """Open a run up to its last whole chunk. No weights are needed."""
        folder = Path(folder)
        data = read_json(folder / RECORD, FORMAT)
        origin, latents = parsed(Origin, data, folder / RECORD), read_grown(folder / LATENTS, "latents")
        whole = latents[None].split(origin.sampler.chunk_frames, 1)[: len(latents) // origin.sampler.chunk_frames]
        try:
            chunks = [from_record(*pair) for pair in zip(data["chunks"], whole, strict=False)]
            require(chunks, f"{folder} was stopped before its first chunk.")
            stored = data["timeline"] and Timeline.from_json(data["timeline"])
        except (KeyError, TypeError) as error:
            raise Refusal(f"{folder / RECORD} is damaged: {error}.") from error
        return cls(folder, origin, stored or _timeline_of(chunks, 4 * origin.sampler.chunk_frames / origin.fps), chunks)

    def pack(self, path: Path) -> None:
        with zipfile.ZipFile(path, "w") as archive:
            for name in filter(lambda name: (self.folder / name).exists(), FILES):
                archive.write(self.folder / name, name)

    @classmethod
    def unpack(cls, path: Path, folder: Path) -> "Run":
        """Open a zipped run folder. Only a run's own files are extracted."""
        try:
            with zipfile.ZipFile(path) as archive:
                members = [(PurePosixPath(m.filename).name, m) for m in archive.infolist()]
                own = [(name, member) for name, member in members if name in FILES]
                require([name for name, _ in own].count(RECORD) == 1, f"{path.name} must hold exactly one {RECORD}.")
                require(sum(member.file_size for _, member in own) <= MAX_PACKED, f"{path.name} is too large to open.")
                for name, member in own:
                    member.filename = name
                    archive.extract(member, folder)
        except (zipfile.BadZipFile, zlib.error) as error:
            raise Refusal(f"{path.name} is not a whole zip file.") from error
        return cls.load(folder)

    @property
    def seed(self) -> int:
        return self.origin.seed

    @property
    def latents(self) -> Tensor:
        return torch.cat([chunk.latent for chunk in self.chunks], 1)

    @property
    def discrepancies(self) -> list[float | None]:
        return [chunk.discrepancy for chunk in self.chunks]

    def pictures(self) -> Iterator[NDArray[Any]]:
        """The saved video, picture by picture, or the states."""
        if (self.folder / STATES).exists():
            return iter(np.loadtxt(self.folder / STATES, delimiter=",", ndmin=2))
        return read_pictures(self.folder / VIDEO)

    def rollout(self, world: World) -> Rollout:
        """The run as a rollout, to extend or to branch. The world must have the same weights."""
        origin = self.origin
        other = [
            part for part, digest in origin.weights.items() if world.hashes.get(part) != digest and part != "codec"
        ]
        other += ["lora"] * ("lora" in world.hashes and "lora" not in origin.weights)
        require(
            not other, f"This run was made with another {' and '.join(other)}, so it can be played but not repeated."
        )
        corrector = world.corrector
        if corrector and origin.step_scales:
            corrector = replace(corrector, pairing=replace(corrector.pairing, scales=origin.step_scales))
        card = replace(world.card, size=origin.size, sampler=origin.sampler)
        rollout = Rollout(replace(world, card=card, corrector=corrector), origin.seed)
        for chunk in self.chunks:
            rollout.commit(chunk)
        return rollout

    def repeat(self, world: World) -> Iterator[Chunk]:
        """Generate the run again from its recorded inputs."""
        rollout = self.rollout(world).branch(sum(not chunk.prompts for chunk in self.chunks))
        again = (rollout.step(c.prompts, c.guidance, c.disturbance) for c in self.chunks[len(rollout) :])
        return chain(rollout.replay(), again)

    def _repr_html_(self) -> str | None:
        if not (self.folder / VIDEO).exists():
            return None
        data = base64.b64encode((self.folder / VIDEO).read_bytes()).decode()
        return f'<video controls autoplay muted loop src="data:video/mp4;base64,{data}"></video>'


def _timeline_of(chunks: Sequence[Chunk], chunk_seconds: float) -> Timeline:
    made = [chunk for chunk in chunks if chunk.prompts]
    require(made, "This run holds only its start, and no generated chunk.")
    switches = {b.start_seconds: b.prompts[0] for a, b in pairwise(made) if a.prompts != b.prompts}
    return Timeline({0: made[0].prompts[0], **switches}, len(chunks) * chunk_seconds)


def check_output(folder: Path, overwrite: bool) -> None:
    require(
        overwrite or not holds_files(folder), f"The folder {folder} is not empty. Choose another, or pass --overwrite."
    )


def _remove_run(folder: Path) -> None:
    for name in FILES:
        (folder / name).unlink(missing_ok=True)


def remove_runs(folder: Path) -> None:
    """The folder's run, and those of a script's videos. Other files stay."""
    _remove_run(folder)
    for inner in folder.glob("video-*"):
        if re.fullmatch(r"video-\d+", inner.name) and not inner.is_symlink() and (inner / RECORD).exists():
            _remove_run(inner)
            if not any(inner.iterdir()):
                inner.rmdir()


def write_discrepancies(path: Path, sides: Sequence[Sequence[Chunk]]) -> None:
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        table = csv.writer(file)
        table.writerow(["side", "chunk", "start_seconds", "discrepancy", "eta", "compute_seconds", "prompt"])
        for side, chunks in enumerate(sides, 1):
            for c in chunks:
                eta, cost = getattr(c.guidance, "eta", None), round(c.compute_seconds, 5)
                table.writerow([side, c.index, c.start_seconds, c.discrepancy, eta, cost, as_text_cell(c.text)])

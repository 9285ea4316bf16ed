"""Run folders: a video, its latents, and all that is needed to repeat it."""

import base64
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from itertools import chain, pairwise
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cycleworld_core.cycle.guidance import Guide
from cycleworld_core.cycle.methods import describe_guidance
from cycleworld_core.errors import Refusal, parsed, require
from cycleworld_core.io.files import opened_zip, read_json
from cycleworld_core.io.growing import read_grown
from cycleworld_core.io.recording import FILES, FORMAT, LATENTS, RECORD, STATES, VIDEO, frames_file, recording
from cycleworld_core.io.records import Contents, Origin, UnsavedGuide, require_recordable
from cycleworld_core.io.text import located
from cycleworld_core.io.video import read_pictures
from cycleworld_core.models.world import World
from cycleworld_core.sampling.chunk import Chunk
from cycleworld_core.sampling.rollout import Rollout
from cycleworld_core.sampling.timeline import Timeline

MAX_PACKED = 4 * 2**30


@dataclass(frozen=True, eq=False)
class Run:
    folder: Path
    origin: Origin = field(repr=False)
    timeline: Timeline = field(repr=False)
    chunks: list[Chunk] = field(repr=False)
    frames_file: str = field(default=VIDEO, repr=False)

    @staticmethod
    def record(
        folder: str | Path, world: World, seed: int, timeline: Timeline | None = None, overwrite: bool = False
    ) -> AbstractContextManager[Callable[[Chunk], None]]:
        """Yield a function that writes each chunk as it is made. An old run stays until the block has ended well."""
        return recording(Path(folder), world, seed, timeline, overwrite)

    @classmethod
    def save(
        cls, folder: str | Path, rollout: Rollout, timeline: Timeline | None = None, overwrite: bool = False
    ) -> "Run":
        require(any(chunk.prompts for chunk in rollout.history), "There is nothing to save yet.")
        require(rollout.given_noise is None, "A run repeats from its seed, so it cannot hold given noise.")
        for chunk in rollout.history:  # before anything is written
            require_recordable(chunk)
        with cls.record(folder, rollout.world, rollout.seeds[0], timeline, overwrite) as add:
            for chunk in rollout.replay():
                add(chunk)
        return cls.load(folder)

    @classmethod
    def load(cls, folder: str | Path) -> "Run":
        """Open a run up to its last whole chunk. No weights are needed."""
        folder, path = Path(folder), Path(folder) / RECORD
        require(not folder.is_file(), f"{folder} is a file. Give the run's folder, which holds {RECORD}.")
        data = read_json(path, FORMAT)
        origin, contents = parsed(Origin, data, path), parsed(Contents, data, path)
        require(contents.chunks, f"{folder} was stopped before its first chunk.")
        latents = _chunk_latents(folder / LATENTS, origin.sampler.chunk_frames)
        with located(path):
            chunks = [record.chunk(latent) for record, latent in zip(contents.chunks, latents, strict=False)]
            timeline = contents.stored_timeline() or _timeline_of(chunks, origin.chunk_pictures / origin.fps)
        return cls(folder, origin, timeline, chunks, frames_file(data))

    @classmethod
    def unpack(cls, path: Path, folder: Path) -> "Run":
        """Open a zipped run folder. Only a run's own files are extracted."""
        with opened_zip(path) as archive:
            members = [(PurePosixPath(m.filename).name, m) for m in archive.infolist()]
            own = [(name, member) for name, member in members if name in FILES]
            require([name for name, _ in own].count(RECORD) == 1, f"{path.name} must hold exactly one {RECORD}.")
            require(sum(member.file_size for _, member in own) <= MAX_PACKED, f"{path.name} is too large to open.")
            for name, member in own:
                member.filename = name
                archive.extract(member, folder)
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
        if self.frames_file == VIDEO:
            return read_pictures(self.folder / VIDEO)
        try:
            return iter(np.loadtxt(self.folder / STATES, delimiter=",", ndmin=2))
        except (OSError, ValueError) as error:
            raise Refusal(f"{self.folder / STATES} is missing or damaged. Its world can decode the latents.") from error

    def rollout(self, world: World) -> Rollout:
        """The run as a rollout, to extend or to branch. The world must have the same weights."""
        origin = self.origin
        _require_same_weights(origin, world)
        corrector = world.corrector
        if corrector and origin.step_scales:
            corrector = replace(corrector, pairing=replace(corrector.pairing, scales=origin.step_scales))
        card = replace(world.resized(origin.size).card, sampler=origin.sampler)
        rollout = Rollout(replace(world, card=card, corrector=corrector), origin.seed)
        for chunk in self.chunks:
            rollout.commit(chunk)
        return rollout

    def repeat(self, world: World, *methods: Guide) -> Iterator[Chunk]:
        """Generate the run again from its recorded inputs. `methods` are those of your own that guided it."""
        given = [(describe_guidance(method) or {}, method) for method in methods]

        def guide(recorded: Guide | None) -> Guide | None:
            if not isinstance(recorded, UnsavedGuide):
                return recorded
            for described, method in given:
                same_code = recorded.fingerprint in (None, described.get("fingerprint"))  # Format 1 holds none.
                if same_code and recorded.custom == described.get("custom"):
                    return method
            raise recorded.refusal()

        rollout = self.rollout(world).branch(sum(not chunk.prompts for chunk in self.chunks))
        inputs = [(c.prompts, guide(c.guidance), c.disturbance, c.actions) for c in self.chunks[len(rollout) :]]
        again = (rollout.step(*each) for each in inputs)
        return chain(rollout.replay(), again)

    def _repr_html_(self) -> str | None:
        if self.frames_file != VIDEO or not (self.folder / VIDEO).exists():
            return None
        data = base64.b64encode((self.folder / VIDEO).read_bytes()).decode()
        return f'<video controls autoplay muted loop src="data:video/mp4;base64,{data}"></video>'


def _timeline_of(chunks: Sequence[Chunk], chunk_seconds: float) -> Timeline:
    made = [chunk for chunk in chunks if chunk.prompts]
    require(made, "This run holds only its start, and no generated chunk.")
    switches = {b.start_seconds: b.prompts[0] for a, b in pairwise(made) if a.prompts != b.prompts}
    return Timeline({0: made[0].prompts[0], **switches}, len(chunks) * chunk_seconds)


def _chunk_latents(path: Path, frames: int) -> Sequence[Tensor]:
    latents = read_grown(path, "latents")
    require(latents.ndim == 4, f"{path} must hold [frames, channels, height, width], not {list(latents.shape)}.")
    require(len(latents) >= frames, f"{path} is cut short: it holds no whole chunk.")
    require(latents.isfinite().all(), f"{path} is damaged: it holds numbers that are not finite.")
    return latents[None].split(frames, 1)[: len(latents) // frames]


def _require_same_weights(origin: Origin, world: World) -> None:
    """The codec may differ, since a world can have two decoders for one latent space."""
    other = [part for part, digest in origin.weights.items() if world.hashes.get(part) != digest and part != "codec"]
    if "lora" in world.hashes and "lora" not in origin.weights:
        other.append("lora")
    made_with = f"the world {origin.world}"
    if origin.variant:
        made_with += f", variant {origin.variant}"
    if origin.corrector:
        made_with += f", corrector {origin.corrector}"
    require(
        not other,
        f"This run was made with another {' and '.join(other)}, so it can be played but not repeated. "
        f"It needs {made_with}, with the weights of that time.",
    )

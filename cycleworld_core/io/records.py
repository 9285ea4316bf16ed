"""What run.json holds: where the run came from, and an entry for each chunk."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor

from cycleworld_core import __version__
from cycleworld_core.cycle.guidance import Guidance, Guide, Step
from cycleworld_core.cycle.methods import describe_guidance
from cycleworld_core.errors import Refusal, parsed, require, require_number
from cycleworld_core.models.codec import Size
from cycleworld_core.models.schedule import Sampler
from cycleworld_core.models.stored import StoredPrompt
from cycleworld_core.models.text import TextEncoder
from cycleworld_core.models.world import World
from cycleworld_core.sampling.blend import Blend, as_blend
from cycleworld_core.sampling.chunk import Chunk
from cycleworld_core.sampling.disturbance import Disturbance
from cycleworld_core.sampling.timeline import MAX_SECONDS, Segment, Timeline


@dataclass(frozen=True)
class Origin:
    """What made a run. Format 1 lacks the fields that have defaults."""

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
    corrector: str | None = None
    """Its kind. `weights` says exactly which it was."""
    pictures_per_frame: int = 4

    def __post_init__(self) -> None:
        require_number("fps", self.fps, 0.001, 10**6)
        require_number("pictures_per_frame", self.pictures_per_frame, 1, 1000, whole=True)
        for side in self.size:
            require_number("size", side, 1, 10**6, whole=True)

    @classmethod
    def of(cls, world: World, seed: int) -> "Origin":
        card, corrector = world.card, world.corrector
        return cls(
            version=__version__,
            world=card.name,
            variant=world.variant,
            seed=int(seed),
            device=world.device.type,
            precision=world.precision,
            size=card.size,
            fps=card.fps,
            sampler=card.sampler,
            step_scales=dict(corrector.pairing.scales) if corrector else {},
            weights=dict(world.hashes),
            corrector=corrector.kind if corrector else None,
            pictures_per_frame=world.codec.pictures_per_frame,
        )

    @property
    def chunk_pictures(self) -> int:
        return self.sampler.chunk_frames * self.pictures_per_frame


@dataclass(frozen=True)
class UnsavedGuide:
    """Stands for a user's own guidance method, whose code a run does not hold."""

    custom: str
    fingerprint: str | None = None

    def refusal(self) -> Refusal:
        return Refusal(
            f"This run was guided by {self.custom}, whose code it does not hold. "
            "Pass it, with the code and settings that it had: run.repeat(world, method)."
        )

    def __call__(self, z: Tensor, step: Step) -> Tensor:
        raise self.refusal()


@dataclass(frozen=True)
class PromptRecord:
    text: str
    weight: float = 1.0
    reading: str | None = None
    """How a small world read the text. None in format 1, and where the text encoder takes any prompt."""


@dataclass(frozen=True)
class ChunkRecord:
    index: int
    start_seconds: float
    prompts: list[PromptRecord]
    guidance: dict[str, Any] | None
    disturbance: Disturbance | None
    discrepancy: float | None
    dropped: int
    compute_seconds: float
    actions: list[list[float]] | None = None

    def __post_init__(self) -> None:
        require_number("start_seconds", self.start_seconds, 0, MAX_SECONDS)
        require(self.actions is None or len({len(row) for row in self.actions}) == 1, "The actions differ in size.")

    def chunk(self, latent: Tensor) -> Chunk:
        prompts = {StoredPrompt.of(prompt.text, prompt.reading): prompt.weight for prompt in self.prompts}
        return Chunk(
            self.index,
            self.start_seconds,
            latent,
            prompts=(as_blend(prompts),) if prompts else (),  # type: ignore[arg-type]
            guidance=_guidance(self.guidance),
            disturbance=self.disturbance,
            discrepancy=self.discrepancy,
            dropped=self.dropped,
            compute_seconds=self.compute_seconds,
            actions=None if self.actions is None else torch.tensor([self.actions], dtype=torch.float64),
        )


def _guidance(record: dict[str, Any] | None) -> Guide | None:
    if record is None:
        return None
    if "custom" in record:
        return parsed(UnsavedGuide, record, "guidance")
    return parsed(Guidance, {"backtrack": False, **record}, "guidance")  # Format 1 knew no backtracking.


def require_recordable(chunk: Chunk) -> None:
    from_text = all(isinstance(prompt, dict) for prompt in chunk.prompts)
    require(len(chunk.latent) == 1 and from_text, "A run holds one video, made from text prompts.")


@dataclass
class Describer:
    """Makes the entries of one run's chunks."""

    encoder: TextEncoder
    _last: tuple[Guide | None, dict[str, Any] | None] = field(default=(None, None), init=False)

    def __call__(self, chunk: Chunk) -> dict[str, Any]:
        require_recordable(chunk)
        blend = chunk.prompts[0] if chunk.prompts else {}
        measured = chunk.discrepancy
        record = ChunkRecord(
            chunk.index,
            chunk.start_seconds,
            [PromptRecord(str(text), weight, self._reading(text, chunk.index == 0)) for text, weight in blend.items()],
            self._described(chunk.guidance),
            chunk.disturbance,
            measured[0] if isinstance(measured, list) else measured,
            chunk.dropped,
            round(chunk.compute_seconds, 5),
            None if chunk.actions is None else chunk.actions[0].tolist(),
        )
        return asdict(record)

    def timeline(self, timeline: Timeline) -> dict[str, Any]:
        """As JSON. A prompt from an earlier run keeps its reading, even if no chunk shows it yet."""
        data = timeline.to_json()
        for segment in data["segments"]:
            for prompt in segment["prompts"]:
                if isinstance(prompt["text"], StoredPrompt):
                    prompt["reading"] = self._reading(prompt["text"], opening=True)
        return data

    def _reading(self, prompt: str, opening: bool) -> str | None:
        encoder = self.encoder
        return None if encoder.reads_anything else encoder.read(encoder.recall(prompt), opening).text

    def _described(self, guide: Guide | None) -> dict[str, Any] | None:
        if guide is not self._last[0]:  # A fingerprint can take long.
            self._last = guide, asdict(guide) if isinstance(guide, UnsavedGuide) else describe_guidance(guide)
        return self._last[1]


@dataclass(frozen=True)
class SegmentRecord:
    start: float
    prompts: list[PromptRecord]
    transition: float = 0.0


@dataclass(frozen=True)
class TimelineRecord:
    segments: list[SegmentRecord]
    seconds: float


@dataclass(frozen=True)
class Contents:
    format: int
    timeline: TimelineRecord | None
    chunks: list[ChunkRecord]

    def __post_init__(self) -> None:
        require(all(chunk.index == n for n, chunk in enumerate(self.chunks)), "The chunks are not numbered in order.")

    def stored_timeline(self) -> Timeline | None:
        """Each prompt is read as in the first chunk that showed it."""
        if self.timeline is None:
            return None
        shown = {prompt.text: prompt.reading for chunk in reversed(self.chunks) for prompt in chunk.prompts}
        segments = [Segment(s.start, self._blend(s.prompts, shown), s.transition) for s in self.timeline.segments]
        return Timeline(segments, self.timeline.seconds)

    def _blend(self, prompts: list[PromptRecord], shown: Mapping[str, str | None]) -> Blend:
        def stored(prompt: PromptRecord) -> str:
            reading = prompt.reading or shown.get(prompt.text)
            return StoredPrompt.of(prompt.text, reading) if reading or self.format == 1 else prompt.text

        return {stored(prompt): prompt.weight for prompt in prompts}

"""A chunk's entry in run.json."""

from dataclasses import asdict, dataclass
from typing import Any

from torch import Tensor

from cycleworld_core.cycle.guidance import Guidance, Step
from cycleworld_core.errors import Refusal, require
from cycleworld_core.sampling.blend import blend_from_json, blend_to_json
from cycleworld_core.sampling.chunk import Chunk
from cycleworld_core.sampling.disturbance import Disturbance


@dataclass(frozen=True)
class UnsavedGuide:
    """Stands for a user's own guidance method, whose code a run does not hold."""

    custom: str

    def __call__(self, z: Tensor, step: Step) -> Tensor:
        raise Refusal(f"This chunk was guided by {self.custom}, which a saved run cannot repeat. Pass it again.")


def to_record(chunk: Chunk) -> dict[str, Any]:
    prompt, guidance = chunk.prompts[0] if chunk.prompts else {}, chunk.guidance
    require(len(chunk.latent) == 1 and isinstance(prompt, dict), "A run holds one video, made from text prompts.")
    if guidance is not None and type(guidance) not in (Guidance, UnsavedGuide):
        guidance = UnsavedGuide(getattr(guidance, "__name__", type(guidance).__name__))
    measured = chunk.discrepancy
    return {
        "index": chunk.index,
        "start_seconds": chunk.start_seconds,
        "prompts": blend_to_json(prompt),
        "guidance": guidance and asdict(guidance),  # type: ignore[call-overload]
        "disturbance": chunk.disturbance and asdict(chunk.disturbance),
        "discrepancy": measured[0] if isinstance(measured, list) else measured,
        "dropped": chunk.dropped,
        "compute_seconds": round(chunk.compute_seconds, 5),
    }


def from_record(record: dict[str, Any], latent: Tensor) -> Chunk:
    guidance, disturbance = record["guidance"], record["disturbance"]
    return Chunk(
        record["index"],
        record["start_seconds"],
        latent,
        (blend_from_json(record["prompts"]),) if record["prompts"] else (),
        guidance
        and (UnsavedGuide(**guidance) if "custom" in guidance else Guidance(**{"backtrack": False, **guidance})),
        disturbance and Disturbance(**{**disturbance, "region": tuple(disturbance["region"])}),
        record["discrepancy"],
        record["dropped"],
        record["compute_seconds"],
    )

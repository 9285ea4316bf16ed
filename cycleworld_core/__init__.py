"""Cycle-World: autoregressive video that checks each chunk by predicting the previous one backwards."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

# Names load on first use, so that importing the package does not import torch.
_HOMES = {
    "Refusal": "errors",
    "World": "models.world",
    "cycle_discrepancy": "cycle.reverse",
    "Guidance": "cycle.guidance",
    "Step": "cycle.guidance",
    "Method": "cycle.methods",
    "default_guidance": "sampling.guiding",
    "Chunk": "sampling.chunk",
    "Disturbance": "sampling.disturbance",
    "Rollout": "sampling.rollout",
    "Segment": "sampling.timeline",
    "Timeline": "sampling.timeline",
    "generate": "sampling.generation",
    "inspect_chunk": "sampling.inspection",
    "Run": "io.run",
    "read_script": "io.scripts",
    "read_start": "io.start",
    "load_world": "worlds.loading",
    "fit_corrector": "training.fitting",
    "compare": "evaluation.comparison",
}
__all__ = list(_HOMES)

if TYPE_CHECKING:
    from cycleworld_core.cycle.guidance import Guidance, Step
    from cycleworld_core.cycle.methods import Method
    from cycleworld_core.cycle.reverse import cycle_discrepancy
    from cycleworld_core.errors import Refusal
    from cycleworld_core.evaluation.comparison import compare
    from cycleworld_core.io.run import Run
    from cycleworld_core.io.scripts import read_script
    from cycleworld_core.io.start import read_start
    from cycleworld_core.models.world import World
    from cycleworld_core.sampling.chunk import Chunk
    from cycleworld_core.sampling.disturbance import Disturbance
    from cycleworld_core.sampling.generation import generate
    from cycleworld_core.sampling.guiding import default_guidance
    from cycleworld_core.sampling.inspection import inspect_chunk
    from cycleworld_core.sampling.rollout import Rollout
    from cycleworld_core.sampling.timeline import Segment, Timeline
    from cycleworld_core.training.fitting import fit_corrector
    from cycleworld_core.worlds.loading import load_world
else:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__

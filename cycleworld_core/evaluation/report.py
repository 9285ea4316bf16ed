"""A table of results with its settings, as Markdown and as JSON."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, is_dataclass
from pathlib import Path
from typing import Any

from cycleworld_core.cycle.guidance import Guide
from cycleworld_core.evaluation.statistics import Estimate
from cycleworld_core.io.files import write_json
from cycleworld_core.models.world import World

Cell = Estimate | float | str | None


@dataclass(frozen=True)
class Report:
    title: str
    settings: Mapping[str, Any]
    rows: Mapping[str, Mapping[str, Cell]]
    notes: Sequence[str] = ()
    curves: Mapping[str, Sequence[float]] = field(default_factory=dict)
    """Values per chunk, for a plot."""

    def markdown(self) -> str:
        columns = list(dict.fromkeys(column for row in self.rows.values() for column in row))
        lines = [["", *(column.replace("_", " ") for column in columns)], ["---"] * (len(columns) + 1)]
        lines += [[name, *(_cell(row.get(column)) for column in columns)] for name, row in self.rows.items()]
        table = "\n".join(f"| {' | '.join(line)} |" for line in lines)
        settings = "; ".join(f"{key}: {_plain(value)}" for key, value in self.settings.items())
        return "\n\n".join([f"### {self.title}", table, *self.notes, f"Settings. {settings}"])

    def to_json(self) -> dict[str, Any]:
        return _plain(self)

    def save(self, folder: Path, name: str) -> None:
        write_json(folder / f"{name}.json", self.to_json())
        (folder / f"{name}.md").write_text(self.markdown() + "\n", "utf-8")

    def _repr_markdown_(self) -> str:
        return self.markdown()


def world_settings(world: World, guidance: Guide | None = None) -> dict[str, Any]:
    sampler = world.card.sampler
    return {
        "world": world.card.name,
        "variant": world.variant,
        "weights": {part: digest[:12] for part, digest in world.hashes.items()},
        "size": world.card.size,
        "steps": len(sampler.timesteps),
        "context": sampler.context_frames,
        "device": world.device.type,
        "guidance": guidance,
    }


def _cell(value: Cell) -> str:
    return "" if value is None else value if isinstance(value, str) else format(value, ".4g")


def _plain(value: Any) -> Any:
    if is_dataclass(value) and not isinstance(value, type):
        return _plain(asdict(value))
    if isinstance(value, Mapping):
        return {key: _plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(inner) for inner in value]
    return value if isinstance(value, int | float | str | None) else str(value)

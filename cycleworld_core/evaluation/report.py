"""A table of results with its settings, as Markdown, as JSON and as a figure."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, is_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cycleworld_core.cycle.guidance import Guide
from cycleworld_core.cycle.methods import describe_guidance
from cycleworld_core.errors import require
from cycleworld_core.evaluation.statistics import Estimate
from cycleworld_core.io.files import replacing, write_json
from cycleworld_core.models.world import World

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Cell = Estimate | float | str | None
Values = Sequence[float | None]
INTERVALS = "Brackets hold 95% intervals, from resampling videos."
ENDINGS = ("md", "png", "pdf", "json")  # The JSON is written last, so a report that has one is whole.


@dataclass(frozen=True)
class Curve:
    name: str
    panel: str
    """What it measures. Curves that measure the same share their axes."""
    x: Sequence[float]
    """Seconds."""
    y: Values
    low: Values = ()
    high: Values = ()

    @classmethod
    def of(cls, name: str, panel: str, x: Sequence[float], estimates: Sequence[Estimate]) -> "Curve":
        return cls(name, panel, x, *([getattr(e, part) for e in estimates] for part in ("value", "low", "high")))


@dataclass(frozen=True, repr=False)
class Report:
    title: str
    settings: Mapping[str, Any]
    rows: Mapping[str, Mapping[str, Cell]]
    notes: Sequence[str] = ()
    curves: Sequence[Curve] = ()

    def __repr__(self) -> str:
        """The table and its notes."""
        columns = list(dict.fromkeys(column for row in self.rows.values() for column in row))
        lines = [["", *(column.replace("_", " ") for column in columns)], ["---"] * (len(columns) + 1)]
        lines += [[name, *(row.get(column) for column in columns)] for name, row in self.rows.items()]  # type: ignore[list-item]
        table = "\n".join(f"| {' | '.join(map(_cell, line))} |" for line in lines)
        return "\n\n".join([f"### {self.title}", table, *self.notes])

    _repr_markdown_ = __repr__

    def markdown(self) -> str:
        """With the settings too."""
        settings = "; ".join(f"{key}: {_plain(value)}" for key, value in self.settings.items())
        return f"{self!r}\n\nSettings. {settings}"

    def to_json(self) -> dict[str, Any]:
        return {**_plain(self), "curves": {curve.name: _plain(curve.y) for curve in self.curves}}

    def figure(self) -> "Figure":
        from cycleworld_core.evaluation.figures import report_figure

        return report_figure(self)

    def save(self, folder: str | Path, name: str = "report", overwrite: bool = False) -> None:
        """As Markdown, PNG, PDF and JSON. The folder is made if need be."""
        folder = Path(folder)
        check_free(folder, name, overwrite)
        folder.mkdir(parents=True, exist_ok=True)
        with replacing(folder / f"{name}.md") as partial:
            partial.write_text(self.markdown() + "\n", "utf-8")
        figure = self.figure()
        for ending in ("png", "pdf"):
            with replacing(folder / f"{name}.{ending}") as partial:
                figure.savefig(partial, format=ending, dpi=150)
        write_json(folder / f"{name}.json", self.to_json())


def check_free(folder: Path, name: str, overwrite: bool = False) -> None:
    for path in (folder / f"{name}.{ending}" for ending in ENDINGS):
        require(overwrite or not path.exists(), f"{path} exists. Choose another folder, or pass --overwrite.")


def world_settings(world: World, guidance: Guide | None = None) -> dict[str, Any]:
    sampler = world.card.sampler
    settings = {
        "world": world.card.name,
        "variant": world.variant,
        "weights": {part: digest[:12] for part, digest in world.hashes.items()},
        "size": world.card.size,
        "steps": len(sampler.timesteps),
        "context": sampler.context_frames,
        "device": world.device.type,
        "guidance": describe_guidance(guidance),
    }
    if guidance and world.corrector:
        settings["step_scales"] = dict(world.corrector.pairing.scales)
    return settings | ({"data": str(world.data)} if world.data else {})


def _cell(value: Cell) -> str:
    if isinstance(value, str):
        return " ".join(value.replace("|", r"\|").replace("<", "&lt;").split())
    return "" if value is None else format(value, ".3g" if isinstance(value, Estimate) else ".4g")


def _plain(value: Any) -> Any:
    if is_dataclass(value) and not isinstance(value, type):
        return _plain(asdict(value))
    if isinstance(value, Mapping):
        return {key: _plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(inner) for inner in value]
    return value if isinstance(value, int | float | str | None) else str(value)

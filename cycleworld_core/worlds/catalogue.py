"""The worlds that have names, and where their folders are. Nothing here imports torch."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cycleworld_core.errors import Refusal
from cycleworld_core.io.files import read_json

FORMAT = 1
CARD = "world.json"


@dataclass(frozen=True)
class Published:
    """All that is particular to one published generator."""

    description: str
    licence: str
    repository: str
    generator: str
    entry: str
    """The top-level entry of the file that holds the weights."""
    gigabytes: float
    """Of the generator's file."""
    sampler: Mapping[str, Any]
    """Its arguments of `Sampler`, whose defaults are LongLive's."""
    lora: str | None = None
    lora_gigabytes: float = 0.0


PUBLISHED = {
    "longlive": Published(
        description="LongLive 1.3B: long videos with live prompt switches",
        licence="CC-BY-NC-SA-4.0 (non-commercial)",
        repository="Efficient-Large-Model/LongLive-1.3B",
        generator="models/longlive_base.pt",
        entry="generator",
        gigabytes=5.7,
        sampler={},
        lora="models/lora.pt",
        lora_gigabytes=2.8,
    ),
    "self-forcing": Published(
        description="Self-Forcing 1.3B, trained on 5 s clips",
        licence="Apache-2.0",
        repository="gdhe17/Self-Forcing",
        generator="checkpoints/self_forcing_dmd.pt",
        entry="generator_ema",
        gigabytes=5.7,
        sampler={"context_frames": 21, "sink_frames": 0},
    ),
    "causvid": Published(
        description="CausVid 1.3B, three steps, trained on 5 s clips",
        licence="CC-BY-NC-SA-4.0 (non-commercial)",
        repository="tianweiy/CausVid",
        generator="autoregressive_checkpoint/model.pt",
        entry="generator",
        gigabytes=11.4,
        sampler={"timesteps": (1000.0, 757.0, 522.0), "shift": 8.0, "context_frames": 21, "sink_frames": 0},
    ),
}


def assets() -> Path:
    """The shipped worlds: inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).parents[1]
    return package / "assets" if (package / "assets").is_dir() else package.parent / "assets"


def home() -> Path:
    """Where added worlds are kept."""
    return Path(os.environ.get("CYCLEWORLD_HOME") or Path.home() / ".cache" / "cycleworld") / "worlds"


def installed() -> dict[str, Path]:
    return {card.parent.name: card.parent for root in (assets(), home()) for card in sorted(root.glob(f"[!.]*/{CARD}"))}


def listing() -> list[dict[str, object]]:
    cards = {name: read_json(folder / CARD, FORMAT) for name, folder in installed().items()}
    waiting = {name: vars(world) for name, world in PUBLISHED.items() if name not in cards}
    return [
        {
            "name": name,
            "description": card["description"],
            "licence": card["licence"],
            "installed": name in cards,
            "needs_gpu": card.get("needs_gpu", name in waiting),
            "variants": list(card.get("variants", ())),
        }
        for name, card in {**cards, **waiting}.items()
    ]


def find(source: str | Path) -> Path | None:
    """The folder of a world that is already on this computer."""
    if isinstance(source, str) and source in installed():
        return installed()[source]
    folder = Path(source).expanduser()
    return next((path for path in (folder, folder / "world") if (path / CARD).is_file()), None)


def unknown(source: str | Path) -> Refusal:
    if Path(source).is_dir():
        return Refusal(f"The folder {source} is no world: it has no {CARD}.")
    names = ", ".join({**installed(), **PUBLISHED})
    return Refusal(f"There is no world {str(source)!r}. Give one of {names}, a world's folder, or a Hub repository.")


def is_hub_id(source: str | Path) -> bool:
    return (
        isinstance(source, str)
        and bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source))
        and not Path(source).parent.exists()
    )

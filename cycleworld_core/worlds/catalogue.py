"""The worlds that have names, and where their folders are. Nothing here imports torch."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from cycleworld_core.errors import Refusal
from cycleworld_core.io.files import read_json

FORMAT = 1
CARD = "world.json"


@dataclass(frozen=True)
class Published:
    description: str
    licence: str
    repository: str
    generator: str
    entry: str
    """The top-level entry of the file that holds the weights."""
    lora: str | None = None


PUBLISHED = {
    "longlive": Published(
        "LongLive 1.3B: long videos with live prompt switches",
        "CC-BY-NC-SA-4.0 (non-commercial)",
        "Efficient-Large-Model/LongLive-1.3B",
        "models/longlive_base.pt",
        "generator",
        "models/lora.pt",
    ),
    "self-forcing": Published(
        "Self-Forcing 1.3B, trained on 5 s clips",
        "Apache-2.0",
        "gdhe17/Self-Forcing",
        "checkpoints/self_forcing_dmd.pt",
        "generator_ema",
    ),
    "causvid": Published(
        "CausVid 1.3B, three steps, trained on 5 s clips",
        "CC-BY-NC-SA-4.0 (non-commercial)",
        "tianweiy/CausVid",
        "autoregressive_checkpoint/model.pt",
        "generator",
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

"""The worlds that visitors may choose, loaded on demand."""

import threading
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch

from cycleworld_core import registry
from cycleworld_core.cycle.guidance import Guidance
from cycleworld_core.errors import Refusal, require
from cycleworld_core.io.run import Origin
from cycleworld_core.models.codec import Size
from cycleworld_core.models.world import Card, World
from cycleworld_core.sampling.guiding import default_guidance, preferred_guidance
from cycleworld_core.worlds import catalogue
from cycleworld_core.worlds.loading import load_world, read_card, stored_correctors
from cycleworld_core.worlds.parts import part_hash

GIVEN = "given at start"  # the name of a corrector that came from a folder
NO_ACTIONS = "It needs an array of actions, which the page cannot give. Play it from Python."
NO_GPU = "It needs an NVIDIA GPU, and there is none here."


@dataclass(frozen=True)
class Listed:
    description: str
    obstacle: str = ""
    """Why it cannot run here."""
    source: str = ""
    needs_gpu: bool = False


class WorldLoader:
    """Visitors name only what is listed here, never a path."""

    def __init__(self, source: str = registry.DEFAULT_WORLD, **options: Any) -> None:
        """The options are those of `load_world`. They apply to the first world only."""
        self.first, self._options = load_world(source, **options), options
        card = self.first.card
        require(card.actions is None, f"The playground cannot play {card.name}. {NO_ACTIONS}")
        self.first_guidance = default_guidance(self.first)
        """What the first world's controls start with."""
        self.listed = {card.name: Listed(card.description, "", source, card.needs_gpu)}
        for name, folder in catalogue.installed().items():
            self.listed.setdefault(name, _listed(folder))
        for name, published in catalogue.PUBLISHED.items():
            missing = f"It is not installed. Run `cycleworld worlds add {name}`, and start the app again."
            self.listed.setdefault(name, Listed(published.description, missing if _has_gpu() else NO_GPU))
        self._load_small, self._load_large = lru_cache(6)(load_world), lru_cache(2)(load_world)
        self._lock = threading.Lock()

    @property
    def playable(self) -> list[str]:
        return [name for name, listed in self.listed.items() if not listed.obstacle]

    @property
    def offers_full_size(self) -> bool:
        return any(self.listed[name].needs_gpu for name in self.playable)

    def correctors(self, name: str) -> list[str]:
        """The default comes first."""
        world = self.get(name)
        stored = list(stored_correctors(world.folder)) if world.folder else []
        chosen = self._options.get("corrector") if world is self.first else None
        if chosen is None:
            return stored
        return list(dict.fromkeys([chosen if chosen in stored else GIVEN, *stored]))

    def guidance(self, world: World) -> tuple[Guidance, bool]:
        """What this world's controls start with, and whether CGI is on."""
        as_started = world.card.name == self.first.card.name
        as_started &= world.hashes.get("corrector") == self.first.hashes.get("corrector")
        guidance = self.first_guidance if as_started else default_guidance(world)
        return guidance or preferred_guidance(world), guidance is not None

    def get(
        self,
        name: str,
        variant: str | None = None,
        corrector: str | None = None,
        size: Size | None = None,
        lora: Path | None = None,
    ) -> World:
        require(name in self.listed, f"The world {name} is not installed here.")
        require(name in self.playable, f"The world {name} cannot run here. {self.listed[name].obstacle}")
        world = self.first if name == self.first.card.name else self._load(name)
        changes: dict[str, Any] = {"lora": lora} if lora else {}
        if variant and variant != world.variant:
            changes["variant"] = variant
        if corrector and corrector not in self.correctors(name)[:1]:
            require(corrector in self.correctors(name), f"The world {name} has no corrector {corrector}.")
            changes["corrector"] = corrector
        if changes:
            world = self._load(name, **changes)
        return world.resized(size) if size and size != world.card.size else world

    def that_made(self, origin: Origin, lora: Path | None) -> tuple[World, str | None]:
        """The world of a saved run, and the name of its corrector."""
        folder = self.get(origin.world).folder
        stored = stored_correctors(folder) if folder else {}
        corrector = next((n for n, path in stored.items() if part_hash(path) == origin.weights.get("corrector")), None)
        world = self.get(
            origin.world, origin.variant, corrector, origin.size, lora if "lora" in origin.weights else None
        )
        return world, corrector

    def _load(self, name: str, **changes: Any) -> World:
        listed, options = self.listed[name], self._options if name == self.first.card.name else {}
        with self._lock:
            return (self._load_large if listed.needs_gpu else self._load_small)(listed.source, **options | changes)


def _listed(folder: Path) -> Listed:
    try:
        card = read_card(folder)
    except Refusal:
        return Listed("", "Its files are damaged, or come from a later release.")
    return Listed(card.description, _obstacle(card), str(folder), card.needs_gpu)


def _obstacle(card: Card) -> str:
    if card.actions:
        return NO_ACTIONS
    return NO_GPU if card.needs_gpu and not _has_gpu() else ""


def _has_gpu() -> bool:
    return torch.cuda.is_available()

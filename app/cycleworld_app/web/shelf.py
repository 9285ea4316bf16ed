"""The worlds that visitors may choose, loaded on demand."""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from cycleworld_core.errors import require
from cycleworld_core.io.files import read_json
from cycleworld_core.models.codec import Size
from cycleworld_core.models.world import World
from cycleworld_core.worlds import catalogue
from cycleworld_core.worlds.loading import load_world


@dataclass
class Shelf:
    """Visitors name only what is listed here, never a path."""

    source: str = "balls"
    options: dict[str, Any] = field(default_factory=dict)
    """For `load_world`. They apply to the first world only."""

    def __post_init__(self) -> None:
        self.first = load_world(self.source, **self.options)
        require(
            self.first.has_pictures,
            "The playground shows videos, and this world makes arrays. Use `cycleworld generate`.",
        )
        self._load = {large: lru_cache(maxsize=1 if large else 4)(load_world) for large in (False, True)}
        videos = {
            name: str(folder)
            for name, folder in catalogue.installed().items()
            if read_json(folder / "codec" / "config.json")["_class_name"] != "StateCodec"
        }
        self.sources = {**videos, self.first.card.name: self.source}
        self._listed: dict[Any, Any] = {world["name"]: world for world in catalogue.listing()}
        self._listed[self.first.card.name] = {"needs_gpu": self.first.card.needs_gpu, "variants": self.first.variants}

    @property
    def offers_full_size(self) -> bool:
        return any(self._listed[name]["needs_gpu"] for name in self.sources)

    def variants(self, name: str) -> list[str]:
        return list(self._listed[name]["variants"])

    def get(self, name: str, variant: str | None = None, size: Size | None = None, lora: str | None = None) -> World:
        require(name in self.sources, f"The world {name} is not installed here.")
        options = self.options if name == self.first.card.name else {}
        if name == self.first.card.name and variant in (None, self.first.variant) and not lora:
            world = self.first
        else:
            variant = variant or options.get("variant") or self.variants(name)[0]  # one name for one copy
            load = self._load[self._listed[name]["needs_gpu"]]
            world = load(self.sources[name], **{**options, "variant": variant, "lora": lora or options.get("lora")})
        return world.resized(size) if size else world

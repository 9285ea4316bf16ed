"""The domains that exist. This is the only module that imports them, and it does so on demand."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from cycleworld_core.errors import require

if TYPE_CHECKING:
    from cycleworld_core.domain import Domain

DEFAULT_WORLD = "islands"
DOMAINS = {  # each folder under `domains`, with the recipes that its `recipe.py` holds
    "islands": ("islands",),
    "balls": ("tiny", "balls", "distilled"),
    "pendulum": ("pendulum",),
    "custom": ("custom",),
    "general": (),
}


def domain(name: str) -> Domain:
    require(name in DOMAINS, f"This release does not know the domain {name!r}. Upgrade Cycle-World.")
    return import_module(f"cycleworld_core.domains.{name}.domain").DOMAIN


def parts() -> dict[str, type]:
    """The domains' own codecs and text encoders, by the names that a config.json gives."""
    return {kind.__name__: kind for name in DOMAINS for kind in domain(name).parts}


def recipes() -> dict[str, Any]:
    return {
        recipe: import_module(f"cycleworld_core.domains.{name}.recipe").RECIPES[recipe]
        for name, recipes in DOMAINS.items()
        for recipe in recipes
    }

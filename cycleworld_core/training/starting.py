"""The stored world that a recipe starts from."""

from typing import Any

from cycleworld_core.io.files import read_json
from cycleworld_core.models.world import World
from cycleworld_core.processes import rank, together
from cycleworld_core.worlds import catalogue, hub, published
from cycleworld_core.worlds.loading import load_world


def runs_on_gpu(source: str) -> bool:
    """Whether a world's default device is CUDA, found out without loading its weights."""
    if folder := catalogue.find(source):
        return bool(read_json(folder / catalogue.CARD).get("needs_gpu"))
    if source in catalogue.PUBLISHED:
        return True
    if catalogue.is_hub_id(source):
        return bool(read_json(hub.download(source, catalogue.CARD)).get("needs_gpu"))
    raise catalogue.unknown(source)


def load_start(source: str, device: str = "cpu", **options: Any) -> World:
    """On the CPU by default, since the stages put their own copies on the device and need all of its memory."""
    if rank() == 0 and source in catalogue.PUBLISHED and not catalogue.find(source):  # The others wait for it.
        published.add_world(source)
    together()
    return load_world(source, device=device, **options)

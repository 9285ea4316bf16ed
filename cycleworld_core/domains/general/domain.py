"""Prompts about anything, for worlds that read English."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

from cycleworld_core.domain import Domain
from cycleworld_core.models.world import World

EVENTS = (
    "A border collie sprints after a tennis ball",
    "A child on a scooter weaves between puddles",
    "A waiter carries a tray of glasses between tables",
    "Two dancers spin and change places",
    "A paper boat drifts and turns in a current",
    "A cyclist leans into a sharp bend",
    "A stack of wooden blocks topples over",
    "A horse trots past and tosses its mane",
    "Tea pours from a kettle into a glass cup",
    "A flock of pigeons lifts off and wheels around",
    "An old tram pulls away from its stop",
    "A basketball bounces twice and rolls to a halt",
    "A cat stretches, then jumps onto a wall",
    "Laundry flaps on a line in strong gusts",
    "A potter shapes a bowl on a spinning wheel",
    "A woman opens an umbrella and walks on",
)
PLACES = (
    "in a sunlit park",
    "on a rainy street at night",
    "in a snowy village square",
    "beside a harbour at dawn",
    "in a dusty desert town",
    "in a crowded market hall",
    "on a rooftop at sunset",
    "in a misty pine forest",
)
CAMERAS = ("Still wide shot.", "The camera follows slowly.", "Close-up with a blurred background.", "Seen from above.")


class General(Domain):
    hint = "Describe any scene, in English."

    def recognises(self, card: Mapping[str, Any], parts: Sequence[str]) -> bool:
        return "Umt5" in parts

    def prompts(self, world: World) -> list[str]:
        return [f"{event} {place}. {camera}" for event, place, camera in product(EVENTS, PLACES, CAMERAS)]


DOMAIN = General()

"""A world trained on a user's data."""

from collections.abc import Mapping, Sequence
from typing import Any

from cycleworld_core.domain import Domain


class Custom(Domain):
    def recognises(self, card: Mapping[str, Any], parts: Sequence[str]) -> bool:
        return "Vocabulary" in parts


DOMAIN = Custom()

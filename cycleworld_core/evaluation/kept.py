"""Finished parts of a long measurement wait on disk, so that a stopped one goes on from there."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from cycleworld_core.evaluation.statistics import Tally
from cycleworld_core.io.files import read_json, write_json
from cycleworld_core.randomness import seed_for


@dataclass
class Kept:
    folder: Path | None
    """With None, nothing is kept."""
    paths: list[Path] = field(default_factory=list)

    def tallies(self, settings: object, measure: Callable[[], Mapping[str, Tally]]) -> Mapping[str, Tally]:
        """What `measure` gives, or gave before under the same settings."""
        if self.folder is None:
            return measure()
        self.paths.append(path := self.folder / f"part-{seed_for(settings):x}.json")
        if not path.exists():
            lists = {name: [tally.total.tolist(), tally.count.tolist()] for name, tally in measure().items()}
            self.folder.mkdir(parents=True, exist_ok=True)
            write_json(path, lists)
        return {name: Tally(*np.array(pair)) for name, pair in read_json(path).items()}

    def discard(self) -> None:
        """Once the measurement is whole."""
        for path in self.paths:
            path.unlink(missing_ok=True)

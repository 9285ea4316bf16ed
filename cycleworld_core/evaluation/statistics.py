"""Scores with 95% intervals, from resampling whole videos."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

RESAMPLES = 2000
FEWEST = 5  # videos for an interval that means something


def resamples(videos: int, count: int) -> NDArray[np.int64]:
    """Indices of all the videos, followed by `count` draws with replacement."""
    return np.concatenate([np.arange(videos)[None], np.random.default_rng(0).integers(videos, size=(count, videos))])


@dataclass(frozen=True)
class Estimate:
    value: float | None
    """None if nothing could be measured."""
    low: float | None
    high: float | None
    samples: int

    @classmethod
    def of(cls, scores: NDArray[np.float64], samples: int) -> "Estimate":
        """From the score itself, followed by its resampled values."""
        if np.isnan(scores[0]):
            return cls(None, None, None, samples)
        low, high = np.nanpercentile(scores[1:], [2.5, 97.5])
        return cls(float(scores[0]), float(low), float(high), samples)

    @property
    def trusted(self) -> bool:
        return self.samples >= FEWEST

    def __format__(self, spec: str) -> str:
        return "n/a" if self.value is None else f"{self.value:{spec}} ({self.low:{spec}} to {self.high:{spec}})"


@dataclass(frozen=True)
class Tally:
    """A score as a sum over a count, with one entry per video."""

    total: NDArray[Any]
    count: NDArray[Any]

    @classmethod
    def of(cls, values: ArrayLike, counted: ArrayLike = True) -> "Tally":
        """The mean of values [videos, ...], where `counted` holds."""
        values, counted = np.broadcast_arrays(np.asarray(values), counted)
        axes = tuple(range(1, values.ndim))
        return cls(np.where(counted, values, 0).sum(axes, float), counted.sum(axes, float))

    @classmethod
    def join(cls, batches: Sequence["Tally"]) -> "Tally":
        return cls(np.concatenate([b.total for b in batches]), np.concatenate([b.count for b in batches]))

    def estimate(self, minus: "Tally | None" = None) -> Estimate:
        """The score, or its paired difference from that of the same seeds under another setting."""
        n = len(self.total)
        picks = resamples(n, RESAMPLES)
        return Estimate.of(self._ratio(picks) - (minus._ratio(picks) if minus else 0), n)

    def median(self) -> float | None:
        """The score of the middle video."""
        counted = self.count > 0
        return float(np.median(self.total[counted] / self.count[counted])) if counted.any() else None

    def _ratio(self, picks: NDArray[np.int64]) -> NDArray[np.float64]:
        count = self.count[picks].sum(1)
        return self.total[picks].sum(1) / np.where(count > 0, count, np.nan)

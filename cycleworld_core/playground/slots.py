"""Sharing one machine: a few videos are made at a time, and the others wait in line."""

import threading
import time
from collections.abc import Callable, Hashable


class Slots:
    def __init__(
        self,
        count: int,
        on_idle: Callable[[Hashable], None],
        patience: float,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """Whoever has not asked for `patience` seconds loses their slot or place, and `on_idle` is told."""
        self.count, self.on_idle, self.patience, self.clock = count, on_idle, patience, clock
        self._line: dict[Hashable, float] = {}  # in order of arrival; the first `count` hold the slots
        self._lock = threading.Lock()

    def ask(self, who: Hashable) -> int:
        """0 if they may generate now, and otherwise their place in the line."""
        with self._lock:
            self._line[who] = now = self.clock()
            idle = [other for other, seen in self._line.items() if now - seen > self.patience]
            for other in idle:
                del self._line[other]
            place = max(0, list(self._line).index(who) + 1 - self.count)
        for other in idle:
            self.on_idle(other)
        return place

    def leave(self, who: Hashable) -> None:
        with self._lock:
            self._line.pop(who, None)

"""One browser tab's video, and the messages that keep its player in step."""

import base64
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count, islice, pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import NDArray
from plotly.graph_objects import Figure

from cycleworld_app.plots import discrepancy_chart, jpeg
from cycleworld_core.errors import Refusal
from cycleworld_core.io.run import Run
from cycleworld_core.playground.session import Session, side_by_side
from cycleworld_core.sampling.chunk import Chunk

Message = dict[str, Any]
BACKLOG = 4  # chunks per message, when the player catches up
_serial = count(1)


def packed(chunk: Chunk, sides: Sequence[NDArray[np.uint8]]) -> Message:
    frames = side_by_side(sides)
    sheet = base64.b64encode(jpeg(frames.reshape(-1, *frames.shape[2:]))).decode()
    return {"index": chunk.index, "count": len(frames), "text": chunk.text, "jpeg": sheet}


def poster(chunk: Chunk) -> Message:
    fields = {"serial": 0, "id": 0, "keep": 0, "state": "done", "made": 1, "fps": 16, "pictures": 1, "note": ""}
    return {**fields, "labels": [], "segments": [], "chunks": [packed(chunk, [chunk.frames[:1]])]}


@dataclass(eq=False)
class Tab:
    session: Session | None = None
    saved: Run | None = None
    """An opened run that can only be played, since its weights are not here."""
    video: int = 0
    keep: int = 0
    """Chunks that this video shares with the one before, which the player need not fetch again."""
    stopped: bool = False
    note: str = ""
    used: float = field(default_factory=time.monotonic)
    lock: threading.RLock = field(default_factory=threading.RLock)
    _files: TemporaryDirectory[str] = field(default_factory=lambda: TemporaryDirectory(prefix="cycleworld-"))
    _pictures: tuple[int, Iterator[Any]] = (-1, iter(()))

    @property
    def folder(self) -> Path:
        return Path(self._files.name)

    def need_session(self) -> Session:
        if self.session is None:
            raise Refusal(self.note if self.saved else "Play a video first.")
        return self.session

    def show(self, session: Session | None, saved: Run | None = None, keep: int = 0, note: str = "") -> None:
        self.release()
        self.session, self.saved, self.keep, self.note = session, saved, keep, note
        self.video, self.stopped, self._pictures = next(_serial), False, (-1, iter(()))

    def release(self) -> None:
        if self.session:
            self.session.release()

    def close(self) -> None:
        self.show(None)
        self._files.cleanup()

    @property
    def chunks(self) -> list[Chunk]:
        if self.session:
            return self.session.sides[0].history[: self.session.made]
        return self.saved.chunks if self.saved else []

    @property
    def running(self) -> bool:
        return bool(self.session and not self.session.finished and not self.stopped)

    def backlog(self, have: int) -> list[Message]:
        chunks = self.chunks[have : have + BACKLOG]
        return [packed(c, self.session.frames(c.index) if self.session else self._saved_frames(c)) for c in chunks]

    def _saved_frames(self, chunk: Chunk) -> list[NDArray[np.uint8]]:
        assert self.saved
        (position, pictures), size = self._pictures, 4 * self.saved.origin.sampler.chunk_frames
        if position != chunk.index:
            pictures = islice(self.saved.pictures(), size * chunk.index, None)
        self._pictures = chunk.index + 1, pictures
        width, height = self.saved.origin.size
        return [np.stack(list(islice(pictures, size)) or [np.zeros((height, width, 3), np.uint8)])]

    def message(self, chunks: Sequence[Message] = (), waiting: str = "") -> Message:
        """Everything but the pictures is repeated each time, so a lost message does no harm."""
        session, source = self.session, self.session or self.saved
        fps = session.world.card.fps if session else self.saved.origin.fps if self.saved else 16
        starts = [*(s.start for s in source.timeline.segments), source.timeline.seconds] if source else [0]
        texts = [" + ".join(s.prompts) for s in source.timeline.segments] if source else []
        state = "waiting" if waiting else "live" if self.running else "stopped" if self.stopped else "done"
        return {
            "serial": next(_serial),
            "id": self.video,
            "keep": self.keep,
            "state": state,
            "note": waiting or self.note,
            "made": len(self.chunks),
            "fps": fps,
            "pictures": round(starts[-1] * fps),
            "labels": session.labels[::-1] if session and session.rival else [],
            "segments": [[b - a, text[:200]] for (a, b), text in zip(pairwise(starts), texts, strict=True)],
            "chunks": list(chunks),
        }

    def chart(self) -> Figure:
        if not (session := self.session):
            return discrepancy_chart(self.chunks)
        names = [f"{label} ({place})" for label, place in zip(session.labels, ("right", "left"), strict=False)]
        curves = {
            name: side.history
            for name, side in zip(names if session.rival else session.labels, session.sides, strict=True)
        }
        return discrepancy_chart(
            curves, max(session.timeline.seconds, session.made * session.world.chunk_seconds), session.parent
        )

"""What the server keeps for each browser tab. It outlives a reload and a dropped connection."""

import re
import secrets
import shutil
import threading
import time
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

from cycleworld_app.web import form
from cycleworld_app.web.form import HeldGuidance, Values
from cycleworld_app.web.worlds import WorldLoader
from cycleworld_core.cycle.guidance import Guidance
from cycleworld_core.errors import Refusal, require
from cycleworld_core.models.world import World
from cycleworld_core.playground.session import Rival, Session
from cycleworld_core.playground.sides import Side
from cycleworld_core.playground.slots import Slots
from cycleworld_core.playground.video import Video

MAX_VIDEOS = 8
AWAY = 15 * 60  # seconds that a tab is kept after its connection ends
FORGET_AFTER = 6 * 3600  # seconds, for a tab whose closing went unnoticed


@dataclass(eq=False)
class Entry:
    """A video in a tab's list, with all that the page says about it."""

    video: Video[Side]
    settings: Values
    """The controls as they were left, to return to."""
    origin: str = ""
    notice: str = ""
    """HTML: what the last steering did."""
    note: str = ""
    """Shown on the picture: why it waits or has stopped."""
    number: int = 0
    running: bool = False
    """Whether the player may ask for new chunks."""
    report: tuple[int, list[dict[str, Any]]] = (0, [])
    """The scores, and of how many chunks they are."""
    id: str = field(default_factory=lambda: secrets.token_hex(6))

    def __post_init__(self) -> None:
        self.planned = [self.settings[name] for name in form.PLAN]

    @property
    def session(self) -> Session:
        if not isinstance(self.video, Session):
            raise Refusal("This video can only be played and exported. Choose another under Videos.")
        return self.video


class Tab:
    def __init__(self, worlds: WorldLoader, slots: Slots) -> None:
        self.worlds, self.slots = worlds, slots
        self.entries: list[Entry] = []
        self.shown: Entry | None = None
        self.cue: dict[str, Any] = {}
        """The last order to the player."""
        self.world_name = worlds.first.card.name
        """Whose example is shown while there is no video."""
        # Each world has its own settings, start and LoRA, so that choosing another loses none.
        self.drafts: dict[str, Values] = {}
        self.starts: dict[str, Path] = {}
        self.loras: dict[str, Path] = {}
        self.script: Path | None = None
        self.pages: set[str] = set()
        """Gradio's sessions that are connected to it."""
        self.used, self.lock = time.monotonic(), threading.RLock()
        self._held: HeldGuidance | None = None
        self._files = TemporaryDirectory(prefix="cycleworld-")
        self.folder = Path(self._files.name)

    # Videos

    @property
    def entry(self) -> Entry:
        if self.shown is None:
            raise Refusal("Play a video first.")
        return self.shown

    def find(self, video_id: str | None) -> Entry:
        for entry in self.entries:
            if entry.id == video_id:
                return entry
        raise Refusal("Choose one of the videos in the list.")

    def add(self, entry: Entry, picture: int = 0) -> None:
        """Show a new video. When the list is full, the one that was last shown longest ago makes room."""
        entry.number = 1 + max((each.number for each in self.entries), default=0)
        self.entries = [*self.entries, entry][-MAX_VIDEOS:]
        self.show(entry, picture)

    def show(self, entry: Entry, picture: int = 0) -> None:
        self.halt()
        self.shown = entry
        self.entries.sort(key=lambda each: each is entry)
        self.order(play=True, picture=picture)

    def order(self, play: bool, picture: int | None = None, at_least: int = 0) -> None:
        """Have the player play or pause, from this picture or from where it is."""
        self.cue = {"id": secrets.token_hex(6), "play": play, "picture": picture, "atLeast": at_least}

    def leave_settings(self, values: Values) -> None:
        """The controls are about to be replaced. Their world and the video that is shown remember them."""
        self.drafts[values["world"]] = form.settings(values)
        if self.shown and self.shown.settings["world"] == values["world"]:
            self.shown.settings = form.settings(values)

    def halt(self) -> None:
        """Stop generating, and give up the slot and the caches."""
        self.slots.leave(self)
        if self.shown:
            self.shown.running = False
            self.shown.video.release()

    def close(self) -> None:
        self.halt()
        self.entries, self.shown = [], None
        self._files.cleanup()

    # Files

    def keep(self, uploads: Sequence[dict[str, Any]]) -> list[Path]:
        """Copies in one new folder, since Gradio clears its own uploads away."""
        folder = mkdtemp(dir=self.folder)
        return [Path(shutil.copy(upload["path"], folder)) for upload in uploads]

    def without_paths(self, message: object) -> str:
        """Visitors know their files by name, and should not learn the server's folders."""
        own = re.escape(str(self.folder))
        text = re.sub(rf"{own}[/\\]tmp\w+[/\\](?:run[/\\])?", "", str(message))
        return re.sub(rf"{own}(?:[/\\]tmp\w+)?", "the upload", text)

    # The controls, in the core's types

    def world(self, values: Values, **changes: str) -> World:
        values = values | changes
        name = values["world"]
        return self.worlds.get(name, values["variant"], values["corrector"], form.size(values), self.loras.get(name))

    def held_guidance(self, values: Values) -> HeldGuidance:
        world = self.worlds.get(values["world"], corrector=values["corrector"])
        if self._held is None or self._held.world.hashes != world.hashes:
            self._held = HeldGuidance(world, self.worlds.guidance(world)[0])
        return self._held

    def guidance(self, values: Values) -> Guidance | None:
        return self.held_guidance(values).read(values)

    def rival(self, values: Values) -> Rival | None:
        choice = values["rival"]
        require(choice in form.rivals(self.worlds, values["world"]), f"This world cannot be compared with {choice}.")
        if choice == form.CGI_OFF:
            return Rival(eta=0)
        if choice == form.OTHER_ETA:
            eta = form.RIVAL_ETA.checked(values["rival_eta"])
            require(eta != values["eta"], f"Both sides would have η {eta:g}. Change one of them.")
            return Rival(eta=eta)
        if choice == form.NO_RIVAL:
            return None
        part = "variant" if choice == form.OTHER_VARIANT else "corrector"
        other = values[f"rival_{part}"]
        require(other != values[part], f"Both sides would have the {part} {other}. Change one of them.")
        return Rival(world=self.world(values, **{part: other}))


class Tabs:
    """The tabs, by a key that each browser tab makes up and keeps."""

    def __init__(self, worlds: WorldLoader) -> None:
        count, patience = (1, 60) if worlds.offers_full_size else (4, 5)
        self.worlds, self.slots, self.away = worlds, Slots(count, self._rest, patience), float(AWAY)
        self.open: dict[str, Tab] = {}
        self._lock = threading.Lock()

    def get(self, key: str, page: str) -> Tab:
        self.sweep()
        with self._lock:
            tab = self.open[key] = self.open.get(key) or Tab(self.worlds, self.slots)
            tab.used = time.monotonic()
            tab.pages.add(page)
        return tab

    def disconnect(self, page: str) -> None:
        with self._lock:
            tabs = [tab for tab in self.open.values() if page in tab.pages]
        for tab in tabs:
            tab.pages.discard(page)
            tab.used = time.monotonic()
            self.slots.leave(tab)
            self._rest(tab)
            timer = threading.Timer(self.away, self.sweep)
            timer.daemon = True
            timer.start()

    def sweep(self) -> None:
        now = time.monotonic()
        with self._lock:
            stale = [k for k, tab in self.open.items() if now - tab.used >= (FORGET_AFTER if tab.pages else self.away)]
            tabs = [self.open.pop(key) for key in stale]
        for tab in tabs:
            with tab.lock:
                tab.close()

    @staticmethod
    def _rest(tab: Hashable) -> None:
        """Free its caches, unless it is at work."""
        if isinstance(tab, Tab) and tab.lock.acquire(blocking=False):
            try:
                if tab.shown:
                    tab.shown.video.release()
            finally:
                tab.lock.release()

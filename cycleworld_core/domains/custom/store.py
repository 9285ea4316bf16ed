"""Encoded episodes on disk, a file for each. Training reads only the rows of its batch, so memory does not grow."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from tqdm.auto import tqdm

from cycleworld_core.domains.custom.codecs import encoded
from cycleworld_core.domains.custom.episodes import Episode
from cycleworld_core.errors import Refusal
from cycleworld_core.io.files import replacing
from cycleworld_core.io.states import Columns, between
from cycleworld_core.io.text import located
from cycleworld_core.models.codec import Codec, Size, VideoCodec
from cycleworld_core.models.world import Card

FORMAT = 1
ENCODED, INDEX = "encoded", "index.json"
PAIR = 6  # latent frames: two chunks


@dataclass(frozen=True)
class Span:
    """Latent frames of one episode. Without an end, all that it has."""

    episode: int
    first: int = 0
    end: int | None = None


@dataclass(frozen=True)
class Split:
    training: Sequence[Span]
    tuning: Sequence[Span]
    """Held out, for choosing the guidance."""
    report: Sequence[Span]
    """Held out, for the scores."""

    @classmethod
    def of(cls, episodes: int, frames: Callable[[int], int], every: int) -> "Split":
        """Hold out one episode in `every`. Of fewer than ten, hold out the end of each that is long enough."""
        if episodes >= 10:
            held = [Span(n) for n in range(0, episodes, every)]
            return cls([Span(n) for n in range(episodes) if n % every], held[1::2], held[::2])
        training, tuning, report = list[Span](), list[Span](), list[Span]()
        for n, length in enumerate(map(frames, range(episodes))):
            tail = max(PAIR, length // every) if length >= 2 * PAIR else 0
            training.append(Span(n, 0, length - tail))
            if tail >= 2 * PAIR:
                tuning.append(Span(n, length - tail, length - tail // 2))
                report.append(Span(n, length - tail // 2, length))
            elif tail:
                (tuning if len(tuning) < len(report) else report).append(Span(n, length - tail, length))
        return cls(training, tuning, report)


@dataclass(frozen=True)
class Index:
    """It is written last, so a store that has one is whole."""

    captions: Sequence[str]
    size: Size
    split: Split
    columns: Columns = Columns()
    hashes: Sequence[str] = ()
    """Of the files that were encoded."""
    format: int = FORMAT


@dataclass(frozen=True, eq=False)
class Store:
    """A row is a picture's latent with the action that led to it, or a frame's with four where the codec mixes them."""

    folder: Path
    card: Card
    codec: Codec

    @property
    def rows_per_frame(self) -> int:
        return self.codec.separable_pictures

    @cached_property
    def row(self) -> np.dtype[Any]:
        channels, height, width = self.codec.latent_shape(self.card.size)
        number = "<f2" if isinstance(self.codec, VideoCodec) else "<f4"
        latent = channels // self.rows_per_frame, height, width
        size = self.card.actions.size if self.card.actions else 0
        actions = self.codec.pictures_per_frame // self.rows_per_frame, size
        return np.dtype([("latent", number, latent), ("actions", "<f8", actions)])

    def frames(self, span: Span) -> range:
        stored = self._path(span.episode).stat().st_size // self.row.itemsize // self.rows_per_frame
        return range(span.first, stored if span.end is None else span.end)

    def read(self, places: Sequence[tuple[int, int]], frames: int) -> tuple[Tensor, Tensor]:
        """From each episode and row: latents [batch, frames, channels, height, width], and [batch, pictures, size]."""
        rows = np.empty((len(places), frames * self.rows_per_frame), self.row)
        for into, (episode, first) in zip(rows, places, strict=True):
            with self._path(episode).open("rb", buffering=0) as file:
                file.seek(first * self.row.itemsize)
                if file.readinto(into.view(np.uint8).data) != into.nbytes:
                    raise Refusal(f"{file.name} is cut short. Delete its folder, and train again to encode it anew.")
        latents = torch.from_numpy(rows["latent"].astype(np.float32)).unflatten(1, (frames, -1)).flatten(2, 3)
        return latents, torch.from_numpy(rows["actions"].copy()).flatten(1, 2)

    def write(self, episodes: Sequence[Episode], device: torch.device | str) -> None:
        """Those that are already there are kept, so this resumes."""
        with tqdm(desc="encoding", unit=" pictures", leave=False, delay=1, mininterval=1) as bar:
            for number, episode in enumerate(episodes):
                bar.set_postfix_str(f"episode {number + 1} of {len(episodes)}", refresh=False)
                if not self._path(number).exists():
                    self._write(self._path(number), episode, device, bar.update)

    def _write(self, path: Path, episode: Episode, device: torch.device | str, tick: Callable[[int], Any]) -> None:
        actions, count, written = self._leading_actions(episode), 0, 0

        def counted() -> Any:
            nonlocal count
            for count, observation in enumerate(episode.observations(self.card.size), 1):  # noqa: B007
                yield observation

        with replacing(path) as partial, partial.open("wb") as file:
            for latents in encoded(self.codec, counted(), device):
                pictures = len(latents) * self.codec.pictures_per_frame
                rows = np.zeros(len(latents) * self.rows_per_frame, self.row)
                rows["latent"] = latents.numpy().reshape(rows["latent"].shape)
                if actions is not None:  # Too few are refused below, once the pictures are counted.
                    mine = actions.take(range(written, written + pictures), 0, mode="clip")
                    rows["actions"] = mine.reshape(rows["actions"].shape)
                file.write(rows.tobytes())
                written += pictures
                tick(pictures)
            if episode.actions:
                between(episode.actions(), count, episode.name)

    def _leading_actions(self, episode: Episode) -> NDArray[Any] | None:
        """The action that led to each picture, with a typical one for those of the first frame that have none."""
        if not (episode.actions and (space := self.card.actions)):
            return None
        with located(episode.name):
            given = space.checked(episode.actions(), 1)[0]
        unknown = 1 + self.codec.pictures_per_frame - self.codec.picture_count(1)
        return torch.cat([space.typical.expand(unknown, -1), given]).numpy()

    def _path(self, episode: int) -> Path:
        return self.folder / f"{episode:06}.bin"

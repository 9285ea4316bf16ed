"""The first step of training: split the data, fit and judge the codec, and encode everything once."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm.auto import tqdm

from cycleworld_core.domains.custom.codecs import fit_codec, frame_count, psnr, round_trip
from cycleworld_core.domains.custom.datasets import Dataset
from cycleworld_core.domains.custom.episodes import SHORTEST, in_sight
from cycleworld_core.domains.custom.store import INDEX, Index, Span, Split, Store
from cycleworld_core.evaluation.figures import strip
from cycleworld_core.io.files import replacing, write_json
from cycleworld_core.io.states import Columns
from cycleworld_core.models.codec import Codec
from cycleworld_core.worlds.parts import load_part, save_part

JUDGED = 4  # held-out episodes, of which the first two chunks are shown to the codec
log = logging.getLogger(__name__)


def prepare(
    store: Store, data: Dataset, columns: Columns, hashes: Sequence[str], every: int, fit_all: bool, device: str
) -> None:
    """Fill the store, whose codec is still to be fitted: on the training part, or with `fit_all` on all the data."""
    folder, episodes = store.folder, data.episodes
    split = Split.of(len(episodes), lambda n: frame_count(store.codec, episodes[n].count()), every)
    if not (folder / "codec" / "config.json").exists():
        spans = [Span(n) for n in range(len(episodes))] if fit_all else split.training
        bar = tqdm(spans, "fitting the codec", leave=False, delay=1)
        seen = (in_sight(_observations(data, span), "reading") for span in bar)
        save_part(fit_codec(store.codec, seen), folder / "codec")
    codec = load_part(folder / "codec", Codec, device=device)  # type: ignore[type-abstract]
    if data.has_pictures:
        _judge(codec, data, split, folder.parents[1] / "codec.png", device)
    Store(folder, store.card, codec).write(episodes, device)
    index = Index([episode.caption for episode in episodes], data.size, split, columns, hashes)
    write_json(folder / INDEX, asdict(index))


def _observations(data: Dataset, span: Span) -> Iterator[NDArray[Any]]:
    end = None if span.end is None else 4 * span.end
    return islice(data.episodes[span.episode].observations(data.size), 4 * span.first, end)


def _judge(codec: Codec, data: Dataset, split: Split, path: Path, device: str) -> None:
    """Say and show what the codec leaves of the pictures. No generator can do better."""
    spans, pairs = split.tuning or split.report or split.training, []
    for span in tqdm(spans[:JUDGED], "judging the codec", leave=False, delay=1):
        pictures = list(islice(_observations(data, span), SHORTEST))
        copies = round_trip(codec, pictures, data.size, device)
        pairs.append((np.stack(pictures[: len(copies)]), copies))
    shown = np.linspace(0, len(pairs[0][1]) - 1, 4).astype(int)
    with replacing(path) as partial:
        rows = {"data": list(pairs[0][0][shown]), "codec": list(pairs[0][1][shown])}
        strip(rows, (shown / data.fps).tolist()).savefig(partial, format="png")
    part = "training" if spans is split.training else "held-out"
    log.warning("The codec's PSNR is %.1f dB on %s pictures. See %s; --codec chooses another.", psnr(pairs), part, path)

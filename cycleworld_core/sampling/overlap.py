"""Decoding and saving a chunk while the next one is being made."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import replace

from cycleworld_core.sampling.chunk import Chunk
from cycleworld_core.sampling.rollout import Rollout

OVERLAPPING = {"cuda"}
"""On a CPU a second thread only competes for the cores, and MPS cannot serve two."""


def deliver(rollout: Rollout, chunks: Iterable[Chunk], *receivers: Callable[[Chunk], object]) -> None:
    """Decode the chunks of a rollout that has decode=False, and hand them over in order.

    On a GPU a second thread does it, at most one chunk behind. If generation fails, that chunk is still delivered.
    """

    def hand_over(chunk: Chunk) -> None:
        chunk = replace(chunk, frames=rollout.frames(chunk))
        for receive in receivers:
            receive(chunk)

    if rollout.world.device.type not in OVERLAPPING:
        for chunk in chunks:
            hand_over(chunk)
        return
    with ThreadPoolExecutor(1) as thread:
        behind = thread.submit(lambda: None)
        try:
            for chunk in chunks:
                behind.result()
                behind = thread.submit(hand_over, chunk)
        finally:
            while not behind.done():  # The receivers' files must outlive their last write.
                with suppress(KeyboardInterrupt):
                    wait([behind])
            behind.result()

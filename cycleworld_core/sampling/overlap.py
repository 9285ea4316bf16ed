"""Decoding and saving a chunk while the next one is being made."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import replace

from cycleworld_core.sampling.chunk import Chunk
from cycleworld_core.sampling.rollout import Rollout


def deliver(rollout: Rollout, chunks: Iterable[Chunk], *receivers: Callable[[Chunk], object]) -> None:
    """Decode the chunks of a rollout that has decode=False, and hand them over in order, on a second thread.

    That thread is never more than one chunk behind. If generation fails or is interrupted, it finishes its chunk.
    """

    def hand_over(chunk: Chunk) -> None:
        chunk = replace(chunk, frames=rollout.frames(chunk))
        for receive in receivers:
            receive(chunk)

    with ThreadPoolExecutor(1) as thread:
        behind = thread.submit(lambda: None)
        try:
            for chunk in chunks:
                behind.result()
                behind = thread.submit(hand_over, chunk)
                if rollout.world.device.type == "mps":  # It cannot serve two threads at once.
                    behind.result()
        finally:
            while not behind.done():  # The receivers' files must outlive their last write.
                with suppress(KeyboardInterrupt):
                    wait([behind])
            behind.result()

"""Video files. Frames are uint8 [pictures, height, width, 3]."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from fractions import Fraction
from itertools import chain, islice, pairwise, repeat
from pathlib import Path

import av
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from cycleworld_core.errors import require
from cycleworld_core.io.pictures import Shown, readable, shown
from cycleworld_core.models.codec import Size

Frames = NDArray[np.uint8]
_BT601 = 6


class VideoWriter:
    """An MP4 in fragments, which plays up to the last picture but one even if the process is killed."""

    def __init__(self, path: Path, size: Size, fps: float) -> None:
        flags = {"movflags": "frag_every_frame+empty_moov+default_base_moof", "flush_packets": "1"}
        self.container = av.open(str(path.absolute()), "w", "mp4", container_options=flags)
        options = {"preset": "veryfast", "tune": "zerolatency", "crf": "16", "g": "48"}
        self.stream = self.container.add_stream("libx264", Fraction(fps).limit_denominator(1001), options)
        self.stream.width, self.stream.height = size
        self.stream.pix_fmt = "yuv420p"
        self.stream.codec_context.colorspace = _BT601  # which the conversion uses; players would guess by size
        self.converter = av.video.reformatter.VideoReformatter()

    def write(self, frames: Frames) -> None:
        for picture in frames:
            frame = av.VideoFrame.from_numpy_buffer(np.ascontiguousarray(picture), "rgb24")
            self.container.mux(self.stream.encode(self.converter.reformat(frame, format="yuv420p")))

    def close(self) -> None:
        try:
            self.container.mux(self.stream.encode())
        finally:
            self.container.close()


def write_video(path: Path, chunks: Iterable[Frames], size: Size, fps: float) -> None:
    with closing(VideoWriter(path, size, fps)) as writer:
        for frames in chunks:
            writer.write(frames)


def read_pictures(
    path: Path, size: Size | None = None, fps: float | None = None, start: float = 0.0
) -> Iterator[Frames]:
    """The pictures of a clip or a still. `size` crops and scales them; `fps` resamples them.

    start: in seconds on the file's own clock. Pictures that are half over by then are left out.
    """
    with readable(path):
        pictures = (each for each in shown(path, start) if not start or each.start + each.duration / 2 > start)
        for picture, times in _resampled(pictures, fps) if fps else zip(pictures, repeat(1)):
            if times:
                yield from repeat(fitted(picture.draw(), size), times)


def fitted(image: Image.Image, size: Size | None) -> Frames:
    return np.array(ImageOps.fit(image, size) if size and image.size != size else image)


def picture_rate(path: Path) -> float:
    """Pictures a second at the start of a clip."""
    with readable(path):
        times = [picture.start for picture in islice(shown(path), 61)]
    require(times and times[-1] > times[0], f"{path} is too short: it holds one picture at most.")
    return round((len(times) - 1) / (times[-1] - times[0]), 2)


def _resampled(pictures: Iterator[Shown], fps: float) -> Iterator[tuple[Shown, int]]:
    """Each picture, with the number of ticks for which it is on the screen. It stays until the next one starts."""
    clock, given = 0.0, 0
    for picture, following in pairwise(chain(pictures, [None])):
        assert picture is not None
        # Where recordings were joined, the file's clock jumps back.
        clock += following.start - picture.start if following and following.start >= picture.start else picture.duration
        due = max(round(clock * fps), following is None)
        yield picture, due - given
        given = due

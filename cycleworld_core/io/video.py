"""Video files. Frames are uint8 [pictures, height, width, 3]."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from fractions import Fraction
from itertools import islice
from pathlib import Path

import av
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from cycleworld_core.errors import Refusal, require
from cycleworld_core.models.codec import Size

Frames = NDArray[np.uint8]
STILLS = {".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff"}
GIF_PICTURES, GIF_SIDE = 2000, 480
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


def write_gif(path: Path, pictures: Iterable[Frames], fps: float) -> None:
    """The first GIF_PICTURES pictures, at most GIF_SIDE pixels wide."""

    def small(picture: Frames) -> Image.Image:
        image = Image.fromarray(picture)
        image.thumbnail((GIF_SIDE, GIF_SIDE))
        return image.quantize(method=Image.Quantize.FASTOCTREE)

    first, *rest = map(small, islice(pictures, GIF_PICTURES))
    ticks = np.round(np.arange(len(rest) + 2) * 100 / fps)  # A GIF counts in hundredths of a second.
    first.save(path, save_all=True, append_images=rest, duration=(10 * np.diff(ticks)).tolist(), loop=0)


def read_pictures(path: Path, size: Size | None = None, fps: float | None = None) -> Iterator[Frames]:
    """The pictures of a video or a still, upright. `size` crops and scales them; `fps` resamples them."""
    require(path.is_file(), f"There is no file {path}.")
    try:
        for image in _still(path) if path.suffix.lower() in STILLS else _moving(path, fps):
            yield np.array(ImageOps.fit(image, size) if size and image.size != size else image)
    except (av.FFmpegError, OSError, IndexError, Image.DecompressionBombError) as error:
        raise Refusal(f"{path} cannot be read as a picture or a video. Try PNG, JPEG or MP4.") from error


def _still(path: Path) -> Iterator[Image.Image]:
    with Image.open(path) as image:
        yield ImageOps.exif_transpose(image).convert("RGB")


def _moving(path: Path, fps: float | None) -> Iterator[Image.Image]:
    with path.open("rb") as file, av.open(file, "r", options={"protocol_whitelist": "none"}) as container:
        stream, given = container.streams.video[0], 0
        for number, frame in enumerate(container.decode(stream)):
            if number == 0:
                origin = frame.time - 1 / float(stream.guessed_rate or 1)
            due = round((frame.time - origin) * fps) if fps else number + 1  # pictures by the end of this frame
            if due > given:
                yield from [frame.to_image().rotate(frame.rotation, expand=True)] * (due - given)
                given = due

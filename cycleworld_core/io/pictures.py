"""Pictures and clips, decoded to look as a viewer shows them: upright, in sRGB, and on white where transparent."""

import io
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from PIL import Image, ImageCms, ImageOps, ImageSequence

from cycleworld_core.errors import Refusal, require

STILLS = {".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff", ".heic", ".heif", ".avif"}
ANIMATIONS = {".gif", ".webp", ".png", ".apng", ".avif"}
VIDEOS = {
    *(".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mts", ".m2ts", ".ts"),
    *(".mpg", ".mpeg", ".wmv", ".flv", ".ogv", ".3gp", ".mxf", ".y4m"),
}
_HDR = {16, 18}  # FFmpeg's numbers for the transfer curves PQ and HLG
_tone_mapping = threading.Lock()


class Shown(NamedTuple):
    """A picture of a file. Times are in seconds, and a still lasts for none."""

    start: float
    duration: float
    draw: Callable[[], Image.Image]


def shown(path: Path, start: float = 0.0) -> Iterator[Shown]:
    """A file's pictures in order. A video's begin with the last key frame before `start`."""
    return _by_pillow(path) if path.suffix.lower() in STILLS | ANIMATIONS else _by_ffmpeg(path, start)


def is_clip(path: Path) -> bool:
    if path.suffix.lower() not in ANIMATIONS:
        return path.suffix.lower() in VIDEOS
    with readable(path), Image.open(path) as image:
        return getattr(image, "is_animated", False)


@contextmanager
def readable(path: Path) -> Iterator[None]:
    """Turn a decoder's failure into a refusal."""
    require(path.is_file(), f"There is no file {path}.")
    try:
        yield
    except Refusal:
        raise
    except (av.FFmpegError, OSError, IndexError, ValueError, EOFError, Image.DecompressionBombError) as error:
        raise Refusal(f"{path} cannot be read as a picture or a video. Try PNG, JPEG or MP4.") from error


def as_seen(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # Pillow would clip 16 bits to 8, not scale them.
        image = Image.fromarray(np.round(np.asarray(image) / 257).clip(0, 255).astype(np.uint8))
    elif image.mode == "F":
        image = Image.fromarray(np.round(255 * np.asarray(image).clip(0, 1)).astype(np.uint8))
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    colours = _in_srgb(image)
    return colours if alpha is None else Image.composite(colours, Image.new("RGB", image.size, "white"), alpha)


def _in_srgb(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    if not profile or image.mode not in ("RGB", "RGBA", "CMYK", "L"):
        return image.convert("RGB")
    try:
        return ImageCms.profileToProfile(image, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB")  # type: ignore[return-value]
    except ImageCms.PyCMSError:  # Viewers ignore a profile that does not fit.
        return image.convert("RGB")


def _by_pillow(path: Path) -> Iterator[Shown]:
    if path.suffix.lower() in (".heic", ".heif"):
        try:
            from pillow_heif import register_heif_opener
        except ImportError as error:
            raise Refusal(f"To read {path}, run `pip install pillow-heif`, or save it as a JPEG.") from error
        register_heif_opener()
    with Image.open(path) as image:
        # The further pictures of a TIFF, a JPEG or a HEIC are pages, previews or depth maps.
        if path.suffix.lower() not in ANIMATIONS or not getattr(image, "is_animated", False):
            yield Shown(0, 0, partial(as_seen, image.copy()))
            return
        start = 0.0
        for frame in ImageSequence.Iterator(image):
            picture = frame.copy()  # A WebP's duration is known once it is loaded.
            milliseconds = frame.info.get("duration", 0)
            duration = milliseconds / 1000 if milliseconds > 10 else 0.1  # as browsers play it
            yield Shown(start, duration, partial(as_seen, picture))
            start += duration


def _by_ffmpeg(path: Path, start: float) -> Iterator[Shown]:
    with path.open("rb") as file, av.open(file, "r", options={"protocol_whitelist": "none"}) as container:
        stream = container.streams.video[0]
        usual, end = 1 / float(stream.guessed_rate or 25), 0.0
        if start:
            container.seek(int(start * av.time_base))
        for frame in container.decode(stream):
            time = end if frame.time is None else frame.time
            duration = float(frame.duration * frame.time_base) if frame.duration and frame.time_base else usual
            end = time + duration
            yield Shown(time, duration, partial(_drawn, frame, stream.sample_aspect_ratio or 1))


def _drawn(frame: av.VideoFrame, pixel_aspect: Fraction | int) -> Image.Image:
    if frame.color_trc in _HDR:
        with _tone_mapping:
            graph = _tone_mapper(frame.width, frame.height, frame.format.name)
            graph.push(frame)
            image = graph.pull().to_image()  # type: ignore[union-attr]
    elif any(component.is_alpha for component in frame.format.components):
        image = as_seen(Image.fromarray(frame.to_ndarray(format="rgba")))
    else:
        image = frame.to_image()
    image = image.resize((round(image.width * pixel_aspect), image.height))
    return image.rotate(frame.rotation, expand=True)


@lru_cache(2)  # Each takes seconds to prepare.
def _tone_mapper(width: int, height: int, pixels: str) -> av.filter.Graph:
    """HDR's reference white becomes white, and brighter highlights are clipped."""
    graph = av.filter.Graph()
    graph.link_nodes(
        graph.add_buffer(width=width, height=height, format=pixels, time_base=Fraction(1, 1000)),
        graph.add("scale", "out_transfer=bt709:out_primaries=bt709:intent=relative_colorimetric"),
        graph.add("format", "rgb24"),
        graph.add("buffersink"),
    ).configure()
    return graph

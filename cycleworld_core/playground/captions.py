"""A video's pictures with their labels drawn in, for files that leave the page."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path

import matplotlib
from PIL import Image, ImageDraw, ImageFont

from cycleworld_core.playground.sides import Side
from cycleworld_core.playground.video import Video, side_by_side

GROUND, BRIGHT, DIM = (24, 24, 24), (255, 255, 255), (200, 200, 200)
SMALLEST = 9  # the font size below which a text is cut instead


def captioned(video: Video[Side], width: int, every: int = 1) -> Iterator[Image.Image]:
    """Every `every`th picture, `width` wide. Above it are the sides' labels, and below the time, prompt and speed."""
    size = max(11, width // 42)
    bar, labels = 2 * size, video.labels[::-1]
    header = Image.new("RGB", (width, bar), GROUND)
    for n, label in enumerate(labels):
        share = width / len(labels)
        _write(header, label, (n + 0.5) * share, share - size, size, "mm", BRIGHT)
    for index in range(video.made):
        footer = Image.new("RGB", (width, bar), GROUND)
        _write(footer, video.caption(index), width / 2, width - 13 * size, size, "mm", DIM)
        if every > 1:
            _write(footer, f"{every}× speed", width - size / 2, 6 * size, size, "rm", DIM)
        for n, frame in enumerate(side_by_side(video.pictures(index)), video.sides[0].picture_count(index)):
            if n % every:
                continue
            height = 2 * max(1, round(width * frame.shape[0] / frame.shape[1] / 2))  # H.264 needs even sizes.
            picture, clock = Image.new("RGB", (width, height + 2 * bar)), footer.copy()
            _write(clock, f"{n / video.fps:.1f} s", size / 2, 6 * size, size, "lm", BRIGHT)
            picture.paste(header)
            picture.paste(Image.fromarray(frame).resize((width, height), Image.Resampling.BILINEAR), (0, bar))
            picture.paste(clock, (0, bar + height))
            yield picture


def _write(bar: Image.Image, text: str, x: float, room: float, size: int, anchor: str, colour: tuple[int, ...]) -> None:
    text = " ".join(text.split())[:200]
    while size > SMALLEST and _font(size).getlength(text) > room:
        size -= 1
    while len(text) > 1 and _font(size).getlength(text) > room:
        text = f"{text[:-2]}…"
    ImageDraw.Draw(bar).text((x, bar.height / 2), text, colour, _font(size), anchor)


@cache
def _font(size: int) -> ImageFont.FreeTypeFont:
    """Pillow's own font has no η."""
    return ImageFont.truetype(Path(matplotlib.get_data_path()) / "fonts" / "ttf" / "DejaVuSans.ttf", size)

"""A thin layer over Pillow for the pictures that displays carry."""

import functools
import io
import textwrap
from typing import Any

from PIL import Image, ImageDraw, ImageFont

TEXT, MUTED, LINE, GROUND = "#1b202a", "#626c7c", "#c9cfd9", "#eff1f5"
ACCENT, BAD, GOOD = "#1f62e0", "#c22f1d", "#08745a"

# Pillow's own font, the only one that is the same everywhere, has little beyond ASCII.
_PLAIN = str.maketrans({"–": "-", "—": "-", "×": "x", "…": "...", "→": "->", "≈": "~", "−": "-"})


@functools.cache
def _font(size: int) -> Any:
    return ImageFont.load_default(size)


class Canvas:
    """A white image with a pen."""

    def __init__(self, width: int, height: int, colour: str = "white") -> None:
        self.image = Image.new("RGB", (width, height), colour)
        self.pen = ImageDraw.Draw(self.image)

    def text(
        self,
        x: float,
        y: float,
        text: str,
        *,
        colour: str = TEXT,
        size: int = 12,
        anchor: str = "la",
        room: float | None = None,
    ) -> None:
        """One line, cut short to fit `room`, or else the canvas."""
        font = _font(size)
        text = text[:400].translate(_PLAIN).encode("ascii", "backslashreplace").decode()
        room = room or self.image.width - 12 - (x if anchor[0] == "l" else 0)
        while len(text) > 4 and (length := font.getlength(text)) > room:
            text = text[: min(int(len(text) * room / length), len(text) - 1) - 3] + "..."
        self.pen.text((x, y), text.replace("\n", " "), colour, font, anchor)

    def box(self, x: float, y: float, width: float, height: float, fill: str, line: str) -> None:
        self.pen.rounded_rectangle((x, y, x + width, y + height), 6, fill, line)

    def png(self) -> bytes:
        self.pen.rectangle((0, 0, self.image.width - 1, self.image.height - 1), outline=LINE)
        out = io.BytesIO()
        few = self.image.quantize(128, Image.Quantize.FASTOCTREE, dither=Image.Dither.NONE)
        few.save(out, "PNG", optimize=True)
        return out.getvalue()


def paragraphs(lines: list[tuple[str, str]], width: int) -> Canvas:
    """Texts, each with its colour, wrapped to `width` pixels."""
    wrapped = [
        (part, colour)
        for text, colour in lines
        for part in textwrap.wrap(text[:2000], width // 7, max_lines=6, placeholder=" ...")
    ]
    canvas = Canvas(width, 18 * len(wrapped) + 16)
    for row, (text, colour) in enumerate(wrapped):
        canvas.text(12, 9 + 18 * row, text, colour=colour, size=13)
    return canvas


def joined(parts: list[Canvas], *, across: bool) -> Canvas:
    """Canvases side by side, or one under another, with a line between them."""
    widths, heights = zip(*(part.image.size for part in parts), strict=True)
    whole = Canvas(sum(widths), max(heights)) if across else Canvas(max(widths), sum(heights))
    x = y = 0
    for part in parts:
        whole.image.paste(part.image, (x, y))
        whole.pen.line((x, y, x, whole.image.height) if across else (x, y, widths[0], y), LINE)
        x, y = (x + part.image.width, y) if across else (x, y + part.image.height)
    return whole

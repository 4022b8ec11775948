"""The most tokens that a request's images, files and sound can take, for a budget to reserve."""

from __future__ import annotations

import base64
import io
import math
import mimetypes
import re
import wave
import zlib
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import urlsplit

PAGE_TEXT_TOKENS = 5000
"""A PDF's page counts as its text and as an image. Anthropic puts a page's text at up to 3,000 tokens."""
SECOND_TOKENS = 1000
"""A second of sound is 10 tokens at up to 67 times the price of text on OpenAI, and 32 at a lower price on Gemini."""
USUAL_WINDOW = 200_000
"""For a model whose context window is not known."""
_PAGE_PIXELS = (1700, 2200)
_HEAD = 2**18
"""How much of an image's base64 to read for its size, which comes after a photo's metadata."""
_MOST_UNPACKED = 2**24
_PAGE = re.compile(rb"/Type\s*/Page\b")
_PACKED_OBJECTS = re.compile(rb"/ObjStm\b.{0,400}?stream\r?\n", re.DOTALL)


class _Vision(NamedTuple):
    """An image counts as `base`, and `per_square` for each square of `side` pixels, until it is scaled to `most`."""

    models: str
    base: int
    side: int
    per_square: float
    most: int


_TILE = 512
_VISION = (
    _Vision(r"gpt-4o-mini", 2833, _TILE, 5667, 48_169),
    _Vision(r"gpt-(4\.1|5)-(mini|nano)|\bo4-mini", 8, 32, 2.46, 3787),
    _Vision(r"gpt-4|gpt-5(\.1)?(-|$)|\bo[13](-|$)", 85, _TILE, 170, 1445),
    _Vision(r"gpt-\d", 8, 32, 2.46, 36_000),
    _Vision(r"claude", 8, 28, 1.05, 4800),
    _Vision(r"gemini", 2240, 768, 258, 4386),
    # Open models take a fixed number of tokens, or one for each patch of 16 pixels or more.
    _Vision(r"", 4096, 16, 1, 16_384),
)


def extra_tokens(parts: list[dict[str, Any]], model: str, window: int | None) -> int:
    """What to add, for these parts, to a count of one token for each byte of the request. It may be negative."""
    vision = next(vision for vision in _VISION if re.search(vision.models, model.lower()))
    window = window or USUAL_WINDOW
    images = files = counted = 0
    for part in parts:
        details = part.get(part["type"])
        if part["type"] == "input_audio":
            counted += _spare_in_sound(str(details.get("data")) if isinstance(details, dict) else "")
            continue
        if not isinstance(details, dict):
            details = {"url": details}
        kind, data = _source(str(details.get("url") or details.get("file_data") or ""))
        counted += len(data)
        if part["type"] == "image_url" and kind.startswith("image/"):
            images += _image_tokens(vision, data, details.get("detail"))
        elif kind.startswith(("text/", "audio/")) and data:
            files += len(data)
        else:
            files += _pages(data) * (PAGE_TEXT_TOKENS + _tokens_at(vision, *_PAGE_PIXELS)) or window
    # A provider refuses a prompt that is longer than the window, and bills nothing for it.
    return images + min(files, window) - counted


def _spare_in_sound(data: str) -> int:
    """Packed sound's bytes cover its tokens, even at their higher price. A WAV file has far more bytes than that."""
    try:
        with wave.open(io.BytesIO(_decoded(data[:_HEAD]))) as sound:
            seconds = len(data) * 3 / 4 / (sound.getframerate() * sound.getnchannels() * sound.getsampwidth())
    except (wave.Error, EOFError, RuntimeError, ZeroDivisionError):
        return 0
    return max(0, len(data) - math.ceil(seconds) * SECOND_TOKENS)


def _source(url: str) -> tuple[str, str]:
    """Its media type, and its base64 if the URL holds that."""
    if url.startswith("data:"):
        head, _, data = url.partition(",")
        return head.removeprefix("data:"), data
    with suppress(ValueError):
        url = urlsplit(url).path
    return mimetypes.types_map.get(f".{url.rpartition('.')[2].lower()}", "image/"), ""


def _image_tokens(vision: _Vision, data: str, detail: object) -> int:
    import imagesize  # type: ignore[import-untyped]

    if detail == "low" and vision.side == _TILE:
        return vision.base
    width, height = imagesize.get(io.BytesIO(_decoded(data[:_HEAD])))
    if width <= 0 or height <= 0:
        return vision.most
    return _tokens_at(vision, width, height)


def _tokens_at(vision: _Vision, width: int, height: int) -> int:
    squares = math.ceil(width / vision.side) * math.ceil(height / vision.side)
    return min(vision.most, vision.base + math.ceil(squares * vision.per_square))


def _pages(data: str) -> int:
    """0 if this is no PDF, or its pages cannot be counted, as when it is encrypted."""
    pdf = _decoded(data)
    if not pdf.startswith(b"%PDF"):
        return 0
    pages, room = len(_PAGE.findall(pdf)), _MOST_UNPACKED
    for packed in _PACKED_OBJECTS.finditer(pdf):
        try:
            objects = zlib.decompressobj().decompress(pdf[packed.end() : pdf.find(b"endstream", packed.end())], room)
        except zlib.error:
            return 0
        pages += len(_PAGE.findall(objects))
        room -= len(objects)
        if room <= 0:
            return 0
    return pages


def _decoded(data: str) -> bytes:
    try:
        return base64.b64decode(data)
    except ValueError:
        return b""

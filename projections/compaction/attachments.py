"""What an attachment costs: an image by its size, and a PDF by the page."""

import base64
import re
import zlib
from contextlib import suppress
from io import BytesIO

from kernel.events import Media
from kernel.formats.media import PDF, as_words, mime_of, padded

from .tokens import Count

_UNKNOWN_SIZE = 1600
_BASE64_PER_TOKEN = 64
# Claude's rate, and the most that its newer models take. OpenAI charges more for a small image.
_PIXELS_PER_TOKEN, _LARGEST_IMAGE, _PER_IMAGE = 750, 4784, 300
_PER_PAGE = 2500
_PAGE = re.compile(rb"/Type\s*/Page\b")
_OBJECT_STREAM = re.compile(rb"/Type\s*/ObjStm\b.{0,500}?stream\r?\n", re.DOTALL)
_MOST_UNPACKED = 1 << 22


def attachment_cost(media: Media, count: Count) -> int:
    if media.kind == "image":
        return _image(_content(media)) if media.data else _UNKNOWN_SIZE
    if mime_of(media) == PDF and (pages := _pages(_content(media))):
        return pages * _PER_PAGE
    return max(_UNKNOWN_SIZE, len(media.data or "") // _BASE64_PER_TOKEN, count(as_words(media)))


def _content(media: Media) -> bytes:
    try:
        return base64.b64decode(padded(media))
    except ValueError:
        return b""


def _image(content: bytes) -> int:
    import imagesize  # type: ignore[import-untyped]

    width, height = imagesize.get(BytesIO(content))
    if min(width, height) <= 0:
        return _UNKNOWN_SIZE
    return min(_PER_IMAGE + int(width * height) // _PIXELS_PER_TOKEN, _LARGEST_IMAGE)


def _pages(pdf: bytes) -> int:
    """Since PDF 1.5, the objects that describe pages may be inside compressed streams."""
    pages = len(_PAGE.findall(pdf))
    for found in _OBJECT_STREAM.finditer(pdf):
        packed = pdf[found.end() : pdf.find(b"endstream", found.end())]
        with suppress(zlib.error):
            pages += len(_PAGE.findall(zlib.decompressobj().decompress(packed, _MOST_UNPACKED)))
    return pages

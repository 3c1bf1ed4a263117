"""Attachments: what kind they are, and which of them another provider can take."""

import base64
from contextlib import suppress
from typing import Literal, TypeAlias

from ..events import Media

Kind: TypeAlias = Literal["image", "audio", "video", "document"]

PDF = "application/pdf"
_IMAGES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_KINDS: dict[str, Kind] = {"image": "image", "audio": "audio", "video": "video"}
# Our own tables, since `mimetypes` answers differently from one machine to the next.
_BY_SUFFIX = {
    "png": "image/png",
    "jpg": "image/jpeg",
    "jpeg": "image/jpeg",
    "gif": "image/gif",
    "webp": "image/webp",
    "pdf": PDF,
    "mp3": "audio/mpeg",
    "wav": "audio/wav",
    "mp4": "video/mp4",
    "txt": "text/plain",
}
_BY_OPENING = {"iVBOR": "image/png", "/9j/": "image/jpeg", "R0lGOD": "image/gif", "JVBER": PDF}


def kind_for(mime: str | None) -> Kind:
    return _KINDS.get((mime or "").partition("/")[0], "document")


def audio_mime(input_audio: dict[str, object]) -> str:
    """The type of one of OpenAI's `input_audio` parts."""
    return f"audio/{input_audio.get('format')}".replace("mp3", "mpeg")


def standard(data: str) -> str:
    """Base64 in the standard alphabet."""
    return data.replace("-", "+").replace("_", "/")


def url_safe(data: str) -> str:
    return data.replace("+", "-").replace("/", "_")


def padded(media: Media) -> str:
    """An attachment's data as every provider reads it."""
    data = standard(media.data or "").replace("\n", "")
    return data + "=" * (-len(data) % 4)


def mime_of(media: Media) -> str | None:
    if media.mime:
        return media.mime.partition(";")[0].lower().replace("image/jpg", "image/jpeg")
    for opening, mime in _BY_OPENING.items():
        if (media.data or "").startswith(opening):
            return mime
    name = media.name or (media.url or "").partition("?")[0]
    return _BY_SUFFIX.get(name.rpartition(".")[2].lower())


def address(media: Media) -> str:
    """Its URL, or its data as one."""
    return f"data:{mime_of(media)};base64,{padded(media)}" if media.data else media.url or ""


def is_image(media: Media) -> bool:
    """Whether it is an image that OpenAI and Anthropic take."""
    if media.data:
        return mime_of(media) in _IMAGES
    return media.kind == "image" and _is_public(media) and mime_of(media) in (*_IMAGES, None)


def is_pdf(media: Media) -> bool:
    if media.data:
        return mime_of(media) == PDF
    return media.kind == "document" and _is_public(media) and mime_of(media) in (PDF, None)


def as_words(media: Media) -> str:
    """What stands in for an attachment that cannot be sent: a text file's text, or a mention."""
    if media.data and (mime_of(media) or "").startswith("text/"):
        with suppress(ValueError):
            return f"{mention(media)}\n{base64.b64decode(padded(media)).decode()}"
    return f"{mention(media)[:-1]}, not available here]"


def mention(media: Media) -> str:
    label = media.name or media.url
    return f"[{media.kind}: {label}]" if label else f"[{media.kind}]"


def _is_public(media: Media) -> bool:
    url = media.url or ""
    is_geminis = url.startswith("https://generativelanguage.googleapis.com/")
    return url.startswith(("https://", "http://")) and not is_geminis

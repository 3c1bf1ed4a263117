"""Attachments: which of them a provider can take, and those inside what a tool returned.

A returned value stays in its result's wire, with holes where the media have its data.
"""

import base64
import re
from base64 import b64decode
from contextlib import suppress
from typing import Any, get_args

from ..events import Media, ToolResult, Wire
from ..values import plain
from .payloads import Json, kind_of, obj, string
from .wire import Hole, Kind, fill, kind_for, standard, stored_form, url_safe

PDF = "application/pdf"
_IMAGES = ("image/png", "image/jpeg", "image/gif", "image/webp")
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

# What tells an attachment in a returned value: the keys of the SDKs' and MCP's blocks.
_BLOCK_KINDS: dict[str, Kind | None] = {
    **dict.fromkeys(["image", "image_url", "input_image"], "image"),
    **dict.fromkeys(["audio", "input_audio"], "audio"),
    **dict.fromkeys(["document", "file", "input_file", "resource"], None),
    "video": "video",
}
_GEMINI = ("inlineData", "inline_data", "fileData", "file_data")
_HOLDERS = ("source", "image_url", "input_audio", "file", "resource", *_GEMINI)
_DATA = ("data", "base64", "blob", "file_data")
_URLS = ("url", "image_url", "file_url", "fileUri", "file_uri")
_MIMES = ("mime", "mimeType", "mime_type", "media_type")
_TELLING = frozenset({"type", "mime", "base64", *_GEMINI})
_BASE64 = re.compile(r"(?:data:([^,]*);base64,)?([\w+/\n-]{8,}={0,2}\s*)", re.ASCII)
# How a PNG, JPEG, GIF, WebP or PDF is stored if it is given as the bytes that `b64encode` returns.
_ENCODED_TWICE = ("aVZCT1J3", "LzlqLz", "UjBsR09E", "VWtsR1", "SlZCRVJp")
_MCP_KIND = ("result_type", "resultType")
_NESTED = (dict, list)
_RETURNED = "returned"


def audio_mime(input_audio: dict[str, object]) -> str:
    """The type of one of OpenAI's `input_audio` parts."""
    return f"audio/{input_audio.get('format')}".replace("mp3", "mpeg")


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


def with_media(value: Any) -> ToolResult | None:
    """The result for a plain value, if it holds an attachment. It belongs to no call yet."""
    if not _holds_any(value):
        return None
    media: list[Media] = []
    form, shown = _taken_apart(value, media)
    blocks = value if isinstance(value, list) else [value]
    # An MCP result that says no more than its content does.
    said = [key for key, item in obj(value).items() if item and key not in _MCP_KIND]
    if said == ["content"] and isinstance(value["content"], list):
        blocks = value["content"]
    texts = [_text_of(block) for block in blocks if not _attachment(block, 0)]
    output = shown if None in texts else "\n".join(filter(None, texts))
    return ToolResult(
        output, media=tuple(media), wire=Wire(_RETURNED, {"value": stored_form(form)})
    )


def value_of(result: ToolResult) -> Any:
    """What the tool returned, as it is stored, but with each `Media` as itself."""
    if result.wire and result.wire.format == _RETURNED:
        return _revived(fill(result.wire.data["value"], result))
    return [*filter(None, [result.output]), *result.media] if result.media else result.output


def text_and_media(output: object) -> list[str | Media]:
    """For an adapter to put in its framework's terms. Empty if there is no attachment."""
    result = with_media(plain(output, lenient=True))
    return [*filter(None, [result.text]), *result.media] if result else []


def _holds_any(value: Any) -> bool:
    todo = [value]
    for each in todo:
        if type(each) is dict:
            if not _TELLING.isdisjoint(each) and _attachment(each, 0):
                return True
            each = each.values()
        elif type(each) is not list:
            continue
        todo += [item for item in each if type(item) in _NESTED]
    return False


def _taken_apart(value: Any, media: list[Media]) -> tuple[Any, Any]:
    """`value` with holes for the attachments that join `media`, and with mentions of them."""
    if found := _attachment(value, len(media)):
        media.append(found[0])
        return found[1], mention(found[0])
    if isinstance(value, list):
        pairs = [_taken_apart(item, media) for item in value]
        return [form for form, _ in pairs], [shown for _, shown in pairs]
    if isinstance(value, dict):
        forms, shown = _taken_apart(list(value.values()), media)
        return dict(zip(value, forms, strict=True)), dict(zip(value, shown, strict=True))
    return value, value


def _attachment(block: Any, number: int) -> tuple[Media, Json] | None:
    """The attachment that a block stands for, and the block with hole `number` in its place."""
    if not isinstance(block, dict):
        return None
    holder = next((key for key in _HOLDERS if isinstance(block.get(key), dict)), None)
    held: Json = block[holder] if holder else block
    mime = next((held[key] for key in _MIMES if string(held.get(key))), None)
    name = string(held.get("filename") or block.get("title"))
    if _is_media(block):
        kind, name = block["kind"], string(block["name"])
    elif kind_of(block) in _BLOCK_KINDS and kind_of(held) != "text":
        kind = _BLOCK_KINDS[kind_of(block)]
        if holder == "input_audio":
            mime = audio_mime(held)
    elif holder in _GEMINI or block.keys() == {"base64"}:  # The second is how `bytes` are stored.
        kind = None
    else:
        return None
    for key in (*_DATA, *_URLS):
        given = held.get(key)
        in_bytes = obj(given).keys() == {"base64"}
        text = string(obj(given)["base64"] if in_bytes else given) or ""
        if in_bytes and text.startswith(_ENCODED_TWICE):
            text, in_bytes = b64decode(text).decode("latin-1"), False
        if (found := _BASE64.fullmatch(text)) and (found[1] or key in _DATA):
            data = standard(text) if url_safe(text) == text else found[2]
            # Claude refuses a picture whose stated type is not that of its bytes.
            webp = "image/webp" if data.startswith("UklGR") and data[12:16] == "RUJQ" else None
            mime = found[1] or webp or mime_of(Media("document", data=data)) or mime
            if not mime:
                continue
            media = Media(kind or kind_for(mime), mime, data, name=name)
            spelling = "dataurl" if found[1] else "data" if data == text else "urlsafe"
        # {"type": "image", "url": ...} alone is as likely to be a search hit as a picture to see.
        elif key in _URLS and "://" in text and (holder or key != "url" or _is_media(block)):
            if holder not in (None, "image_url", *_GEMINI) and kind_of(held) != "url":
                continue
            media, spelling = Media(kind or kind_for(mime), mime, url=text, name=name), "url"
        else:
            continue
        hole = Hole(f"{spelling}:{number}")
        held = {**held, key: {"base64": hole} if in_bytes else hole}
        return media, {**block, holder: held} if holder else held
    return None


def _is_media(block: Json) -> bool:
    return block.keys() == set(Media.__struct_fields__) and block["kind"] in get_args(Kind)


def _text_of(block: Any) -> str | None:
    if kind_of(block) in ("text", "input_text") or [k for k in obj(block) if block[k]] == ["text"]:
        return string(block.get("text"))
    return string(block)


def _revived(value: Any) -> Any:
    if isinstance(value, list):
        return [_revived(item) for item in value]
    if not isinstance(value, dict):
        return value
    if _is_media(value):
        return Media(**{**value, "data": obj(value["data"]).get("base64", value["data"])})
    return {key: _revived(item) for key, item in value.items()}

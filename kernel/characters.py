"""Characters that are unsafe to show or cannot be stored, and how they are written instead."""

import re

# PostgreSQL text cannot hold NUL, and UTF-8 cannot hold a lone surrogate.
UNSTORABLE = re.compile("[\0\ud800-\udfff]")

# Controls other than tab and newline, line separators, direction overrides and lone surrogates.
_UNSAFE = re.compile(
    "[\0-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
)
# Those beyond ASCII, as UTF-8.
_UNSAFE_UTF8 = re.compile(rb"\xc2[\x80-\x9f]|\xe2\x80[\xa8-\xae]|\xe2\x81[\xa6-\xa9]")


def escape(text: str) -> str:
    """The text with whatever a terminal or a browser would act on written as a Python escape."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)


def escape_json(text: str) -> str:
    """JSON of the same value, with the unsafe characters that it held raw written as escapes."""
    return _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def escape_json_bytes(data: bytes) -> bytes:
    """As `escape_json`, without the cost of decoding. DEL stays as it is."""
    return _UNSAFE_UTF8.sub(lambda found: escape_json(found[0].decode()).encode(), data)

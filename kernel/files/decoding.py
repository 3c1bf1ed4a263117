"""The text of a file, whatever its encoding and line ends, a piece at a time."""

import codecs
import io
import re
from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import IO

from ..errors import InvalidInput
from .findings import Findings

_PIECE = 1 << 18
# Enough to judge by. In more, one broken byte of UTF-8 would likelier pass for another encoding.
_SAMPLE = 512
# Taken in pairs and never right after a lead byte, so that no character of any encoding is split.
_LONG_ASCII = re.compile(rb"(?<![\x80-\xff])(?:[\t\r\n -~]{2}){12,}+")
_SPACED_BY_ZEROS = re.compile(rb"\0[^\0]\0")
# A noncharacter marks unreadable bytes, to tell them from a U+FFFD that the file really holds.
_UNREADABLE, _MARKING = "\ufdd0", "kernel-import"
codecs.register_error(_MARKING, lambda error: (_UNREADABLE, getattr(error, "end", 0)))


def encoding_of(file: IO[bytes], findings: Findings) -> str:
    import chardet

    # chardet judges by the start of what it is given, where plain ASCII would crowd out the rest.
    blocks = iter(partial(file.read, _PIECE), b"")
    telling = (block for block in blocks if not block.isascii() or _SPACED_BY_ZEROS.search(block))
    file.seek(0)
    sample = _LONG_ASCII.sub(b"", next(telling, b"") + file.read(_PIECE))[:_SAMPLE]
    era = chardet.EncodingEra.MODERN_WEB
    name = chardet.detect(sample, encoding_era=era, prefer_superset=True)["encoding"]
    if name is None:
        raise InvalidInput("it is not a text file. If it is one, name its --encoding")
    if not name.lower().startswith("utf"):
        findings.warn(f"read as {name}. If that is wrong, pass --encoding")
    return name


def pieces(file: IO[bytes], findings: Findings, encoding: str) -> Iterator[str]:
    """The file's text with "\\n" line ends. Bytes that mean nothing become U+FFFD, reported."""
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(_MARKING), True)
    file.seek(0)
    line = 1
    for at, data in enumerate(chain(iter(partial(file.read, _PIECE), b""), [b""])):
        try:
            text = decoder.decode(data, final=not data)
        except UnicodeError as error:
            raise InvalidInput(f"it is not {encoding}: {error}. Check --encoding") from None
        for number, one in enumerate(text.split("\n") if _UNREADABLE in text else (), line):
            if _UNREADABLE in one:
                findings.garble(number)
        line += text.count("\n")
        if text := (text if at else text.removeprefix("\ufeff")).replace(_UNREADABLE, "\ufffd"):
            yield text


def lines(text: Iterator[str], findings: Findings, longest: int) -> Iterator[tuple[int, str]]:
    """Each line that is not blank, with its number. Only "\\n" ends one; U+2028 does not."""
    number, held, size = 1, list[str](), 0
    for piece in chain(text, ["\n"]):
        for index, part in enumerate(piece.split("\n")):
            if index:
                if size > longest:
                    findings.lose(number, f"the line is over the limit of {longest:,} characters")
                elif line := "".join(held).strip().strip("\ufeff\x1a"):
                    yield number, line
                number, held, size = number + 1, [], 0
            size += len(part)
            if size <= longest:
                held.append(part)


def require_known(encoding: str) -> None:
    try:
        b"\n".decode(encoding, "replace")
    except (LookupError, ValueError):
        raise InvalidInput(
            f'"{encoding}" is not a text encoding. Use a name such as cp949 or shift_jis.'
        ) from None

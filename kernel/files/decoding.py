"""The text of a file, whatever its encoding and line ends, a piece at a time.

No detector is used. charset_normalizer and chardet each misread a few words of CP949, and any
text with one broken byte, and they name one encoding for a log that was appended to in two.
"""

import codecs
import io
import re
from collections.abc import Iterator
from itertools import chain
from typing import IO

from ..errors import InvalidInput
from .findings import Findings

_PIECE = 1 << 18
# UTF-32 comes first, since its little-endian mark begins with that of UTF-16.
_WIDE = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")
_ARCHIVES = (b"\x1f\x8b", b"PK\x03\x04", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ")
_CONTROL = re.compile(rb"[\x01-\x08\x0e-\x19]")
# In UTF-8 and CP949 alike, only these bytes can be part of a longer character.
_MAYBE_INSIDE = bytes(range(0x40, 0x100))
_UTF8_WIDE = re.compile(rb"[\xe0-\xef][\x80-\xbf]{2}|[\xf0-\xf4][\x80-\xbf]{3}")


def pieces(file: IO[bytes], findings: Findings, encoding: str | None = None) -> Iterator[str]:
    """The file's text with "\\n" line ends. Bytes that mean nothing become U+FFFD, reported."""
    file.seek(0)
    head = file.read(4096)
    if head.startswith(_ARCHIVES):
        raise InvalidInput("it is compressed. Unpack it first")
    encoding = _wide_encoding(head) or encoding
    if encoding is None and len(_CONTROL.findall(head)) > 2 + len(head) // 50:
        raise InvalidInput("it is not a text file. Give a JSON, JSON Lines or text log file")
    file.seek(0)
    parts = _decode_as(file, encoding) if encoding else _decode_guessing(file, findings)
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    line = 1
    for at, (part, whole) in enumerate(parts):
        text = newlines.decode(part if at else part.removeprefix("\ufeff"))
        for number, broken in enumerate(() if whole else text.split("\n"), line):
            if "\ufffd" in broken:
                findings.garble(number)
        line += text.count("\n")
        if text:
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


def _wide_encoding(head: bytes) -> str | None:
    for encoding in _WIDE:
        if head.startswith("\ufeff".encode(encoding)):
            return encoding
    # Without a mark, UTF-16 shows in the zero half of each ASCII character.
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) // 16 and min(even, odd) * 4 < max(even, odd):
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def _decode_as(file: IO[bytes], encoding: str) -> Iterator[tuple[str, bool]]:
    """Each piece of text, and whether all of its bytes could be read."""
    errors = "surrogatepass" if encoding.startswith("utf-16") else "strict"
    decoder = codecs.getincrementaldecoder(encoding)(errors)
    data = b"start"
    while data:
        data, state = file.read(_PIECE), decoder.getstate()
        decoder.errors = errors
        try:
            yield decoder.decode(data, final=not data), True
        except UnicodeError:
            decoder.setstate(state)
            decoder.errors = "replace"
            yield decoder.decode(data, final=not data), False


def _decode_guessing(file: IO[bytes], findings: Findings) -> Iterator[tuple[str, bool]]:
    """Each line as UTF-8 or else in one older encoding, since a log may have lines of both."""
    legacy: str | None = None
    guessed, is_utf8 = False, False
    for block in _blocks(file):
        if legacy is None and (text := _try(block, "utf-8")) is not None:
            is_utf8 = is_utf8 or not text.isascii()
            yield text, True
            continue
        # UTF-8 that is cut off inside a character: those bytes are too few to tell anything by.
        if is_utf8 and not guessed and _try(block[: _whole_utf8(block)], "utf-8") is not None:
            yield block.decode("utf-8", "replace"), False
            continue
        if not guessed:
            legacy, guessed = _legacy_encoding(block), True
            if legacy == "cp1252":
                findings.warn("read as Windows-1252. If that is wrong, pass --encoding")
        for line in block.splitlines(keepends=True):
            # Two bytes of CP949 can pass for UTF-8 by chance; three or four hardly do.
            korean = legacy == "cp949" and not _UTF8_WIDE.search(line)
            first, second = ("cp949", "utf-8") if korean else ("utf-8", legacy or "utf-8")
            text = _try(line, first) or _try(line, second)
            yield text or line.decode(legacy or "utf-8", "replace"), text is not None


def _blocks(file: IO[bytes]) -> Iterator[bytes]:
    rest = b""
    while data := file.read(_PIECE):
        data = rest + data
        end = len(data.rstrip(_MAYBE_INSIDE)) or _whole_utf8(data)
        yield data[:end]
        rest = data[end:]
    yield rest


def _whole_utf8(data: bytes) -> int:
    """Its length, less a last character that is incomplete."""
    return codecs.utf_8_decode(data, "ignore", False)[1]


def _try(data: bytes | bytearray, encoding: str) -> str | None:
    try:
        return data.decode(encoding, "surrogatepass")
    except UnicodeDecodeError:
        return None


def _legacy_encoding(block: bytes) -> str | None:
    """The encoding of the lines that are not UTF-8, or None if they are damaged UTF-8."""
    odd, good = bytearray(), bytearray()
    for line in block.splitlines(keepends=True):
        (odd if _try(line, "utf-8") is None else good).extend(line)
    high = len(odd) - len(odd.decode("ascii", "ignore"))
    invalid = len(odd) - len(odd.decode("utf-8", "ignore").encode())
    if invalid < high * 0.3:
        return None
    wide = [char for char in odd.decode("cp949", "replace") if char > "\x7f"]
    if sum(map(_usual_in_korean, wide)) >= len(wide) * 0.7:
        return "cp949"
    if not good.isascii():
        return None
    if not re.search(rb"[\x80-\xff]{4}", odd) and _try(odd, "cp1252") is not None:
        return "cp1252"
    if high < 8:
        return None
    raise InvalidInput("its encoding is not UTF-8, UTF-16 or CP949. Name it with --encoding")


def _usual_in_korean(char: str) -> bool:
    """Other encodings, misread as CP949, give hanja and the syllables that EUC-KR lacks."""
    if "가" <= char <= "힣":
        return len(char.encode("euc-kr")) == 2
    return char < "\u3400" or "\uff01" <= char <= "\uffe6"

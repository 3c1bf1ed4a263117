"""The files that an import's arguments name, and their text, whatever its encoding."""

import codecs
import glob
import io
import os
import re
import shutil
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO
from unicodedata import normalize

from ..errors import InvalidInput, NotFound
from ..journal.journal import Journal
from .products.claude_code import is_side_file
from .products.codex import thread_of
from .transcripts import Findings

_SUFFIXES = (".json", ".jsonl", ".ndjson", ".log", ".txt", ".db", ".sqlite", ".sqlite3")
_NOTES_FILES = ("project.md", "user.md", "notes.txt")
_IN_MEMORY = 1 << 24
_ZSTANDARD = b"\x28\xb5\x2f\xfd"
_OTHER_ARCHIVES = (b"\x1f\x8b", b"PK\x03\x04", b"\xfd7zXZ")

_PIECE = 1 << 18
# A larger sample more often holds a broken byte, which makes UTF-8 pass for another encoding.
_SAMPLE = 512
# Taken in pairs and never right after a lead byte, so that no character of any encoding is split.
_LONG_ASCII = re.compile(rb"(?<![\x80-\xff])(?:[\t\r\n -~]{2}){12,}+")
_SPACED_BY_ZEROS = re.compile(rb"\0[^\0]\0")
# A noncharacter marks unreadable bytes, to tell them from a U+FFFD that the file really holds.
_UNREADABLE, _MARKING = "\ufdd0", "kernel-import"
codecs.register_error(_MARKING, lambda error: (_UNREADABLE, getattr(error, "end", 0)))


@dataclass(frozen=True)
class Source:
    """A file, or the `copy` of a stream. `folder` is where it lies inside an imported folder.

    If a conversation lies in several files, they are its `parts`, and are read as one.
    """

    label: str
    path: Path
    size: int
    folder: str = ""
    copy: IO[bytes] | None = None
    parts: tuple[Path, ...] = ()

    @property
    def name(self) -> str:
        return normalize("NFC", _unpacked_name(self.path).stem)

    @property
    def holds_notes(self) -> bool:
        return self.path.name.lower() in _NOTES_FILES

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        with ExitStack() as stack:
            files = (stack.enter_context(path.open("rb")) for path in self.parts or [self.path])
            packed = [self.copy] if self.copy else files
            first, *rest = (_unpacked(file, stack) for file in packed)
            if rest:
                first = _copy(first, stack)
                for file in rest:
                    first.write(b"\n")
                    shutil.copyfileobj(file, first)
            yield first


def require_present(given: Iterable[str | os.PathLike[str]]) -> None:
    for one in given:
        if not isinstance(one, str | os.PathLike):
            raise InvalidInput(f'Give each file as a path, or "-", not as a {type(one).__name__}.')
        if one != "-" and not _named_by(one):
            raise NotFound(f'There is no file or folder "{os.fspath(one)}". Check the path.')


def find(
    journal: Journal, given: Iterable[str | os.PathLike[str]], stack: ExitStack, warnings: list[str]
) -> list[Source]:
    found = []
    for one in given:
        if one == "-":
            found.append(_copied(Path("stdin"), sys.stdin.buffer, stack))
        for path in () if one == "-" else _named_by(one):
            if path.is_dir():
                found += _inside(journal, path, warnings)
            elif is_part_of(journal, path):
                raise InvalidInput(
                    f"{path} is a file of the log itself. Name another file or --log."
                )
            elif path.is_file():
                found.append(Source(str(path), path, path.stat().st_size))
            else:
                with path.open("rb") as pipe:
                    found.append(_copied(path, pipe, stack))
    return list(_whole_threads(found))


def is_part_of(journal: Journal, path: Path) -> bool:
    """Whether this is one of the log's files, by any name. It must then never be opened."""
    real = Path(os.path.realpath(path))
    for own in journal.store.files():
        with suppress(OSError):
            if real == own or path.samefile(own):
                return True
    return False


def _named_by(given: str | os.PathLike[str]) -> list[Path]:
    """That file or folder, or else those that its * and ? match: no Windows shell expands them."""
    name = os.path.expanduser(given)
    if os.path.exists(name):
        return [Path(name)]
    matches = glob.glob(name.replace("[", "[[]")) if "\0" not in name else []
    return [Path(match) for match in sorted(matches) if os.path.exists(match)]


def _copied(path: Path, stream: IO[bytes], stack: ExitStack) -> Source:
    """A stream can be read only once, and telling what it holds takes a look ahead."""
    copy = _copy(stream, stack)
    return Source(str(path), path, copy.tell(), copy=copy)


def _copy(stream: IO[bytes], stack: ExitStack) -> IO[bytes]:
    copy = stack.enter_context(tempfile.SpooledTemporaryFile(_IN_MEMORY))  # noqa: SIM115
    shutil.copyfileobj(stream, copy)
    return copy


def _unpacked(file: IO[bytes], stack: ExitStack) -> IO[bytes]:
    """Codex packs its older sessions with Zstandard."""
    file.seek(0)
    head = file.read(8)
    if head.startswith(_OTHER_ARCHIVES):
        raise InvalidInput("it is compressed. Unpack it first")
    if head.startswith(_ZSTANDARD):
        import zstandard

        file.seek(0)
        try:
            file = _copy(zstandard.ZstdDecompressor().stream_reader(file, closefd=False), stack)
        except zstandard.ZstdError as error:
            raise InvalidInput(f"it cannot be unpacked ({error})") from None
    file.seek(0)
    return file


def _unpacked_name(path: Path) -> Path:
    return Path(path.name.removesuffix(".zst"))


def _whole_threads(found: list[Source]) -> Iterator[Source]:
    """A reverted thread of Codex lies in several files, and any of them stands for them all."""
    threads = defaultdict[str | None, dict[Path, Path]](dict)
    given = [source.path for source in found if thread_of(source.path)]
    beside = (path for root, pattern in {*map(_kept_in, given)} for path in root.glob(pattern))
    for path in (*beside, *given):
        threads[thread_of(path)][_unpacked_name(path)] = path
    done = set[str]()
    for source in found:
        thread = thread_of(source.path)
        if thread is None or len(threads[thread]) == 1:
            yield source
        elif thread not in done:
            done.add(thread)
            parts = tuple(path for _, path in sorted(threads[thread].items()))
            yield replace(source, label=" + ".join(map(str, parts)), parts=parts)


def _kept_in(rollout: Path) -> tuple[Path, str]:
    """Where a thread's other files may be. Codex keeps a folder for each year, month and day."""
    folder = rollout.absolute().parent
    if len(folder.parts) > 3 and all(part.isdigit() for part in folder.parts[-3:]):
        return folder.parents[2], "*/*/*/rollout-*"
    return folder, "rollout-*"


def _inside(journal: Journal, root: Path, warnings: list[str]) -> Iterator[Source]:
    others = []
    for folder, below, names in os.walk(root, onerror=lambda error: warnings.append(str(error))):
        below[:] = sorted(name for name in below if not name.startswith((".", "__")))
        for path in (Path(folder, name) for name in sorted(names) if not name.startswith(".")):
            beside_a_database = path.name.endswith(("-wal", "-shm"))
            if beside_a_database or not path.is_file() or is_part_of(journal, path):
                continue
            readable = _unpacked_name(path).suffix.lower() in _SUFFIXES
            if (readable or path.name.lower() in _NOTES_FILES) and not is_side_file(path):
                within = "/".join(path.parent.relative_to(root).parts)
                yield Source(str(path), path, path.stat().st_size, within)
            else:
                others.append(path.name)
    if others:
        listed = ", ".join(others[:3]) + (f" and {len(others) - 3:,} more" if others[3:] else "")
        warnings.append(f"{root}: passed over {listed}. To import such a file, name it")


@dataclass(frozen=True)
class Text:
    """An open file as text, which can be read again. `limit` is the size of the largest event.

    `advance` is told how many bytes have been read.
    """

    file: IO[bytes]
    encoding: str
    findings: Findings
    limit: int
    advance: Callable[[int], None]

    def preview(self) -> "Text":
        """The same text for a look ahead, which reports neither losses nor progress."""
        return replace(self, findings=Findings(), advance=lambda read: None)

    def pieces(self) -> Iterator[str]:
        """With "\\n" line ends. Bytes that mean nothing become U+FFFD, and are reported."""
        by_encoding = codecs.getincrementaldecoder(self.encoding)(_MARKING)
        decoder, line = io.IncrementalNewlineDecoder(by_encoding, translate=True), 1
        for at, data in enumerate(chain(_blocks(self.file), [b""])):
            try:
                text = decoder.decode(data, final=not data)
            except UnicodeError as error:
                raise InvalidInput(
                    f"it is not {self.encoding}: {error}. Check --encoding"
                ) from None
            for number, one in enumerate(text.split("\n") if _UNREADABLE in text else (), line):
                if _UNREADABLE in one:
                    self.findings.garble(number)
            line += text.count("\n")
            if text := (text if at else text.removeprefix("\ufeff")).replace(_UNREADABLE, "\ufffd"):
                self.advance(self.file.tell())
                yield text

    def lines(self, longest: int) -> Iterator[tuple[int, str]]:
        """Each line that is not blank, with its number. Only "\\n" ends one; U+2028 does not."""
        number, held, size = 1, list[str](), 0
        for piece in chain(self.pieces(), ["\n"]):
            for index, part in enumerate(piece.split("\n")):
                if index:
                    if size > longest:
                        reason = f"the line is over the limit of {longest:,} characters"
                        self.findings.lose(number, reason)
                    elif line := "".join(held).strip().strip("\ufeff\x1a"):
                        yield number, line
                    number, held, size = number + 1, [], 0
                size += len(part)
                if size <= longest:
                    held.append(part)


def encoding_of(file: IO[bytes], findings: Findings) -> str:
    import chardet

    # chardet judges by the start of what it is given, where plain ASCII would crowd out the rest.
    blocks = _blocks(file)
    telling = (block for block in blocks if not block.isascii() or _SPACED_BY_ZEROS.search(block))
    sample = _LONG_ASCII.sub(b"", next(telling, b"") + file.read(_PIECE))[:_SAMPLE]
    era = chardet.EncodingEra.MODERN_WEB
    name = chardet.detect(sample, encoding_era=era, prefer_superset=True)["encoding"]
    if name is None:
        raise InvalidInput("it is not a text file. If it is one, name its --encoding")
    if not name.lower().startswith("utf"):
        findings.warn(f"read as {name}. If that is wrong, pass --encoding")
    return name


def require_encoding(encoding: str) -> None:
    try:
        b"\n".decode(encoding, "replace")
    except (LookupError, ValueError):
        raise InvalidInput(
            f'"{encoding}" is not a text encoding. Use a name such as cp949 or shift_jis.'
        ) from None


def _blocks(file: IO[bytes]) -> Iterator[bytes]:
    file.seek(0)
    return iter(partial(file.read, _PIECE), b"")

"""The files that an import's arguments name."""

import glob
import os
import shutil
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO
from unicodedata import normalize

from ..errors import InvalidInput, NotFound
from ..journal.journal import Journal
from .products.claude_code import is_side_file
from .products.codex import thread_of

_SUFFIXES = (".json", ".jsonl", ".ndjson", ".log", ".txt", ".db", ".sqlite", ".sqlite3")
_NOTES_FILES = ("project.md", "user.md", "notes.txt")
_IN_MEMORY = 1 << 24
_ZSTANDARD = b"\x28\xb5\x2f\xfd"
_OTHER_ARCHIVES = (b"\x1f\x8b", b"PK\x03\x04", b"\xfd7zXZ")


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

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        with ExitStack() as stack:
            files = (stack.enter_context(path.open("rb")) for path in self.parts or [self.path])
            first, *rest = (
                _unpacked(file, stack) for file in ([self.copy] if self.copy else files)
            )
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
            found.append(_copied("stdin", Path("stdin"), sys.stdin.buffer, stack))
        else:
            for path in _named_by(one):
                found += _at(journal, path, stack, warnings)
    return list(_whole_threads(found))


def is_notes_file(name: str) -> bool:
    return name.lower() in _NOTES_FILES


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


def _at(journal: Journal, path: Path, stack: ExitStack, warnings: list[str]) -> Iterable[Source]:
    if path.is_dir():
        return _inside(journal, path, warnings)
    if is_part_of(journal, path):
        raise InvalidInput(f"{path} is a file of the log itself. Name another file or --log.")
    if path.is_file():
        return [Source(str(path), path, path.stat().st_size)]
    with path.open("rb") as pipe:
        return [_copied(str(path), path, pipe, stack)]


def _copied(label: str, path: Path, stream: IO[bytes], stack: ExitStack) -> Source:
    """A stream can be read only once, and telling what it holds takes a look ahead."""
    copy = _copy(stream, stack)
    return Source(label, path, copy.tell(), copy=copy)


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
            readable = _unpacked_name(path).suffix.lower() in _SUFFIXES or is_notes_file(path.name)
            if readable and not is_side_file(path):
                within = "/".join(path.parent.relative_to(root).parts)
                yield Source(str(path), path, path.stat().st_size, within)
            else:
                others.append(path.name)
    if others:
        listed = ", ".join(others[:3]) + (f" and {len(others) - 3:,} more" if others[3:] else "")
        warnings.append(f"{root}: passed over {listed}. To import such a file, name it")

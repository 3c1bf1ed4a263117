"""The stored row, its checksum and its session's hash chain. See docs/storage-format.md."""

from hashlib import sha256
from typing import NamedTuple

from msgspec import Struct

# The standard CRC-32, several times as fast as zlib's. Every read computes it.
from zlib_ng.zlib_ng import crc32 as crc32

from .. import events as e

GENESIS = bytes(32)
SALT_BYTES = 16
# The highest seq or position that a database can hold.
END = 2**63 - 1
# The user of a session whose own was erased. The next user to write to it takes it over.
RELEASED = ""


class Row(NamedTuple):
    """A row of `events`, less its position.

    `key` and `batch` (the number of events appended together) are on a batch's last row.
    Erasure empties `key`, `salt` and `body`, and fills `digest`.
    """

    session: str
    seq: int
    run: int
    at: str
    tag: str
    version: int
    link: int | None
    topic: str | None
    batch: int | None
    key: str | None
    salt: bytes | None
    digest: bytes | None
    hash: bytes
    crc: int
    body: bytes | None


class Head(Struct, frozen=True):
    """A row of `sessions`. A fork shares the events of `parent` through seq `base`."""

    id: str
    user: str | None = None
    parent: str | None = None
    base: int = 0
    seq: int = 0
    run: int = 0
    hash: bytes = GENESIS
    crc: int = 0


def header(
    session: str,
    seq: int,
    run: int,
    at: str,
    tag: str,
    version: int,
    link: int | None,
    topic: str | None,
    batch: int | None,
) -> bytes:
    """What erasure leaves of a row. The arguments are the first nine fields of `Row`."""
    return f"{seq} {run} {at} {tag} {version} {link or 0} {topic or '-'} {batch or 0} {session}".encode()  # noqa: E501


def content_digest(salt: bytes, body: bytes, key: str | None) -> bytes:
    return sha256(salt + body if key is None else b"%b%b\0%b" % (salt, body, key.encode())).digest()


def next_hash(previous: bytes, digest: bytes, header: bytes) -> bytes:
    return sha256(previous + digest + header).digest()


def digest_of(row: Row) -> bytes:
    return row.digest or content_digest(row.salt or b"", row.body or b"", row.key)


def hash_after(previous: bytes, row: Row) -> bytes:
    """The hash that a readable row should have."""
    return next_hash(previous, digest_of(row), header(*row[:9]))


def checksum(header: bytes, body: bytes) -> int:
    """Lets a read check one row without its neighbours."""
    return crc32(body, crc32(header))


def rechained(previous: bytes, row: Row) -> Row:
    """The row with its checksum made anew, and the hash that follows `previous`."""
    crc = checksum(header(*row[:9]), row.body or b"")
    return row._replace(hash=hash_after(previous, row), crc=crc)


def is_readable(row: Row) -> bool:
    """Whether a row has the shape, and the checksum, of one that was written."""
    if row.body is None:
        shaped = type(row.digest) is bytes and row.salt is None and row.key is None
    else:
        shaped = type(row.body) is type(row.salt) is bytes and row.digest is None
    return (
        shaped
        and type(row.hash) is bytes
        and type(row.seq) is int
        and (row.key is None or type(row.key) is str)
        and row.crc == checksum(header(*row[:9]), row.body or b"")
    )


def head_checksum(head: Head) -> int:
    """Covers the fields of a head that no event repeats."""
    return crc32(f"{head.id}\0{head.user or ''}\0{head.parent or ''}\0{head.base}".encode())


def link_and_topic(event: e.Event) -> tuple[int | None, str | None]:
    """The seq of the call that an event belongs to, and the index that it is found under."""
    match event:
        case e.ToolResult() | e.ToolStarted():
            return event.call, None
        case e.ToolCall():
            return event.parent, None
        case e.Note() | e.Decision() | e.Retraction() if event.scope:
            return None, f"notes:{event.scope}"
        case e.Decision():
            return event.target, "due" if event.due else None
        case e.Instructions(inline=False):
            return None, "instructions"
        case e.Child():
            return event.call, "child"
        case e.Summary() | e.Retraction() | e.Import() | e.Erasure() | e.Settings() | e.Request():
            return None, str(event.__struct_config__.tag)
    return None, None

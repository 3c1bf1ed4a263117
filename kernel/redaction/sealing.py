"""The `sealed` field of a masked body, which puts its secrets back, and the key that opens it.

See docs/storage-format.md for the layout.
"""

import hmac
import os
import re
import warnings
from base64 import b64decode, b64encode
from collections.abc import Callable
from functools import cache, partial
from hashlib import scrypt
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakSet

import msgspec

from ..errors import StorageError
from ..store.chain import SALT_BYTES

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

    from ..store.base import Store

_OPENING = b'{"sealed":"'
# Six bytes are a whole number of base64 characters, so the name can be read off a body.
_NAME_BYTES, _NAME_CHARACTERS, _NONCE_BYTES = 6, 8, 12
# Where a masked body and the whole one may part: at a mask, or between two fields.
_SEAM = re.compile(rb'"?\[REDACTED\]"?|","')
_SHORTEST_COPY, _FARTHEST_COPY = 16, 1 << 16
_WAIT_FOR_KEY = 15.0

# The whole body as literal bytes, and (start, end) slices of the masked one.
_Patch = list[bytes | tuple[int, int]]
_warned: "WeakSet[Store]" = WeakSet()


class _Key(NamedTuple):
    name: bytes
    cipher: "AESGCM"
    for_salts: bytes


def seal(masked: bytes, whole: bytes) -> bytes:
    """The `masked` body, with a first field from which the key gives back the `whole` one."""
    key, nonce = (_keys() or _new_key())[0], os.urandom(_NONCE_BYTES)
    # The masked body is authenticated too, so a seal opens on no other event.
    patch = key.cipher.encrypt(nonce, msgspec.msgpack.encode(_patch(masked, whole)), masked)
    return masked.replace(b"{", _OPENING + key.name + b64encode(nonce + patch) + b'",', 1)


def unsealer(store: "Store") -> Callable[[bytes], bytes]:
    """Gives a sealed body whole. Without its key it stays masked, and the log warns once."""
    return partial(_unseal, store)


def key_name(body: bytes) -> bytes:
    """Which key sealed the body. Empty if it has no seal."""
    start = body.find(_OPENING, 0, len(_OPENING) + 1)
    return b"" if start < 0 else body[start + len(_OPENING) :][:_NAME_CHARACTERS]


def keyed(salt: bytes) -> bytes:
    """A row's salt, for a stored digest of its whole event.

    With the plain salt, whoever has the log could try passwords until the digest matched. So the
    salt of a sealed row ends in its key's name, and is made secret with that key.
    """
    key = _key_named(salt[SALT_BYTES:]) if len(salt) > SALT_BYTES else None
    return hmac.digest(key.for_salts, salt, "sha256") if key else salt


def lacks_key(salt: bytes) -> bool:
    """Whether this is what `keyed` gives for a sealed row that cannot be opened here."""
    return len(salt) == SALT_BYTES + _NAME_CHARACTERS


def token_for(purpose: str) -> str:
    """A secret that stays the same for as long as the key does, and tells nothing of it."""
    key = (_keys() or _new_key())[0]
    return hmac.digest(key.for_salts, f"token for {purpose}".encode(), "sha256")[:16].hex()


def key_file() -> Path:
    from platformdirs import user_data_path

    return user_data_path("agent-event-kernel", appauthor=False) / "key"


def _unseal(store: "Store", body: bytes) -> bytes:
    if not (name := key_name(body)):
        return body
    if key := _key_named(name):
        from cryptography.exceptions import InvalidTag

        before, _, rest = body.partition(_OPENING + name)
        field, _, after = rest.partition(b'",')
        masked, sealed = before + b"{" + after, b64decode(field)
        try:
            patch = key.cipher.decrypt(sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:], masked)
        except InvalidTag:
            raise ValueError("The event was changed after it was sealed.") from None
        parts = msgspec.msgpack.decode(patch, type=_Patch)
        return b"".join(p if isinstance(p, bytes) else masked[p[0] : p[1]] for p in parts)
    if store not in _warned:
        _warned.add(store)
        where = "KERNEL_KEY" if os.environ.get("KERNEL_KEY") else key_file()
        warnings.warn(
            f"{store.name} has secrets whose key is not in {where}, so they read as [REDACTED]. "
            "Set KERNEL_KEY to the key of the program that wrote them.",
            RuntimeWarning,
            stacklevel=2,
        )
    return body


def _patch(masked: bytes, whole: bytes) -> _Patch:
    """Long stretches that both have are not stored twice, as a picture beside a secret would be."""
    patch: _Patch = []
    done = start = 0
    for end, following in [*(seam.span() for seam in _SEAM.finditer(masked)), (len(masked), 0)]:
        if (size := end - start) >= _SHORTEST_COPY:
            found = whole.find(masked[start:end], done, done + size + _FARTHEST_COPY)
            if found >= 0:
                patch += [whole[done:found], (start, end)]
                done = found + size
        start = following
    return [*patch, whole[done:]]


def _key_named(name: bytes) -> _Key | None:
    return next((key for key in _keys() if key.name == name), None)


def _keys() -> list[_Key]:
    """One for each line of $KERNEL_KEY, or else of the key file. The first one seals."""
    text = os.environ.get("KERNEL_KEY", "")
    if not text.strip():
        try:
            text = key_file().read_text("utf-8-sig", "replace")
        except OSError:
            return []
    return [_derived(line.strip()) for line in text.splitlines() if line.strip()]


@cache
def _derived(text: str) -> _Key:
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

    # Slow on purpose, since a person may have made the key up.
    made = scrypt(
        text.encode(errors="replace"),
        salt=b"agent-event-kernel",
        n=2**14,
        r=8,
        p=1,
        dklen=64 + _NAME_BYTES,
    )
    return _Key(b64encode(made[64:]), AESGCM(made[:32]), made[32:64])


def _new_key() -> list[_Key]:
    """Make the key file, unless another process has just done so. It is durable before any use."""
    from ..store.disk import beside, create_private, holding, sync

    path = key_file()
    draft = beside(path, "-new")
    try:
        create_private(lock := beside(path, "-lock"))
        with holding(lock, _WAIT_FOR_KEY):
            # A file that cannot be read raises here, and so is never replaced.
            if not (path.exists() and path.read_bytes().strip()):
                create_private(draft)
                draft.write_text(os.urandom(32).hex() + "\n")
                sync(draft)
                draft.replace(path)
                for folder in path.parents[:2]:
                    sync(folder)
    except OSError as error:
        raise StorageError(
            f"A secret needs a key to seal it, and {path} cannot hold one ({error.strerror}). "
            "Nothing was written. Set KERNEL_KEY to a long random text."
        ) from None
    return _keys()

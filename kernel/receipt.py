"""What a reply remembers of the context that it answered."""

from msgspec import Struct


class Receipt(Struct, frozen=True, omit_defaults=True):
    """Enough to rebuild a context from the log, which had reached seq `seen`."""

    seen: int

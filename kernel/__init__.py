"""A durable, append-only event log for AI agents. Start with `kernel.open()`."""

import lazy_loader as _lazy

# `__init__.pyi` lists the public names. Each loads on first use, so start-up pays for no other.
_load, __dir__, __all__ = _lazy.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    # Kept, since lazy_loader would look it up again at every use.
    return globals().setdefault(name, _load(name))

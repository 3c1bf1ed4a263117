"""A durable, append-only event log for AI agents. Start with `kernel.open()`."""

import lazy_loader as _lazy

# `__init__.pyi` lists the public names. Each loads on first use, so start-up pays for no other.
__getattr__, __dir__, __all__ = _lazy.attach_stub(__name__, __file__)

"""Our own log lines. They go to the standard `kernel` logger and never hold message text."""

import logging
from functools import cache
from typing import Any


@cache
def logger() -> Any:
    # Importing structlog takes longer than opening a log, and most programs never need it.
    import structlog

    standard = logging.getLogger("kernel")
    standard.addHandler(logging.NullHandler())
    return structlog.wrap_logger(
        standard,
        processors=[
            structlog.stdlib.filter_by_level,
            structlog.processors.KeyValueRenderer(key_order=["event"]),
        ],
        wrapper_class=structlog.stdlib.BoundLogger,
    )

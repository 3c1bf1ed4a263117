"""Events that repeat earlier ones, so that the history reads in order after a framework's edit.

The history only grows at its end. To change its middle, an adapter retracts the rest and says it
again. Such an event is not something that happened, so reports do not count it.
"""

from ..events import Event, Wire

# The key, in an event's wire data, of the number of the run in which it was first recorded.
RESTATES = "restates"
# The key that marks an event of a rewrite, which leaves the outcome of every run as it was.
REWRITES = "rewrites"


def restated_run(event: Event) -> int | None:
    """The run in which this was first said or done. None if this is the first time."""
    wire: Wire | None = getattr(event, "wire", None)
    return wire.data.get(RESTATES) if wire and isinstance(wire.data, dict) else None


def is_rewritten(event: Event) -> bool:
    wire: Wire | None = getattr(event, "wire", None)
    return bool(wire and isinstance(wire.data, dict) and wire.data.get(REWRITES))

"""`copy_log`: a whole log to another path or server."""

import os
from collections.abc import Callable

from ..log import Log, journal_of
from ..log import open as open_log
from ..upkeep.copying import Copied, copy


def copy_log(
    source: Log | str | os.PathLike[str],
    target: str | os.PathLike[str],
    *,
    progress: Callable[[int, int], object] | None = None,
) -> Copied:
    """Copy a log to a new path or URL, and verify that their chains are equal.

    Agents may go on writing to the source. Copying again resumes, and brings later events and
    erasures; a target with events of its own is refused. `progress` is given (done, total).
    """
    if not isinstance(source, Log):
        with open_log(source or "", read_only=True) as log:
            return copy_log(log, target, progress=progress)
    return copy(journal_of(source).store, target, progress)

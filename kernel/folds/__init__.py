"""What a session's records mean. Each rule is a pure function, and this is its only home."""

from .alignment import CLIPPED, SENT, as_sent, items_after, items_of, renumbered, seq_of
from .calls import OpenCall, calls_in, meaning, pending, uncertain_error
from .effects import Place, comparable
from .history import (
    SUMMARY,
    History,
    hides_at,
    is_from_a_file,
    is_history,
    is_rewritten,
    is_undo,
    last_run,
    mark_of,
    restated_run,
    since,
    visible,
    voids,
)
from .history import history as history_in
from .spending import THREAD, is_from_codex, spent_on
from .state import SessionState, Status, fails, fold, state_after

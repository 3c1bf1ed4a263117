"""What an agent does in a session: runs, replies, tools, sub-agents, notes, undo and fork."""

from .equal_calls import effect_at
from .guard import current as current_attempt
from .notes import (
    MEMORY_TOOLS,
    NO_NOTES,
    NOTEBOOK,
    gist,
    not_withdrawn,
    note_of,
    notebook,
    replaced_by,
    users_with_notes,
)
from .notes import add as add_note
from .notes import copies as copies_of_note
from .notes import current as current_notes
from .notes import distinct as distinct_notes
from .notes import events as note_events
from .notes import in_force as notes_in_force
from .notes import stamps as note_stamps
from .outcomes import Outcome, describe_error, in_log, in_session, listed
from .outcomes import finish as finish_call
from .outcomes import raised as result_of_error
from .outcomes import returned as result_of_value
from .replies import Basis, basis_of, offer, offered, settings_at
from .run import require_model_turn
from .terms import Terms, Tool, as_returned, is_async, is_repeatable, repeatable
from .terms import in_context as rerun_in_context
from .terms import in_process as reruns_in_process
from .terms import of_thread as rerun_of_thread
from .terms import rerun as current_rerun
from .workers import (
    CRASHED,
    crash_of,
    give_up,
    has_a_worker,
    is_live,
    is_recorded,
    last_step,
    record_crash,
    was_undone_since,
)

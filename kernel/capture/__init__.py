"""Recording a program's model calls as it makes them, by a hook on its HTTP client."""

from .http import (
    Ending,
    MadeResponse,
    ModelCall,
    Patches,
    active,
    adapters,
    handled_by,
    hook,
    http_modules,
    last_place,
    model_call_in,
    never_raising,
    pending_tasks,
    pool_jobs,
    recognised,
    tool_names,
)
from .recorder import Capture, Recorder, is_clean_exit, is_interrupt
from .requests import ANSWER, Parsed, Reading, is_queued, joined, replies_in_a_row, response_events
from .sessions import new_session_id
from .tools import Captured, MarkedCall, Unasked

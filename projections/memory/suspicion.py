"""What makes a note from the model suspect."""

import json
import re

from kernel.errors import NoteRefused
from kernel.events import Damaged, Erased, Event, Reply, ToolCall, ToolResult
from kernel.folds.notes import MEMORY_TOOLS
from kernel.journal.stream import Stream

RECALLED_RESULT = "tool result"

# Tools that the provider runs itself, such as web search, leave their output inside the reply.
_PROVIDER_TOOL = re.compile(
    r'"type": "(?:\w+_tool_result|(?!function_|custom_tool_)\w+_call|url_citation)"'
    r'|"(?:grounding_?metadata|url_?context_?metadata|code_?execution_?result|tool_?response)": {"',
    re.IGNORECASE,
)
# Controls, direction overrides, and the tag letters and selectors that can carry a hidden text.
_INVISIBLE = re.compile(
    "[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\U000e0000-\U000e01ef]"
)


def has_read_a_tool(stream: Stream) -> bool:
    """Whether the current run holds output from outside, which may have planted a note."""
    run = stream.now().current_run()
    tools = {record.seq: record.event.name for record in run if isinstance(record.event, ToolCall)}
    return any(_is_outside_text(record.event, tools) for record in run)


def require_visible(text: str) -> None:
    if _INVISIBLE.search(text):
        raise NoteRefused("The note has characters that a reviewer cannot see. Use plain text.")


def _is_outside_text(event: Event, tools: dict[int, str]) -> bool:
    match event:
        case ToolResult(call=call):
            tool = event.name if call is None else tools.get(call)
            return tool not in MEMORY_TOOLS or f" {RECALLED_RESULT}] " in event.text
        case Reply(wire=wire) if wire is not None:
            return _PROVIDER_TOOL.search(json.dumps(wire.data)) is not None
        case Damaged() | Erased(tag="tool_result" | "reply"):
            return True
    return False

"""The memory tools as an MCP server, for one user."""

from collections.abc import Callable, Collection
from functools import wraps

from kernel.errors import KernelError, missing_extra
from kernel.events import Scope
from kernel.log import Log, Session, journal_of
from kernel.runs.notes import notebook

from .tools import REFUSED, MemoryTools

try:
    from mcp.server import MCPServer
    from mcp.server.mcpserver.exceptions import ToolError
    from mcp.types import ToolAnnotations
except ImportError as error:
    raise missing_extra("mcp", "Serving memory over MCP") from error


def server(log: Log, user: str, approved: Collection[Scope] = ()) -> MCPServer:
    """We cannot see what the client's model has read, so only notes of `approved` scopes pass."""
    memory = MemoryTools(
        Session(log, notebook(journal_of(log), user)), lambda note: note.scope in approved
    )
    served = MCPServer("kernel-memory", instructions=memory.instructions, log_level="WARNING")
    for tool in memory:
        hints = ToolAnnotations(read_only_hint=tool != memory.append_memory, destructive_hint=False)
        served.add_tool(_flagging_errors(tool), annotations=hints, structured_output=False)
    return served


def _flagging_errors(tool: Callable[..., str]) -> Callable[..., str]:
    """A client sees the text of a `ToolError`, and of no other exception."""

    @wraps(tool)
    def flagged(**arguments: str | None) -> str:
        try:
            result = tool(**arguments)
        except KernelError as error:
            raise ToolError(str(error)) from error
        if result.startswith(REFUSED):
            raise ToolError(result.removeprefix(REFUSED))
        return result

    return flagged

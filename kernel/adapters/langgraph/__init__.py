"""A LangGraph checkpointer that keeps each thread as a session. See docs/langgraph.md."""

from ...errors import missing_extra

try:
    import langgraph.prebuilt  # noqa: F401
except ImportError as error:
    raise missing_extra("langgraph", "The LangGraph checkpointer") from error

from .saver import KernelSaver

__all__ = ["KernelSaver"]

"""A session and run hooks for the OpenAI Agents SDK. See docs/openai-agents.md."""

from ...errors import missing_extra

try:
    import agents.memory  # noqa: F401
except ImportError as error:
    raise missing_extra("openai-agents", "The OpenAI Agents SDK adapter") from error

from . import internals
from .hooks import KernelHooks, around_run
from .session import KernelSession

__all__ = ["KernelHooks", "KernelSession"]

internals.check()
internals.wrap_runs(around_run)

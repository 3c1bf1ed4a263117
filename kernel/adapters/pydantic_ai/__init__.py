"""A Pydantic AI capability that keeps an agent's runs in a session. See docs/pydantic-ai.md."""

from ...errors import missing_extra

try:
    import pydantic_ai.capabilities  # noqa: F401
except ImportError as error:
    raise missing_extra("pydantic-ai", "The Pydantic AI capability") from error

from .capability import KernelCapability

__all__ = ["KernelCapability"]

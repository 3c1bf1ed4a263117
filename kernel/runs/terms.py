"""The terms on which a call may run: what its tool declares, and what its caller asks for."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, Literal, TypeAlias, TypeVar

from msgspec import Struct

from ..errors import InvalidInput
from ..events import PendingCall
from ..folds.calls import HOW_TO_REPORT
from ..folds.effects import comparable
from . import stand_ins
from .arguments import Refusal

Tool: TypeAlias = Callable[..., Any]
Check: TypeAlias = Callable[[PendingCall], Any]
OnUncertain: TypeAlias = Literal["raise", "report"]
_T = TypeVar("_T", bound=Tool)

FRAMEWORK_REPORTS = 'uncertain="report"'
MASKED = Refusal(
    "MaskedArguments",
    "The arguments have [REDACTED] in place of a secret, so the call was not run. "
    "Ask again with the real value.",
)
# The hints of an MCP tool, as its SDK and its JSON spell them.
_HARMLESS = ("read_only_hint", "idempotent_hint", "readOnlyHint", "idempotentHint")


class Terms(Struct, frozen=True):
    """`tool` is the function, or the framework's object, that holds the tool's marks.

    `refusal` is why the tool cannot be run with this call. `hold` picks a call that must wait for
    a person. `with_id` puts the provider's id on a result that the guard writes, for a framework
    that needs it. `how_to_report` is the caller's own spelling of `uncertain="report"`.
    """

    tool: Any = None
    uncertain: OnUncertain = "raise"
    refusal: Refusal | None = None
    hold: Callable[[PendingCall], bool] | None = None
    with_id: bool = False
    how_to_report: str = HOW_TO_REPORT

    @property
    def repeatable(self) -> bool:
        return is_repeatable(self.tool)

    @property
    def identity(self) -> tuple[str, ...] | None:
        found: tuple[str, ...] | None = _mark(self.tool, "__kernel_identity__")
        return found

    @property
    def check(self) -> Check | None:
        found: Check | None = _mark(self.tool, "__kernel_check__")
        return found

    def defaults(self) -> dict[str, Any]:
        """What the tool takes for each argument that a call may leave out."""
        return {
            name: comparable(parameter.default)
            for name, parameter in (_parameters(self.tool) or {}).items()
            if isinstance(parameter.default, str | int | float | list | dict)
        }


def check_policy(uncertain: object, *, framework: bool = True) -> None:
    """Check `uncertain`. Every user of the guard begins here, so a rerun learns of it here too."""
    if rerun := stand_ins.rerun():
        rerun.guarded(framework=framework)
    if uncertain not in ("raise", "report"):
        raise InvalidInput(f'uncertain must be "raise" or "report", not {uncertain!r}.')


def repeatable(tool: _T) -> _T:
    """Mark a tool as safe to run again: when nobody knows whether it ran, or on an equal call."""
    try:
        tool.__kernel_repeatable__ = True  # type: ignore[attr-defined]
    except AttributeError:
        raise InvalidInput(
            "This callable cannot be marked. Put @kernel.repeatable on a def that calls it."
        ) from None
    return tool


def declare(tool: Tool, identity: Iterable[str] | None, check: Check | None) -> None:
    """Keep the options of `@kernel.tool` on the function, where every guard finds them."""
    if identity is not None:
        many = isinstance(identity, Iterable) and not isinstance(identity, str)
        names, known = tuple(identity) if many else (identity,), _parameters(tool) or {}
        takes_any = any(each.kind is each.VAR_KEYWORD for each in known.values())
        if not (names and all(type(n) is str and (takes_any or n in known) for n in names)):
            raise InvalidInput(
                f"identity must name arguments of {tool.__name__}, which takes "
                f"({', '.join(known)}), not {identity!r}."
            )
        tool.__kernel_identity__ = names  # type: ignore[attr-defined]
    if check is not None:
        if not callable(check):
            raise InvalidInput(f"check takes a function of a PendingCall, not {check!r}.")
        tool.__kernel_check__ = check  # type: ignore[attr-defined]


def is_repeatable(tool: object) -> bool:
    """Whether it has `@kernel.repeatable`, or is an MCP tool that is read-only or idempotent."""
    for layer in _layers(tool):
        hints = getattr(layer, "annotations", None)
        if getattr(layer, "__kernel_repeatable__", False) or (
            hints and any(_field(hints, name) is True for name in _HARMLESS)
        ):
            return True
    return False


def is_async(tool: Tool) -> bool:
    if isinstance(tool, partial):
        return is_async(tool.func)
    return inspect.iscoroutinefunction(tool) or inspect.iscoroutinefunction(type(tool).__call__)


def _layers(tool: object) -> Iterator[object]:
    """A tool, and the functions inside it if it is a `partial` or a LangChain tool."""
    if tool is not None:
        yield tool
        if not inspect.isroutine(tool):
            for name in ("func", "coroutine"):
                yield from _layers(getattr(tool, name, None))


def _mark(tool: object, name: str) -> Any:
    return next(filter(None, (getattr(layer, name, None) for layer in _layers(tool))), None)


def _field(holder: object, name: str) -> object:
    return holder.get(name) if isinstance(holder, dict) else getattr(holder, name, None)


def _parameters(tool: object) -> dict[str, inspect.Parameter] | None:
    functions = (layer for layer in _layers(tool) if inspect.isroutine(layer))
    try:
        return dict(inspect.signature(next(functions, tool)).parameters)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return None

"""What a session already has of a conversation.

That is found by comparing with the session's events. A stored digest would be quicker, but would
outlive an erasure and let its content be guessed.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple

from msgspec import ValidationError, convert, to_builtins
from msgspec.structs import replace

from .. import events as e
from ..events import Event, tag_of
from ..folds.alignment import SENT, fingerprint
from ..journal.stream import Stream
from ..prices import COUNTS
from ..redaction.masking import redact
from .earlier_imports import imported, without_own_runs
from .transcripts import Item, Transcript

_ABANDONED = "abandoned"


class Remainder(NamedTuple):
    """The items that are `new`, and the seqs that were live when imported and are `abandoned`."""

    new: Iterable[Item]
    abandoned: set[int]


def as_stored(item: Item) -> Item:
    """What lies on an abandoned branch is kept outside the history. Its tokens still count."""
    event = item.event
    if item.live or isinstance(event, e.Late):
        return item
    if isinstance(event, e.Reply) and event.usage:
        return item._replace(event=e.Late(0, event))
    return item._replace(event=e.Custom(_ABANDONED, to_builtins(event)))


def compare(stream: Stream, upto: int, conversation: Transcript) -> Remainder | None:
    """How the conversation differs from the session through `upto`. None if it is another one."""
    items = conversation.items
    # An agent tool's file is never an export of the session.
    items = items if conversation.grows else without_own_runs(items, stream, upto)
    steps, step = _steps(items, conversation.grows), list[Item]()
    abandoned, owed = set[int](), list[Item]()
    known, seen, hidden = 0, False, False
    before: Event | None = None
    for seq, stored, ends_part in imported(stream, upto) if upto else ():
        if owed and _rest(owed[0], stored, conversation.grows) == [] and tag_of(stored) == "late":
            del owed[0]
            continue
        step = step or next(steps, [])
        while step and _was_passed_over(step[0].event, stored):
            # Tokens can be added at the session's end. A failure there would fail another run.
            if isinstance((missed := step.pop(0)).event, e.Late):
                owed.append(missed)
            step = step or next(steps, [])
        if not step:
            break
        previous, before = before, stored
        for place, item in enumerate(step):
            if (rest := _rest(item, stored, conversation.grows)) is not None:
                step[place : place + 1] = rest
                break
        else:
            # The first release stored a result twice if the file did.
            if is_repeat(stored, previous):
                continue
            if not (ends_part and _was_unfinished(stored, step[0].event)):
                return None
            # A call has one result, so that is not added again. Anything else is, whole.
            if isinstance(stored, e.ToolResult):
                del step[0]
            continue
        known += 1
        hidden = hidden or isinstance(stored, e.Erased | e.Damaged)
        seen = seen or not isinstance(stored, e.Erased | e.Damaged | e.Instructions)
        if not item.live and tag_of(stored) not in ("late", "custom", "damaged"):
            abandoned.add(seq)
    # When nothing is left to compare, to call it the same could lose a conversation.
    if seen or (known and not hidden) or not upto or _only_links(stream, upto):
        return Remainder(chain(owed, step, chain.from_iterable(steps)), abandoned)
    return None


def is_repeat(event: Event, before: Event | None) -> bool:
    """Whether it is the result just before it again."""
    if not (isinstance(event, e.ToolResult) and isinstance(before, e.ToolResult)):
        return False
    return (_gist(event), event.name, event.media) == (_gist(before), before.name, before.media)


def _was_passed_over(event: Event, stored: Event) -> bool:
    """Whether the import that stored the next event did not see these tokens or this failure."""
    if isinstance(event, e.Failure):
        return tag_of(stored) in SENT
    only_tokens = isinstance(event, e.Late) and event.reply is not None and event.reply.stop is None
    return only_tokens and tag_of(stored) not in ("late", "damaged")


def _only_links(stream: Stream, upto: int) -> bool:
    """A sub-agent's session is begun before its events come, and so may its parent's be."""
    return all(isinstance(record.event, e.Child | e.Parent) for record in stream.read(upto=upto))


def _steps(items: Iterable[Item], grows: bool) -> Iterator[list[Item]]:
    """Each item alone. In a file that grows, a reply comes with its calls and their results.

    An earlier import may have seen any part of those, so the session may have them in any order.
    """
    step: list[Item] = []
    for item in items:
        if step and not (grows and isinstance(item.event, e.ToolCall | e.ToolResult)):
            yield step
            step = []
        step.append(item)
    if step:
        yield step


def _rest(item: Item, stored: Event, grows: bool) -> list[Item] | None:
    """What is left of an item beyond a stored event. None if that event is something else."""
    event = item.event
    if isinstance(stored, e.Damaged):
        return []
    if isinstance(stored, e.Erased):
        return [] if stored.tag in (tag_of(event), tag_of(as_stored(item).event)) else None
    if not item.live and isinstance(stored, e.Custom) and stored.name == _ABANDONED:
        with suppress(ValidationError):
            stored = convert(stored.data, type(event))
    if isinstance(stored, e.Late) and stored.reply and not item.live:
        stored = stored if grows and stored.reply.stop is None else stored.reply
    if grows and isinstance(stored, e.Instructions) and isinstance(event, e.UserTurn):
        # A command is known to be a turn only once the model has answered it.
        event = e.Instructions(event.text)
    if grows and isinstance(stored, e.Reply | e.Late) and isinstance(event, e.Reply | e.Late):
        rest = _rest_of_reply(event, stored)
        return None if rest is None else [item._replace(event=one) for one in rest]
    return [] if _gist(stored) == _gist(event) or _gist(stored) == _gist(redact(event)) else None


def _rest_of_reply(event: e.Reply | e.Late, stored: e.Reply | e.Late) -> list[Event] | None:
    """A reply may have been imported before its last words or its tokens were written.

    Tokens that came by themselves are a `Late` whose reply has no `stop`.
    """
    whole, begun = (one.reply if isinstance(one, e.Late) else one for one in (event, stored))
    if not (whole and begun) or begun.id not in (None, whole.id):
        return None
    had, has = (reply.usage or e.Usage() for reply in (begun, whole))
    more: dict[str, Any] = {n: max(getattr(has, n) - getattr(had, n), 0) for n in COUNTS}
    usage = e.Usage(**more, tier=has.tier) if any(more.values()) else None
    usage = usage if begun.usage else whole.usage
    if isinstance(stored, e.Late) and isinstance(event, e.Reply):
        return [replace(whole, usage=usage)] if begun.stop is None else None
    if not _begins(whole, begun) and not _begins(whole := redact(whole), begun):
        return None
    text = whole.text.removeprefix(begun.text)
    thoughts = (whole.reasoning or "").removeprefix(begun.reasoning or "")
    if text or thoughts:
        return [replace(whole, text=text, reasoning=thoughts or None, usage=usage, wire=None)]
    return [e.Late(0, e.Reply("", model=whole.model, usage=usage, id=whole.id))] if usage else []


def _begins(whole: e.Reply, begun: e.Reply) -> bool:
    thoughts = whole.reasoning or ""
    return whole.text.startswith(begun.text) and thoughts.startswith(begun.reasoning or "")


def _was_unfinished(stored: Event, event: Event) -> bool:
    """Whether the file once ended in the middle of what it now holds whole."""
    match stored, event:
        case e.Reply(text=""), _:
            return True
        case e.ToolResult(origin=str()), e.ToolResult(origin=str()):
            return event.text.startswith(stored.text)
        case e.Custom(data={"time": was, "text": str(begun)}), e.Custom(
            data={"time": at, "text": text}
        ):
            return bool(was == at and text.startswith(begun))
    return False


def _gist(event: Event) -> object:
    """A file, unlike a program, gives the same ids and attachments each time, so those count."""
    id = event.id if isinstance(event, e.ToolCall | e.ToolResult) else None
    return fingerprint(event), id, event.media if isinstance(event, e.UserTurn | e.Reply) else ()

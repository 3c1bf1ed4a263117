"""Limits on what one run may spend. They are counted from the log, so a restart renews none."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from itertools import takewhile

from msgspec import Struct
from msgspec.structs import replace

from ..errors import LimitExceeded
from ..events import Child, Event, Late, Record, Reply, Summary, Usage, tag_of
from ..folds.history import restated_run
from ..journal import blocks, family
from ..journal.journal import Journal
from ..journal.view import View

_AMOUNTS = {"steps": "{:,} model calls", "tokens": "{:,} tokens", "cost": "${:.4g}"}


def are_set(journal: Journal) -> bool:
    return bool(journal.policy.limits or blocks.any_has_limits())


def require_within(
    view: View, model: str | None = None, *, unsaved: Sequence[Reply] = (), after: int = 0
) -> None:
    """Raise unless the current run, and each that it works for, may call a model again.

    Name that `model` if it is known, so that one with no price is refused before its first call.
    A framework that saves late gives its `unsaved` replies, and the seq that the run began `after`.
    """
    if not are_set(view.journal):
        return
    _require_within(view, model, unsaved, after)
    for link, parent in family.ancestors(view):
        if link.seq < _start_of_run(parent):
            break  # The run that began this child is over.
        _require_within(parent, model, unsaved, 0)


def _require_within(view: View, model: str | None, unsaved: Sequence[Reply], after: int) -> None:
    block = blocks.find(view.journal, view.id, limited=True)
    if not (limits := block.limits if block else view.journal.policy.limits):
        return
    priced = limits.cost is not None
    parts = list(_spent(view, max(_start_of_run(view), after), priced))
    parts[0] = own = replace(parts[0])
    for reply in unsaved:
        own.add(view, reply, datetime.now(UTC), priced)
    unpriced = next((part.unpriced for part in parts if part.unpriced), None)
    trial = Reply("", model=model, usage=Usage(1, 1))
    if priced and model and _cost(view, trial, datetime.now(UTC)) is None:
        unpriced = model
    uncounted = next((part.uncounted for part in parts if part.uncounted), None)
    run = f'Run {view.state.run} of session "{view.id}"'
    if uncounted and (limit := limits.cost or limits.tokens):
        raise LimitExceeded(
            f"{run} has a limit, and a reply of {uncounted} came with no count of its tokens. "
            "Record the whole response, and ask a stream to include its usage.",
            limit=limit,
        )
    if unpriced:
        raise LimitExceeded(
            f"{run} has a limit on cost, and the price of {unpriced} is not known. Give it in the "
            "file that $KERNEL_PRICES names, or limit the tokens instead.",
            limit=limits.cost,
        )
    for name, form in _AMOUNTS.items():
        used, most = sum(getattr(part, name) for part in parts), getattr(limits, name)
        if most is not None and used >= most:
            raise LimitExceeded(
                f"{run} has reached its limit of {form.format(most)}, with {form.format(used)}. "
                f"To go on with it, raise the limit on {name}.",
                limit=most,
            )


def _start_of_run(view: View) -> int:
    """The seq of its user turn: of the first one, if a framework has appended that again."""

    def find() -> int:
        turn = view.record(view.state.turn)
        if turn is None or (first := restated_run(turn.event)) is None:
            return view.state.turn
        turns = (r for r in view.read(backward=True) if tag_of(r.event) == "user")
        return min(record.seq for record in takewhile(lambda r: r.run >= first, turns))

    return view.keep("start of run", view.state.turn, find)


class _Spent(Struct):
    """What a session has used in (after, seq]. The last two name a model with unknown figures."""

    after: int
    seq: int
    steps: int = 0
    tokens: int = 0
    cost: float = 0.0
    children: tuple[Record, ...] = ()
    uncounted: str | None = None
    unpriced: str | None = None

    def add(self, view: View, event: Event, at: datetime, priced: bool) -> None:
        reply = event.reply if isinstance(event, Late | Summary) else event
        if tag_of(reply or event) != "reply" or restated_run(event) is not None:
            return
        if not isinstance(reply, Reply):
            self.steps += 1  # It is erased.
        elif not is_a_nodes_own(reply):
            self.steps += 1
            model = reply.model or "a model with no name"
            if reply.usage is not None:
                cost = _cost(view, reply, at) if priced else 0.0
                self.tokens += reply.usage.input + reply.usage.output
                self.cost += cost or 0.0
                self.unpriced = model if cost is None else self.unpriced
            # A stream that broke off has no counts, and must not keep its run from going on.
            elif reply.stop != "interrupted":
                self.uncounted = model


def _spent(view: View, after: int, priced: bool) -> Iterator[_Spent]:
    """The session's from seq `after` on, undone records too, then each of its children's."""
    name = f"spent {bool(after)} {priced}"
    kept: _Spent | None = view.derived.get(name)
    is_of_use = kept and kept.after == after and kept.seq <= view.seq
    spent = replace(kept) if kept and is_of_use else _Spent(after, after)
    for record in view.since(spent.seq):
        spent.seq = record.seq
        spent.add(view, record.event, record.at, priced)
        if type(record.event) is Child and record.session == view.id:
            spent.children += (record,)
    view.derived[name] = spent
    yield spent
    for link in spent.children:
        if child := family.child_of(view.journal, link):
            yield from _spent(child, 0, priced)


def is_a_nodes_own(reply: Reply) -> bool:
    """Whether a graph's node wrote it: a LangChain message with no sign of a model call."""
    is_langchains = reply.wire is not None and reply.wire.format == "langchain"
    return is_langchains and not (reply.model or reply.usage)


def _cost(view: View, reply: Reply, at: datetime) -> float | None:
    from ..prices import PriceList, price

    return price(reply, at, view.keep("prices", None, PriceList))

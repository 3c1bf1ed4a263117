"""Limits on what one run may spend. They are counted from the log, so a restart renews none."""

from collections.abc import Sequence
from datetime import UTC, datetime
from itertools import takewhile

from msgspec import Struct
from msgspec.structs import replace

from ..errors import LimitExceeded
from ..events import Child, Late, Record, Reply, Summary, Usage, tag_of
from ..folds.history import restated_run
from ..journal import blocks, family
from ..journal.journal import Journal, Limits
from ..journal.view import View


class _Spent(Struct, frozen=True):
    """What a session has used through `seq`. The last two name a model with unknown figures."""

    seq: int
    steps: int = 0
    tokens: int = 0
    cost: float = 0.0
    children: tuple[str, ...] = ()
    uncounted: str | None = None
    unpriced: str | None = None


def are_set(journal: Journal) -> bool:
    return bool(journal.policy.limits or blocks.any_has_limits())


def require_within(
    view: View, model: str | None = None, *, unsaved: Sequence[Reply] = (), after: int = 0
) -> None:
    """Raise unless the current run, and each that it works for, may call a model again.

    Name that `model` if it is known, so that one with no price is refused before its first call.
    A framework that saves late gives its `unsaved` replies, and the seq that the run began `after`.
    """
    if not are_set(journal := view.journal):
        return
    while True:
        block = blocks.find(journal, view.id, limited=True)
        if limits := block.limits if block else journal.policy.limits:
            _require_within(view, limits, model, unsaved, after)
        if (link := family.origin(view)) is None:
            return
        view, after = View.of_present(journal, link.session), 0
        if link.seq < _start_of_run(view):
            return


def _require_within(
    view: View, limits: Limits, model: str | None, unsaved: Sequence[Reply], after: int
) -> None:
    priced = limits.cost is not None
    own = _spent(view, max(_start_of_run(view), after), priced)
    for reply in unsaved:
        own = _with(view, own, Record(0, view.id, own.seq, datetime.now(UTC), reply), priced)
    parts = [own, *(part for id in own.children for part in _of_child(view, id, priced))]
    unpriced = next((part.unpriced for part in parts if part.unpriced), None)
    if priced and model and _cost(view, Reply("", model=model, usage=Usage(1, 1)), None) is None:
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
    for name, form in (
        ("steps", "{:,} model calls"),
        ("tokens", "{:,} tokens"),
        ("cost", "${:.4g}"),
    ):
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


def _of_child(parent: View, id: str, priced: bool) -> list[_Spent]:
    view = View.of_present(parent.journal, id)
    if not ((link := family.origin(view)) and link.session == parent.id):
        return []
    own = _spent(view, 0, priced)
    return [own, *(part for child in own.children for part in _of_child(view, child, priced))]


def _spent(view: View, after: int, priced: bool) -> _Spent:
    """From seq `after` on. Undone records count too, and only new ones are read."""
    name = f"spent {bool(after)} {priced}"
    began, spent = view.derived.get(name, (None, None))
    if began != after or spent.seq > view.seq:
        spent = _Spent(after)
    for record in view.since(spent.seq):
        spent = _with(view, spent, record, priced)
    view.derived[name] = after, spent
    total: _Spent = spent
    return total


def _with(view: View, spent: _Spent, record: Record, priced: bool) -> _Spent:
    event, spent = record.event, replace(spent, seq=record.seq)
    if isinstance(event, Child):
        return replace(spent, children=(*spent.children, event.session))
    reply = event.reply if isinstance(event, Late | Summary) else event
    if tag_of(reply or event) != "reply" or restated_run(event) is not None:
        return spent
    if isinstance(reply, Reply) and is_a_nodes_own(reply):
        return spent
    spent = replace(spent, steps=spent.steps + 1)
    if not isinstance(reply, Reply):
        return spent
    model = reply.model or "a model with no name"
    if reply.usage is None:
        # A stream that broke off has no counts, and must not keep its run from going on.
        return spent if reply.stop == "interrupted" else replace(spent, uncounted=model)
    cost = _cost(view, reply, record.at) if priced else 0.0
    return replace(
        spent,
        tokens=spent.tokens + reply.usage.input + reply.usage.output,
        cost=spent.cost + (cost or 0.0),
        unpriced=model if cost is None else spent.unpriced,
    )


def is_a_nodes_own(reply: Reply) -> bool:
    """Whether it is a LangChain message that shows no sign of a model call."""
    return bool(
        reply.wire and reply.wire.format == "langchain" and not (reply.model or reply.usage)
    )


def _cost(view: View, reply: Reply, at: datetime | None) -> float | None:
    from ..prices import PriceList, price

    return price(reply, at or datetime.now(UTC), view.keep("prices", None, PriceList))

"""Put a context together. The next call and the explanation of a past one both end here."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from kernel.events import (
    RECEIPT_VERSION,
    Damaged,
    Erased,
    Receipt,
    Record,
    Summary,
    UserTurn,
    tag_of,
)
from kernel.folds.alignment import SENT
from kernel.folds.history import last_run
from kernel.journal.view import View
from kernel.runs.replies import Basis, offer
from kernel.store.codec import NO_TIME, unshared

from ..conversation import Conversation
from .digest import Prefix, whole_and_start
from .inserts import Notes, Recalled, recalled_message, stand_in, summary_message
from .shorten import TEXT_ONLY, Bulky
from .tokens import Count, cost, costs
from .window import without_past_tools

Fate = Literal["kept", "shortened", "summarised", "dropped", "added"]


class Part(Struct, frozen=True):
    """What became of the events from seq `first` to `last`, `why`, and the `tokens` sent for them.

    `kind` is an event's tag, or `history`, `notes` or `recalled`. The last two have no seq.
    """

    first: int | None
    last: int | None
    kind: str
    fate: Fate
    why: str
    tokens: int


class Context(Conversation):
    """A conversation for one model call.

    `tokens` is its size, and `budget` what it was allowed. `exact` is false when `explain` can
    no longer rebuild what was sent. From `explain`, `settings` is the rest of the request, such
    as the model and the tools, if that was recorded.
    """

    tokens: int
    budget: int | None
    exact: bool
    settings: dict[str, Any]

    def __init__(
        self,
        records: list[Record],
        start: Prefix,
        parts: Callable[[], tuple[Part, ...]],
        basis: Basis,
        *,
        exact: bool,
    ) -> None:
        super().__init__(records)
        self.tokens, self.budget = basis.receipt.tokens, basis.receipt.budget
        self.exact, self._start, self._basis = exact, start, basis
        self.settings = {}
        self._version = basis.receipt.version
        self._parts: tuple[Part, ...] | Callable[[], tuple[Part, ...]] = parts

    @property
    def parts(self) -> tuple[Part, ...]:
        """What was kept, shortened, summarised, dropped or added, in the order of the request."""
        if callable(self._parts):
            self._parts = self._parts()
        return self._parts

    def to(self, format: str, *, repair: bool = True) -> dict[str, Any]:
        offer(self)
        as_kept = format == "openai" and repair and self._version == RECEIPT_VERSION
        if (
            as_kept
            and not self._is_masked
            and (messages := self._start.chat_messages(self._records))
        ):
            return {"messages": messages}
        return super().to(format, repair=repair)

    to.__doc__ = Conversation.to.__doc__

    def __iter__(self) -> Iterator[Record]:
        # The next context is made of the same records.
        return map(unshared, self._records)

    def __repr__(self) -> str:
        return f"<Context of {len(self._records)} records, {self.tokens} tokens>"


class Contents(Struct):
    """What a receipt names. `history` follows the cut, and `summary_text` is what is sent."""

    opening: list[Record]
    notes: Notes
    summary: Summary | None
    summary_text: str
    pin: Record | None
    history: list[Record]
    shortened: dict[int, Bulky]
    recalled: list[Recalled]


def assemble(
    view: View, receipt: Receipt, contents: Contents, count: Count, given_count: Count | None = None
) -> Context:
    """The context. A receipt that has no digest yet gets one, and its count of tokens.

    `count` is the checked form of the caller's own `given_count`, by which what is kept is found.
    """
    kept, left_out = contents.history, []
    if not receipt.past_tools:
        kept = without_past_tools(kept)
        sent = {record.seq for record in kept}
        left_out = [record for record in contents.history if record.seq not in sent]
    if shortened := contents.shortened:
        kept = [replace(r, event=shortened[r.seq]) if r.seq in shortened else r for r in kept]
    body = [contents.pin, *kept] if contents.pin else kept
    current = len(body) - len(last_run(body))

    inserts = _Inserts(view, receipt, contents)
    before = [*contents.opening, *inserts.ahead, *body[:current]]
    records = [*before, *inserts.late, *body[current:]]
    # From the first of these seqs on, the request is not the plain history.
    changed = [*shortened, *(record.seq for record in left_out)]
    changed += [0] if inserts.ahead or receipt.cut else []
    changed += [record.seq for record in body[current:][:1] if inserts.late]
    # What is recalled, and the current run's tools if past ones are left out, will not come again.
    lasting = len(before) if inserts.late or not receipt.past_tools else len(records)
    key = given_count, [inserts.stand_ins[id(record.event)] for record in inserts.ahead]
    whole_upto = min(changed, default=receipt.seen)
    whole, start = whole_and_start(
        view, records, lasting, inserts.stand_ins, whole_upto, count, key, receipt.version
    )

    def parts() -> tuple[Part, ...]:
        parts = [replace(p, tokens=cost(m, count)) if m else p for p, m in inserts.parts]
        parts += _missing(receipt, contents, left_out)
        for given, sent, tokens in zip(records, whole.sent, costs(whole.sent, count), strict=True):
            if sent.seq and (tag_of(sent.event) in SENT or type(sent.event) is Damaged):
                fate, why = _fate(sent, receipt, contents, stripped=sent != given)
                parts.append(Part(sent.seq, sent.seq, tag_of(sent.event), fate, why, tokens))
        prompt = {record.seq for record in contents.opening}
        return tuple(sorted(parts, key=lambda part: _place(part, prompt, body[current:])))

    # A later release may have written the same events in other words.
    digest = whole.digest.text(receipt.version)
    exact = receipt.digest in ("", digest) and receipt.version <= RECEIPT_VERSION
    if not receipt.digest:
        receipt = replace(receipt, digest=digest, tokens=whole.tokens)
    fresh = contents.summary if receipt.summary == 0 else None
    return Context(whole.sent, start, parts, Basis(view.id, receipt, fresh), exact=exact)


class _Inserts:
    """The added messages: those that go `ahead` of the history, and before the current turn."""

    def __init__(self, view: View, receipt: Receipt, contents: Contents) -> None:
        self._session = view.id
        self.ahead: list[Record] = []
        self.late: list[Record] = []
        # Each with its message, whose tokens are counted only if the parts are asked for.
        self.parts: list[tuple[Part, UserTurn | None]] = []
        self.stand_ins: dict[int, bytes] = {}
        if message := (notes := contents.notes).message:
            self._add(self.ahead, message, notes.stand_in)
            why = f"{sum(len(seqs) for _, seqs in notes.places)} in force"
            self.parts.append((Part(None, None, "notes", "added", why, 0), message))
        if receipt.notes_left_out:
            why = f"{receipt.notes_left_out} over their share of the budget"
            self.parts.append((Part(None, None, "notes", "dropped", why, 0), None))
        if (summary := contents.summary) and contents.summary_text:
            # Its words stay out of the digest: a new summary has no salt yet, and they could be
            # guessed after the erasure of an event that it covers.
            size = f"summary {summary.upto} {len(contents.summary_text)}".encode()
            self._add(self.ahead, message := summary_message(contents.summary_text), size)
            why = f"{_why_cut(receipt)}; summary by {summary.by}"
            why += "" if receipt.summary_length is None else ", shortened to fit"
            self.parts.append((Part(1, summary.upto, "history", "summarised", why, 0), message))
        if contents.recalled:
            message = recalled_message(contents.recalled)
            sources = [record for record, _ in contents.recalled]
            self._add(self.late, message, stand_in(view.journal, message, sources))
            why = "relevant: " + ", ".join(f"{r.session} {r.seq}" for r in sources)
            self.parts.append((Part(None, None, "recalled", "added", why, 0), message))

    def _add(self, place: list[Record], message: UserTurn, stand_in: bytes) -> None:
        place.append(Record(0, self._session, 0, NO_TIME, message))
        self.stand_ins[id(message)] = stand_in


def _why_cut(receipt: Receipt) -> str:
    reasons = [] if receipt.turns is None else [f"outside turns={receipt.turns}"]
    reasons += [] if receipt.budget is None else ["too old for the budget"]
    return " or ".join(reasons) or "compacted"


def _missing(receipt: Receipt, contents: Contents, left_out: list[Record]) -> Iterator[Part]:
    covered = contents.summary.upto if contents.summary and contents.summary_text else 0
    if receipt.cut > covered:
        yield Part(covered + 1, receipt.cut, "history", "dropped", _why_cut(receipt), 0)
    for record in left_out:
        if (tag := tag_of(record.event)) in SENT:
            yield Part(record.seq, record.seq, tag, "dropped", "past_tools=False", 0)


def _fate(record: Record, receipt: Receipt, contents: Contents, stripped: bool) -> tuple[Fate, str]:
    if isinstance(record.event, Damaged):
        return "dropped", "damaged"
    if isinstance(record.event, Erased):
        return "dropped", "erased"
    if record.seq in contents.shortened:
        picture = (record.seq, TEXT_ONLY) in receipt.shortened
        return "shortened", "old picture" if picture else "bulky output"
    if stripped:
        return "shortened", "its thinking was signed for another start"
    if record in contents.opening:
        return "kept", "instructions"
    return "kept", "opens the run that was cut" if record == contents.pin else "recent"


def _place(part: Part, prompt: set[int], current: Sequence[Record]) -> tuple[int, float]:
    """Where a part comes in the request."""
    if part.kind == "recalled":
        return 3, current[0].seq - 0.5 if current else 0
    if part.kind in ("notes", "history"):
        return (1 if part.kind == "notes" else 2), part.first or 0
    return (0 if part.first in prompt else 3), part.first or 0

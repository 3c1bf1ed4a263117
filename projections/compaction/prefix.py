"""The start of a request, with its tokens, digest and messages, kept for the next request.

One request usually repeats the one before it. So only what follows the kept start is worked out.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from kernel.events import RECEIPT_VERSION, Damaged, Done, Erased, Failure, Record, Reply, UserTurn
from kernel.formats.rendering import ChatMessages
from kernel.journal.view import View

from ..arrangement import Arrangement, arrange
from .costs import answered_by, costs
from .digest import Digest, salts_of
from .tokens import Count

_LOST = {Erased, Damaged}
_UNSENT = {Done, Failure}


class Prefix(Struct):
    """The first records of a request, as they were `given` and as they are `sent`.

    They differ where a reply had to lose its thinking. `last` is the highest seq of a reply among
    them. `rendered` is how many of them have been made into messages so far, and those messages.
    """

    given: list[Record]
    sent: list[Record]
    tokens: int
    digest: Digest
    last: int = 0
    rendered: tuple[int, ChatMessages] = (0, ChatMessages())

    def chat_messages(self, records: Sequence[Record]) -> list[dict[str, Any]]:
        """The OpenAI chat messages of `records`, which begin with the ones that are `sent`."""
        count, messages = self.rendered
        if count < len(self.sent):
            messages = _rendered(messages, self.sent[count:])
            self.rendered = len(self.sent), messages
        rest = records[len(self.sent) :]
        return (_rendered(messages, rest) if rest else messages).copy()


def whole_and_start(
    view: View,
    records: list[Record],
    lasting: int,
    stand_ins: Mapping[int, bytes],
    whole_upto: int,
    count: Count,
    key: object,
    version: int,
) -> tuple[Prefix, Prefix]:
    """All of `records` worked out, and the start of them that is kept.

    Only the first `lasting` may be in the next request too. `key` stands for all else that their
    digest and tokens depend on. See `Digest.after` for `stand_ins` and `whole_upto`.
    """
    whole_upto = min([whole_upto, *(r.seq for r in records if type(r.event) in _LOST)])
    start = Prefix([], [], 0, Digest())
    if kept := view.derived.get("prefix"):
        its_key, its_whole_upto, prefix = kept
        size, same_past = len(prefix.given), min(whole_upto, prefix.last) == its_whole_upto
        continues = size <= lasting and _begins_message(records[size:])
        if its_key == key and same_past and continues and records[:size] == prefix.given:
            start = prefix
        else:
            view.derived.pop("prefix", None)
    size = len(start.given)
    salts = {seq: salt for (_, seq), salt in salts_of(view.journal, records[size:]).items()}

    def extended(prefix: Prefix, part: list[Record], arranged: Arrangement) -> Prefix:
        digest, stripped = prefix.digest.after(arranged, salts, stand_ins, whole_upto)
        sent = [replace(r, event=stripped[r.seq]) if r.seq in stripped else r for r in part]
        last = max([prefix.last, *(r.seq for r in part if type(r.event) is Reply)])
        tokens = prefix.tokens + sum(costs(sent, count))
        given, sent = prefix.given + part, prefix.sent + sent
        return Prefix(given, sent, tokens, digest, last, prefix.rendered)

    # Usually all of it lasts. If not, the part that is kept ends where a message begins.
    ends = range(lasting, size, -1)
    if end := next((at for at in ends if _begins_message(records[at:])), None):
        part = records[size:end]
        arranged = arrange(part, repair=True, version=version)
        if _stands_alone(part, arranged):
            start, size = extended(start, part, arranged), end
            view.derived["prefix"] = key, min(whole_upto, start.last), start
    if rest := records[size:]:
        return extended(start, rest, arrange(rest, repair=True, version=version)), start
    return start, start


def _stands_alone(part: list[Record], arranged: Arrangement) -> bool:
    """Whether no later record can change how these are sent."""
    if any(repair.kind == "unanswered_call" for repair in arranged.repairs):
        return False
    return not any((answered_by(record.event) or 0) > record.seq for record in part)


def _begins_message(rest: list[Record]) -> bool:
    """Whether the `rest` of a request leaves the last message before it as it is."""
    kind = next((type(r.event) for r in rest if type(r.event) not in _UNSENT), UserTurn)
    return kind is UserTurn or kind is Reply


def _rendered(before: ChatMessages, records: Sequence[Record]) -> ChatMessages:
    arranged = arrange(records, repair=True, version=RECEIPT_VERSION)
    return before.followed_by([*filter(None, [arranged.opening]), *arranged.turns])

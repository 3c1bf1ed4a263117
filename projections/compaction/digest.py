"""The digest of what is sent, and what it tells about signed thinking.

The digest runs through the request from its start. Where it reaches a reply with the value that
the reply's receipt holds, all that precedes the reply is as the model saw it.
"""

from collections.abc import Iterable, Mapping, Sequence
from hashlib import sha256
from itertools import groupby

from kernel.events import Damaged, Erased, Event, Record, Reply
from kernel.formats import without_reasoning
from kernel.formats.turns import Said
from kernel.session import Session
from kernel.store.codec import dump

from ..arrangement import arrange

_NEARBY = 256


def salts_of(chat: Session, records: Iterable[Record]) -> dict[tuple[str, int], bytes]:
    """The records' salts, by session and seq. An erased one has none."""
    places = sorted({(record.session, record.seq) for record in records if record.seq})
    salts: dict[tuple[str, int], bytes] = {}
    for (session, _), near in groupby(places, lambda place: (place[0], place[1] // _NEARBY)):
        seqs = [seq for _, seq in near]
        found = chat.log._session(session)._salts(seqs[0] - 1, seqs[-1])
        salts |= {(session, seq): found.get(seq) or b"" for seq in seqs}
    return salts


def seal(
    chat: Session, records: Sequence[Record], stand_ins: Mapping[int, bytes], whole_upto: int
) -> tuple[str, dict[int, Reply]]:
    """The digest, and the replies that have to lose their thinking, by seq.

    `stand_ins` are digested in place of the events with those `id`s. A reply without a receipt
    is taken to have seen the whole history, which this request is only through `whole_upto`.
    """
    salts = {seq: salt for (_, seq), salt in salts_of(chat, records).items()}
    lost = [record.seq for record in records if isinstance(record.event, Erased | Damaged)]
    whole_upto = min([whole_upto, *lost])
    running = sha256()
    stripped: dict[int, Reply] = {}

    def add(seq: int, event: Event) -> None:
        data = stand_ins.get(id(event)) or salts.get(seq, b"") + dump(event)
        running.update(len(data).to_bytes(8) + data)

    arranged = arrange(records, repair=True)
    for turn in [*([arranged.opening] if arranged.opening else []), *arranged.turns]:
        if isinstance(turn, Said):
            add(turn.seq, turn.event)
            continue
        for spoken in turn.spoken:
            reply = spoken.event
            if reply.wire and reply.wire.format == "anthropic":
                so_far, receipt = running.hexdigest()[:32], reply.receipt
                holds = receipt.digest == so_far if receipt else spoken.seq <= whole_upto
                if not holds and (bare := without_reasoning(reply)) != reply:
                    stripped[spoken.seq] = reply = bare
            add(spoken.seq, reply)
            for call in spoken.calls:
                add(call.seq, call.event)
        for answer in turn.answers:
            add(answer.seq, answer.event)
    return running.hexdigest()[:32], stripped

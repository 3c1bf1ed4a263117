"""Telling someone what has newly appeared in the status. No text of a conversation is sent."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta
from hashlib import sha256

from kernel.errors import InvalidInput, KernelError, missing_extra
from kernel.events import State
from kernel.inputs import RESERVED
from kernel.journal.stream import Stream
from kernel.log import Log, journal_of

from .status import Status, status

# Its keys say what each receiver has been told.
_SENT = f"{RESERVED}alerts"
_MOST_LINES = 20
# A failure is news for a day. If it is still news after that, it has gone on rising.
_QUIET = timedelta(days=1)


class Alerts:
    """Sends to each of Apprise's `urls`. They hold passwords, so no error or event quotes one."""

    def __init__(self, urls: Sequence[str]) -> None:
        try:
            import apprise
        except ImportError:
            raise missing_extra("alerts", "The alert job") from None
        self._receivers = {url: apprise.Apprise() for url in urls}
        for number, (url, receiver) in enumerate(self._receivers.items(), 1):
            if not receiver.add(url):
                raise InvalidInput(
                    f"Apprise cannot read URL {number}. Give one such as slack://..."
                )

    def send(self, log: Log) -> int:
        """Gives how many items went out. What a receiver did not take is sent again next time."""
        sent, failed, lines = Stream(journal_of(log), _SENT), [], dict(_lines(status(log)))
        told: set[str] = set()
        for number, (url, receiver) in enumerate(self._receivers.items(), 1):
            keys = {item: key for item in lines if (key := _key_if_new(sent, url, item))}
            if not keys:
                continue
            title = f"{len(keys):,} new in kernel status"
            if receiver.notify(_body([lines[item] for item in keys]), title):
                for key in keys.values():
                    sent.append(State("kernel", "alerted"), key=key)
                told |= keys.keys()
            else:
                failed.append(f"{number} ({url.partition(':')[0]})")
        if failed:
            raise KernelError(f"Receiver {', '.join(failed)} took no alert, and gets it next time.")
        return len(told)


def _lines(found: Status) -> Iterator[tuple[str, str]]:
    """Each item's name, which is the same every time, and its line."""
    for call in found.held:
        where = f"{call.name}, event {call.seq} of {call.session}"
        yield f"held {call.seq} {call.session}", f"Waits for approval: {where}"
    for call in found.uncertain:
        where = f"{call.name}, event {call.seq} of {call.session}"
        yield f"uncertain {call.since} {call.seq} {call.session}", f"May have run: {where}"
    for run in found.crashed:
        yield f"crashed {run.run} {run.session}", f"Crashed: run {run.run} of {run.session}"
    for group in found.failures:
        what = " in ".join(filter(None, [group.kind.replace("_", " "), group.tool]))
        line = f"{'New' if group.new else 'Rising'} failure: {what}, {group.count:,} in a day"
        yield f"failure {group.kind} {group.tool} {group.first_seen}", line


def _key_if_new(sent: Stream, url: str, item: str) -> str | None:
    """The key under which to note that this receiver has the item. None if it has already."""
    name, number = sha256(f"{url}\0{item}".encode()).hexdigest()[:32], 1
    while records := sent.keyed(f"{name} {number}"):
        if not item.startswith("failure") or datetime.now(UTC) - records[0].at < _QUIET:
            return None
        number += 1
    return f"{name} {number}"


def _body(lines: list[str]) -> str:
    more = [f"And {len(lines) - _MOST_LINES:,} more."] * (len(lines) > _MOST_LINES)
    return "\n".join([*lines[:_MOST_LINES], *more, "`kernel status` has the next step for each."])

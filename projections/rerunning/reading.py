"""An agent's requests as events. What one shares with the one before is not parsed again."""

from typing import Any

from kernel.capture.http import ModelCall
from kernel.capture.requests import LastRequest, Reading
from kernel.formats.payloads import Json
from kernel.formats.settings import PROMPT
from kernel.journal.policy import Policy

from .comparing import SentRequest


class RequestReader:
    def __init__(self) -> None:
        self._last, self._events = LastRequest(), list[Any]()
        self._stated: object = None
        self._settings: Json = {}

    def read(self, call: ModelCall) -> SentRequest:
        said = {name: raw for name, raw in call.members.items() if name in (call.key, *PROMPT)}
        stated = call.model, [(n, bytes(raw)) for n, raw in call.members.items() if n not in said]
        known = stated == self._stated
        reading = Reading(
            ModelCall(call.format, call.key, said, None, False) if known else call, Policy()
        )
        if not known:
            follows = {"previous_response_id": reading.follows} if reading.follows else {}
            self._stated, self._settings = stated, reading.settings | follows
        start = reading.known(self._last)
        kept, rest = self._events[: self._last.stops[start]] if start else [], reading.after(start)
        stops = {at: len(kept) + count for at, count in rest.stops.items()}
        self._last, self._events = LastRequest(reading.messages, [], stops), kept + rest.events
        return SentRequest([*filter(None, [reading.opening]), *self._events], self._settings)

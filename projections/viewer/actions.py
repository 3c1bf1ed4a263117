"""What a person can do on a page, with `--write`. Each gives the sentence that confirms it."""

from collections.abc import Mapping

from kernel.errors import InvalidInput
from kernel.events import PendingCall

from ..reports.filters import score_value
from .links import Asked, key


def state_of(call: PendingCall) -> str:
    """What the person saw when deciding. It changes with every attempt."""
    return key(call.attempts, call.held, call.allowed, call.uncertain, call.running)


def settle(asked: Asked, form: Mapping[str, str]) -> str:
    chat, seq = asked.session(), asked.number("event") or 0
    # An Allow that was meant for a held call must not allow a second try of one that has run since.
    if not any(call.seq == seq and state_of(call) == form.get("state") for call in chat.pending()):
        raise InvalidInput(f"Call {seq} has changed since it was shown. Look at it again.")
    # A form sends every line break as CR LF.
    way, text = form.get("way"), form.get("text", "").replace("\r\n", "\n").strip()
    if way == "allow":
        chat.settle(seq, allow=True)
        return f"Call {seq} is allowed. It runs when the agent next resumes."
    if way == "deny":
        chat.settle(seq, allow=False, error=text or None)
        return f"Call {seq} is denied."
    if way not in ("output", "error") or not text:
        raise InvalidInput(
            "Write what the call returned, or how it failed. The model is told that."
        )
    if way == "output":
        chat.settle(seq, output=text)
    else:
        chat.settle(seq, error=text)
    return f"Call {seq} is answered."


def rate(asked: Asked, form: Mapping[str, str]) -> str:
    name, value, comment = (form.get(field, "").strip() for field in ("name", "value", "comment"))
    run = asked.number("run")
    asked.session().score(name, score_value(value), run=run, comment=comment or None)
    return f"Run {run} is rated {name}={value}."

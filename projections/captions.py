"""One event as a label and a few words, for `replay`, `tail` and the viewer."""

import json
from typing import Any, NamedTuple

from kernel import events as e
from kernel import receipts_v1 as first_release
from kernel.formats.settings import tools_of

from .wording import duration


class Caption(NamedTuple):
    label: str
    text: str
    style: str = "dim"


RETRY = Caption("retry", "started again", "yellow")


def caption(event: e.Event) -> Caption:
    match event := first_release.as_meant(event):
        case e.Instructions():
            return Caption("system", event.text)
        case e.UserTurn():
            return Caption("user", _with_media(event.text, event.media), "cyan")
        case e.Reply():
            stop = (
                f"[stopped: {event.stop}]" if event.stop not in (None, "end", "tool_calls") else ""
            )
            text = "\n".join(filter(None, [_with_media(event.text, event.media), stop]))
            return Caption("assistant", text, "yellow" if stop else "green")
        case e.ToolCall():
            return Caption("call", signature(event.name, event.arguments), "magenta")
        case e.ToolResult():
            text = _with_media(event.text, event.media) or "(empty)"
            if event.late:
                return Caption("late", f"not given to the model: {text}", "yellow")
            return Caption("✗ error", text, "red") if event.failed else Caption("✓ result", text)
        case e.Failure():
            return Caption("✗ failure", event.error, "red")
        case e.Note():
            return Caption("note", f"({event.scope}{', held' * event.held}) {event.text}", "blue")
        case e.Summary():
            return Caption(
                "summary", f"of the events through {event.upto}, by {event.by}\n{event.text}"
            )
        case e.Score():
            comment = f": {event.comment}" if event.comment else ""
            return Caption(
                "score", f"{event.name}={event.value} for run {event.run}{comment}", "blue"
            )
        case e.Custom():
            return Caption(
                "custom", f"{event.name} {'' if event.data is None else _json(event.data)}"
            )
    return _bookkeeping(event)


def no_result(call: e.PendingCall) -> Caption:
    if call.running:
        return Caption("… open", "an equal call is running" if call.equals else "running", "yellow")
    if call.equals:
        return Caption("? unknown", "not run: an equal call may have run", "yellow")
    if call.reason == "unguarded":
        return Caption("? unknown", "no result: not known whether it ran", "yellow")
    if call.uncertain:
        return Caption("? unknown", "no result: it may have run", "yellow")
    if call.held:
        return Caption("… open", "waiting for approval", "yellow")
    allowed = "allowed: it runs when the agent next resumes"
    return Caption("… open", allowed if call.allowed else "not run", "yellow")


def model_time(reply: e.Reply) -> str:
    first = "" if reply.first_token is None else f", first token at {duration(reply.first_token)}"
    return "" if reply.duration is None else duration(reply.duration) + first


def signature(name: str, arguments: dict[str, Any] | str) -> str:
    if isinstance(arguments, dict):
        arguments = ", ".join(f"{key}={_json(value)}" for key, value in arguments.items())
    return f"{name}({arguments})"


def _bookkeeping(event: e.Event) -> Caption:
    match event:
        case e.ToolStarted(name=str(name), arguments=dict(arguments)):
            return Caption("edited", signature(name, arguments), "yellow")
        case e.State("kernel", "crashed"):
            return Caption("crashed", "its worker died", "red")
        case e.State("kernel", "resumed"):
            return Caption("resumed", "taken up again", "yellow")
        case e.Done():
            return Caption("done", "the result is the answer")
        case e.Retraction(rewrite=True):
            return Caption("rewrite", f"the framework dropped {_span(event.first, event.last)}")
        case e.ToolStarted():
            return Caption("started", f"call {event.call}")
        case e.Decision(equals=e.CallRef(seq=int(seq))):
            return Caption("waits", f"call {event.target} equals call {seq}", "yellow")
        case e.Decision():
            verdict = {True: "allowed", False: "denied", None: "held"}[event.allow]
            return Caption(verdict, f"{'note' if event.scope else 'call'} {event.target}", "yellow")
        case e.Retraction(scope=None):
            return Caption("undo", f"took back {_span(event.first, event.last)}", "yellow")
        case e.Retraction():
            return Caption("withdrawn", f"note {event.first}")
        case e.Fork():
            return Caption("fork", f"of {event.parent}, after event {event.upto}", "yellow")
        case e.Erasure():
            return Caption("erasure", ", ".join(_span(*span) for span in event.ranges), "yellow")
        case e.Job():
            text = f"{event.name} {event.status} {event.detail or ''}"
            return Caption("job", text, "red" if event.status == "failed" else "dim")
        case e.Import():
            return Caption("import", f"from {event.source} ({event.format})")
        case e.Settings():
            return Caption("settings", settings(event.data) or "(none)")
        case e.Request():
            return Caption("request", f"sent as {event.format}")
        case e.Extra():
            return Caption("extra", f"sent, but not in the history: {caption(event.event).text}")
        case e.Child():
            return Caption("child", f"{event.name} goes on in session {event.session}", "blue")
        case e.Parent():
            return Caption("parent", f"begun by event {event.seq} of {event.session}", "blue")
        case e.Late(reply=e.Reply(text="", stop=None) as paid, calls=(), failure=None):
            return Caption("spent", f"a call to {paid.model or 'a model'} outside the conversation")
        case e.Late():
            parts = (event.reply, *event.calls, event.failure)
            said = " ".join(caption(part).text for part in parts if part)
            return Caption("late", f"from run {event.run}, after it was replaced: {said}", "yellow")
        case e.State():
            return Caption("state", f"{event.framework} {event.kind}")
        case e.Erased():
            return Caption("erased", f"({event.tag})")
        case e.Unknown():
            return Caption("unknown", f"{event.tag}, version {event.version}")
    return Caption("✗ damaged", "unreadable or missing; run `kernel verify`", "red")


def settings(data: dict[str, Any]) -> str:
    """The model first, the tools by name, and long values cut short."""
    words = []
    for name, value in sorted(data.items(), key=lambda item: item[0] != "model"):
        if name == "config" and isinstance(value, dict):
            words.append(settings(value))
        elif name == "tools" and isinstance(value, list):
            tools = tools_of({name: value})
            names = (t.get("name") or t.get("type") or next(iter(t), "?") for t in tools)
            words.append(f"tools=[{', '.join(map(str, names))}]")
        elif value not in ({}, None):
            text = _json(value)
            words.append(f"{name}={text if len(text) <= 60 else text[:59] + '…'}")
    return ", ".join(filter(None, words))


def _span(first: int, last: int) -> str:
    return f"event {first}" if first == last else f"events {first} to {last}"


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _with_media(text: str, media: tuple[e.Media, ...]) -> str:
    marks = [f"[{' '.join(filter(None, [item.kind, item.name or item.mime]))}]" for item in media]
    return " ".join(filter(None, [text, *marks]))

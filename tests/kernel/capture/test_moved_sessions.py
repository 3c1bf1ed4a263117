"""A captured session is the same after it has been moved, and to whatever reads it."""

import json

import pytest

import kernel
import projections
from tests.agents import explained, of, play
from tests.kernel.capture.test_styles import transcript
from tests.projections.otlp.test_spans import receiver, said  # noqa: F401
from tests.projections.reruns.desk import TRANSCRIPT, Desk


@pytest.mark.parametrize("way", ["export", "renamed", "copy"])
def test_a_moved_log_explains_reruns_and_goes_on(target, provider, client, tmp_path, way):
    def title():
        asked = [{"role": "user", "content": "Give a title to: 배송되었습니다."}]
        client.chat.completions.create(model="small", messages=asked)

    desk, played = Desk(client, TRANSCRIPT, prompt=lambda text: text + " Now."), transcript()
    with kernel.open(tmp_path / "source.db") as source:
        answers = desk.record(chat := source.session("desk"), provider)
        sent = list(provider.requests)
        with chat.capture():
            title()
        (side,) = of(chat, kernel.Child)
        with source.session("flat").capture():
            play(provider, client, played, "flat")
        flat = provider.requests[len(sent) + 1 :]
        assert of(source.session("flat"), kernel.Extra)
        if way == "copy":
            kernel.copy_log(source, target)
        else:
            kernel.export_log(source, tmp_path / "all.jsonl")
    with kernel.open(target) as log:
        if way == "renamed":
            log.session("desk").user("Another conversation.")
            log.session(side.event.session).user("And another.")
        if way != "copy":
            kernel.import_files(log, tmp_path / "all.jsonl", strict=True)
            assert kernel.import_files(log, tmp_path / "all.jsonl", strict=True).events == 0
        chat = log.session("desk~2" if way == "renamed" else "desk")
        assert (explained(chat), explained(log.session("flat"))) == (sent, flat)
        again = Desk(client, TRANSCRIPT, prompt=desk.prompt)
        with projections.rerun(chat) as rerun:
            assert list(map(again.ask, rerun.inputs)) == answers
            title()
        with projections.rerun(log.session("flat"), live_tools=["find"]):
            play(provider, client, played, "flat")
        assert not again.entered and len(provider.requests) == len(sent) + 1 + len(flat)
        provider.script.clear()
        with chat.capture():
            desk.ask("Thanks")
        assert len(of(chat, kernel.UserTurn)) == 3 and explained(chat)[-1] == provider.requests[-1]
        assert log.verify().ok
        log.erase(session=chat.id)
        assert "Give a title" not in str(list(log.read()))


@pytest.mark.parametrize("style", ["growing", "summary", "edited", "flat"])
def test_a_dataset_and_spans_hold_what_was_sent(path, provider, client, cli, receiver, style):  # noqa: F811
    with kernel.open(path) as log, log.session().capture():
        play(provider, client, transcript(), style)
    sent = [request["messages"] for request in provider.requests]

    def texts(messages):
        return [(m["role"], m["content"], m.get("tool_call_id")) for m in messages]

    lines = cli("export", "--to", "dataset", "--log", path).lines
    # The first and the fourth run each took two requests.
    assert [texts(line["messages"][:-1]) for line in lines] == [
        texts(sent[at]) for at in (1, 2, 3, 5, 6, 7)
    ]
    assert cli("otlp", "--log", path, "--endpoint", receiver.url, "--content").code == 0
    calls = [said(span) for span in receiver.spans if span.name == "chat m"]
    for call, messages in zip(calls, sent, strict=True):
        parts = [p for m in json.loads(call["gen_ai.input.messages"]) for p in m["parts"]]
        seen = [(p.get("content") or p["response"], p.get("id")) for p in parts if "name" not in p]
        assert seen == [(m["content"], m.get("tool_call_id")) for m in messages[1:] if m["content"]]

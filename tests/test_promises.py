"""A program written against a release keeps working, and what a release stored opens whole."""

import json
import shutil

import pytest

import kernel
import projections
from kernel.adapters.langgraph import KernelSaver
from kernel.store import codec
from tests import surface


def test_no_public_name_argument_flag_or_json_key_disappears():
    now, promised = surface.current(), surface.promised()
    assert sorted(promised - now) == []
    assert sorted(now - promised) == [], "if these are to be kept for good, run `make reference`"


def holds(now, then):
    """Later releases may add fields, and must keep the ones that there were."""
    if isinstance(then, dict):
        return isinstance(now, dict) and all(k in now and holds(now[k], then[k]) for k in then)
    if isinstance(then, list):
        return len(now) == len(then) and all(map(holds, now, then))
    return now == then


@pytest.mark.parametrize(
    "frozen", sorted(surface.FIXTURES.glob("format-*.db")), ids=lambda p: p.name
)
def test_a_frozen_log_opens_whole_and_goes_on(frozen, tmp_path):
    expected = json.loads(frozen.with_suffix(".json").read_text("utf-8"))
    with kernel.open(shutil.copy(frozen, tmp_path)) as log:
        records = json.loads(codec.dump(list(log.read())))
        assert holds(records, expected["records"])
        for session, requests in expected["histories"].items():
            history = projections.history(log.session(session))
            assert {format: history.to(format) for format in requests} == requests
        assert projections.explain(log.session("shop"), 3).exact
        for place, request in expected.get("explained", {}).items():
            session, seq = place.split()
            sent = projections.explain(log.session(session), int(seq))
            assert sent.exact and sent.to("openai") == request
        for thread, texts in expected.get("threads", {}).items():
            saved = KernelSaver(log).get({"configurable": {"thread_id": thread}})
            assert [message.content for message in saved["channel_values"]["messages"]] == texts
        assert log.session("support", user="kim").user("Still there?").seq > 1
        assert log.verify(against=expected["digest"]).ok


def test_the_frozen_logs_have_every_type_of_event():
    frozen = (
        json.loads(file.read_text("utf-8")) for file in surface.FIXTURES.glob("format-*.json")
    )
    tags = {record["event"]["type"] for log in frozen for record in log["records"]}
    assert tags >= {*codec.TAGS.values(), "erased"}

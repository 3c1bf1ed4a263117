import pytest

import kernel
import projections
from projections.unattended.status import Alerts
from tests.projections.unattended.stories import failed, killed, serve
from tests.provider import Provider


@pytest.fixture
def receivers(monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with Provider() as first, Provider() as second:
        yield first, second
        first.shutdown()
        second.shutdown()


def url(receiver):
    return receiver.url.replace("http://", "json://me:hunter2@")


def test_each_receiver_hears_of_each_thing_once_and_of_no_text(target, log, receivers):
    good, flaky = receivers
    for number in range(2):
        serve(log.session(f"held-{number}"), "Refund", hold=["refund"])
    killed(target, "dead", "tool")
    failed(log.session("broken"), ValueError("비밀 is not an order"))
    flaky.will(500)
    with pytest.raises(kernel.KernelError, match=r"Receiver 2 \(json\) took no"):
        Alerts([url(good), url(flaky)]).send(log)
    assert [Alerts([url(good), url(flaky)]).send(log) for _ in range(2)] == [5, 0]
    assert (len(good.requests), len(flaky.requests)) == (1, 2)
    assert good.requests[0]["message"].splitlines()[:-1] == [
        "Waits for approval: refund, event 3 of held-0",
        "Waits for approval: refund, event 3 of held-1",
        "May have run: refund, event 3 of dead",
        "Crashed: run 1 of dead",
        "New failure: run failed, 1 in a day",
    ]
    assert "비밀" not in repr(good.requests) and "hunter2" not in repr(list(log.read()))


@pytest.mark.parametrize("to", [None, [], ["nowhere://me:hunter2@x"], 7])
def test_a_wrong_address_is_refused_and_not_quoted(log, to):
    with pytest.raises(kernel.InvalidInput, match=r"jobs\.alert\.to") as refused:
        projections.schedule(log, {"alert": {"every": "1m", "to": to}}).__enter__()
    assert "hunter2" not in str(refused.value)

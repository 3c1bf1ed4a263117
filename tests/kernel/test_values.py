import dataclasses
import enum
import json
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from pathlib import PurePosixPath
from types import SimpleNamespace

import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kernel
from kernel import Custom, Reply, UserTurn
from kernel.events import Child, Receipt
from kernel.inputs import moment
from kernel.values import plain


@pytest.fixture
def chat():
    with kernel.open(":memory:", max_event_bytes=20_000) as log:
        yield log.session()


@dataclasses.dataclass
class Point:
    x: float


class Order(pydantic.BaseModel):
    due: date


class Colour(enum.Enum):
    RED = "red"


class Hostile:
    def __repr__(self):
        raise RuntimeError


def nested(depth):
    value = []
    for _ in range(depth - 1):
        value = [value]
    return value


CONVERTED = [
    (datetime(2026, 3, 1, tzinfo=UTC), "2026-03-01T00:00:00+00:00"),
    (timedelta(seconds=90), "PT90S"),
    (Decimal("1.10"), "1.10"),
    (b"\xff", {"base64": "/w=="}),
    ([float("nan"), float("-inf")], ["NaN", "-Infinity"]),
    (Point(float("inf")), {"x": "Infinity"}),
    (Order(due=date(2026, 3, 1)), {"due": "2026-03-01"}),
    ({1: (2, {3})}, {"1": [2, [3]]}),
    (Colour.RED, "red"),
    (PurePosixPath("a/b"), "a/b"),
    (10**30, 10**30),
    pytest.param(-(16**5000), "-0x1" + "0" * 5000, id="huge"),
]


@pytest.mark.parametrize(("value", "stored"), CONVERTED)
def test_a_value_is_stored_in_its_documented_form(chat, value, stored):
    assert chat.call(lambda: value) is value
    (returned,) = chat.append(Custom("v", value))
    result, custom = chat.events(last=2)
    assert result.event.output == custom.event.data == returned.event.data == stored


def test_a_tool_may_return_anything(chat):
    loop = []
    loop += [loop, loop]
    outputs = []
    for value in (range(3), Hostile(), loop, {1: "a", "1": "b"}, nested(900)):
        chat.call(lambda value=value: value)
        outputs.append(next(chat.events(last=1)).event.output)
    assert outputs[:4] == [
        "range(0, 3)",
        "<Hostile>",
        ["[nested too deep]"] * 2,
        "{1: 'a', '1': 'b'}",
    ]
    assert "[nested too deep]" in json.dumps(outputs[4])


def test_a_tool_may_be_given_anything(chat):
    assert chat.call(lambda value: len(value), {"value": nested(900)}) == 1


@pytest.mark.parametrize("output", ["가" * 50_000, {"rows": ["\0" * 50] * 5000}])
def test_a_result_over_the_limit_is_clipped_and_marked(chat, output):
    assert chat.call(lambda: output) is output
    result = next(chat.events(last=1)).event
    assert result.clipped
    assert "[clipped: the first" in result.output
    assert len(result.output) > 3000


@pytest.mark.parametrize(
    "event",
    ["text", UserTurn(7), Reply("x", usage={"input": "many"}), Custom("x", object())],
)
def test_what_would_not_come_back_is_refused(chat, event):
    with pytest.raises(kernel.InvalidInput):
        chat.append(event)
    assert list(chat.events()) == []


def test_limits_are_exact_and_write_nothing(chat):
    loop = {}
    loop["self"] = loop
    for data in ("x" * 20_000, nested(201), nested(5000), loop, (nested(200),)):
        with pytest.raises(kernel.LimitExceeded):
            chat.append(Custom("x", data))
    with pytest.raises(kernel.LimitExceeded):
        chat.log.session("x" * 257)
    assert list(chat.log.read()) == []
    chat.log.session("x" * 256).append(Custom("x", nested(200)), Custom("x", (nested(199),)))
    assert [record.event.data for record in chat.log.read()] == [nested(200)] * 2


@pytest.mark.parametrize("name", ["", None, 7, "a\0", "\udce9", "kernel:jobs"])
def test_an_unusable_session_id_is_refused(chat, name):
    with pytest.raises(kernel.InvalidInput):
        chat.log.session(name)


def test_changing_a_dict_afterwards_changes_nothing(chat):
    data = {"items": [1]}
    (record,) = chat.append(Custom("cart", data))
    data["items"].append(2)
    assert record.event.data == next(chat.events()).event.data == {"items": [1]}


TEXT = st.text(st.characters() | st.sampled_from('\ud83d\ude00\\u"\0d8'))
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e300, 1e300) | TEXT,
    lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner),
    max_leaves=8,
)


@given(JSON)
def test_plain_data_comes_back_exactly(chat, data):
    chat.append(Custom("x", data))
    assert repr(next(chat.events(last=1)).event.data) == repr(data)


def test_times_may_be_ages_or_whole_days():
    assert abs(datetime.now(UTC) - timedelta(days=7) - moment("7d")) < timedelta(minutes=5)
    assert moment("2026-03-01", end=True) == datetime(2026, 3, 2, tzinfo=UTC)
    for wrong in ("yesterday", "99999999999d", 7):
        with pytest.raises(kernel.InvalidInput, match="not a time"):
            moment(wrong)


@dataclasses.dataclass(eq=False)
class Person:
    name: str
    knows: object


class Member(pydantic.BaseModel):
    name: str
    knows: object


@pytest.mark.parametrize(
    ("kind", "holder"),
    [(Person, list), (Person, set), (Member, list), (SimpleNamespace, tuple), (dict, list)],
)
def test_objects_that_all_refer_to_each_other_are_stored_once_each(chat, kind, holder):
    people = [kind(name=f"person {number};", knows=None) for number in range(20)]
    for person in people:
        (person if kind is dict else vars(person))["knows"] = holder(people)
    chat.call(lambda: people[0])
    text = next(chat.events(last=1)).event.text
    assert [text.count(f"person {number};") for number in range(20)] == [1] * 20
    assert "[repeated]" in text
    with pytest.raises(kernel.LimitExceeded):
        chat.append(Custom("x", people))


def test_sharing_within_sharing_is_not_unfolded(chat):
    value = ["leaf"]
    for _ in range(80):
        value = [value, value]
    chat.call(lambda: value)
    assert next(chat.events(last=1)).event.text.count("leaf") == 1
    with pytest.raises(kernel.LimitExceeded, match="larger than"):
        chat.append(Custom("x", value))


def test_an_object_that_is_merely_shared_is_written_at_each_place():
    shop = {"city": "Busan", "hours": list(range(24))}
    rows = [{"id": number, "shop": shop} for number in range(5000)]
    assert plain(rows, lenient=True) == rows
    assert plain([[0] * 500] * 500, lenient=True) == [[0] * 500] * 500
    order = {"lines": []}
    order["lines"] += [{"order": order, "shop": shop} for _ in range(3)]
    line = {"order": "[nested too deep]", "shop": shop}
    assert plain(order, lenient=True) == {"lines": [line] * 3}


@pytest.mark.parametrize("number", [2**63, -(2**63) - 1, 10**30])
def test_a_seq_that_no_database_can_hold_is_refused(log, number):
    for event in (
        kernel.ToolResult("x", call=number),
        kernel.ToolStarted(number),
        kernel.ToolCall("f", {}, direct=True, parent=number),
        kernel.Decision(number, True, "project"),
        kernel.Retraction(1, number),
        kernel.Retraction(1, 1, run=number),
        kernel.Summary("x", number),
        Child("sub", "helper", call=number),
        kernel.Erasure(((1, number),)),
        Reply("x", receipt=Receipt(1, recalled=(("chat", number, 0, 1),))),
    ):
        with pytest.raises(kernel.InvalidInput, match="64 bits"):
            log.session("chat").append(UserTurn("hi"), event)
    assert list(log.read()) == []

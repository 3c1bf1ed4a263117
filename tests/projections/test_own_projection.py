import pytest

import kernel
from kernel import Custom
from projections import Projection


def add_up(state, record):
    match record.event:
        case Custom("moved", {"item": item, "count": count}):
            state[item] = state.get(item, 0) + count
            if not state[item]:
                del state[item]


def move(chat, item, count):
    chat.append(Custom("moved", {"item": item, "count": count}))


def test_a_projection_goes_on_from_its_stored_state(log, chat):
    stock = Projection("stock", add_up)
    odd = "nul\0 \ud800 \x01"
    for item, count in ("볼트", 5), ("nut", 2), (odd, 1):
        move(chat, item, count)
    assert stock.read(log) == {"볼트": 5, "nut": 2, odd: 1}
    move(chat, "볼트", -1)
    move(chat, "nut", -2)
    assert stock.get(log, "볼트") == 4
    assert stock.get(log, "nut", "none") == "none"
    assert stock.read(log) == {"볼트": 4, odd: 1}


def test_a_value_that_is_changed_in_place_is_saved(log, chat):
    def collect(state, record):
        state.setdefault("seqs", []).append(record.seq)
        state["keys"] = len(state)

    seqs = Projection("seqs", collect)
    chat.user("one")
    assert seqs.read(log) == {"seqs": [1], "keys": 1}
    chat.user("two")
    assert seqs.read(log) == {"seqs": [1, 2], "keys": 2}


def test_a_new_version_is_rebuilt_and_others_are_left_alone(log, chat):
    move(chat, "nut", 2)
    other = Projection("other", add_up)
    assert other.read(log) == Projection("stock", add_up).read(log) == {"nut": 2}
    changed = Projection("stock", lambda state, record: state.update(seq=record.seq), version=2)
    assert changed.read(log) == {"seq": 1}
    assert other.read(log) == {"nut": 2}


def test_a_fold_that_raises_leaves_nothing_half_done(log, chat):
    move(chat, "nut", 2)
    move(chat, "nut", "three")
    with pytest.raises(TypeError):
        Projection("stock", add_up).read(log)

    def mended(state, record):
        if record.seq == 1:
            add_up(state, record)

    assert Projection("stock", mended).read(log) == {"nut": 2}


@pytest.mark.parametrize("entry", [{1: 1}, {"a": {1}}, {"a": (1,)}, {"a": {1: 1}}, {"a": 1e999}])
def test_state_that_would_not_come_back_is_refused(entry):
    with kernel.open(":memory:") as log:
        log.session().user("hi")
        with pytest.raises(kernel.InvalidInput, match='Projection "bad"'):
            Projection("bad", lambda state, _: state.update(entry)).read(log)

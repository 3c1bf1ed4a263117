import pytest

from kernel.events import Record, tag_of
from kernel.store.codec import NO_TIME


@pytest.fixture
def given():
    """Makes records of events, numbered from 1 as a session would number them."""

    def records(*events):
        found, run = [], 0
        for seq, event in enumerate(events, 1):
            run += tag_of(event) == "user"
            found.append(Record(seq, "s", seq, NO_TIME, event, run))
        return found

    return records

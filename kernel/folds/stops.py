"""What each way for a reply to stop means for its calls, for the loop and for the reports."""

from typing import Literal, NamedTuple


class Stop(NamedTuple):
    """`calls` says which of the reply's calls may run.

    With `goes_on` the model is to be called again although no result is due. `failed` ends the
    run as failed. `fault` is how `kernel failures` words it, if it is listed there.
    """

    calls: Literal["all", "all but the last", "none"] = "all"
    goes_on: bool = False
    failed: bool = False
    fault: str | None = None


_USUAL = Stop()
STOPS = {
    "paused": Stop(goes_on=True),
    "length": Stop("all but the last", fault="the reply reached the token limit"),
    "interrupted": Stop("all but the last", fault="the reply was interrupted"),
    "refusal": Stop(fault="the model refused"),
}


def meaning(stop: str | None) -> Stop:
    return STOPS.get(stop or "", _USUAL)

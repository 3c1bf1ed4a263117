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


# Readers store the commonest reasons under our own words and the rest as they came. Imports and
# adapters translate fewer, so providers' words for the common ones are here too.
_WORDS = {
    Stop(): """
        end tool_calls
        stop end_turn stop_sequence tool_use tool_call function_call completed complete
        eos eos_token
    """,
    Stop("none", goes_on=True): "paused pause_turn compaction steered queued in_progress",
    Stop("all but the last", fault="the reply reached the token limit"): """
        length max_tokens max_output_tokens model_context_window_exceeded model_length continuation
    """,
    Stop("all but the last", fault="the reply was interrupted"): "interrupted",
    Stop("none", fault="the server ended the reply early"): """
        incomplete max_messages reasoning_deadline_exceeded
    """,
    Stop("none", fault="the model refused"): """
        refusal content_filter content_filtered guardrail_intervened
        safety recitation language blocklist prohibited_content spii escalation model_armor
        image_safety image_recitation image_prohibited_content
    """,
    Stop("none", failed=True, fault="the model's output was not valid"): """
        malformed_function_call malformed_response malformed_tool_use malformed_model_output
        unexpected_tool_call too_many_tool_calls schema_enforcement_failed no_image
    """,
    Stop("none", failed=True, fault="the provider did not finish the reply"): """
        failed error cancelled abort timeout server_timeout insufficient_system_resource
        other image_other missing_thought_signature pup_limited_disabled
    """,
    Stop("none", fault="the reply stopped for an unknown reason"): "finish_reason_unspecified",
}
STOPS = {word: stop for stop, words in _WORDS.items() for word in words.split()}


def meaning(stop: str | None) -> Stop:
    """A reason that is not known may have cut a call short, but does not fail the run."""
    return STOPS.get((stop or "end").lower(), STOPS["finish_reason_unspecified"])

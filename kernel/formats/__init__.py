"""Providers' wire formats, to and from events. Nothing here does any I/O."""

from .media import PDF, as_words, mention, mime_of, padded, value_of
from .payloads import Json, as_data, as_text, encodable, kind_of, obj, objs, without_nulls
from .playback import EVENT_STREAM, JSON, body, response
from .providers import FORMATS, detect, parse, render, writer_for
from .settings import PROMPT, reply_continued, tools_of
from .turns import (
    ERASED,
    NO_MESSAGE,
    Answer,
    Call,
    ModelTurn,
    Repair,
    Said,
    Sent,
    Spoken,
    Turn,
    Writer,
)
from .wire import FUNCTION_CALLS, map_text, unseen_text, without_reasoning

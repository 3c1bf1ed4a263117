"""Attachments that LangChain would turn into text, handed to it as content blocks."""

from functools import wraps
from typing import Any

from langchain_core.messages.tool import ToolOutputMixin
from langchain_core.tools.base import TOOL_MESSAGE_BLOCK_TYPES
from langgraph.prebuilt.tool_node import ToolCallRequest

from ...events import Media
from ...formats.media import address, as_words, is_image, is_pdf, padded
from ...formats.payloads import kind_of
from ...formats.returned import text_and_media


def passed_on(request: ToolCallRequest) -> ToolCallRequest:
    """The request with a copy of its tool, whose output is converted before LangChain sees it."""
    tool: Any = request.tool
    func: Any = getattr(tool, "func", None)
    coroutine: Any = getattr(tool, "coroutine", None)

    def converted(output: Any) -> Any:
        if tool.response_format == "content_and_artifact" and isinstance(output, tuple) and output:
            return _content(output[0]), *output[1:]
        return _content(output)

    def call(*args: Any, **kwargs: Any) -> Any:
        return converted(func(*args, **kwargs))

    async def acall(*args: Any, **kwargs: Any) -> Any:
        return converted(await coroutine(*args, **kwargs))

    if not (func or coroutine):
        return request
    update = {
        "func": func and wraps(func)(call),
        "coroutine": coroutine and wraps(coroutine)(acall),
    }
    return request.override(tool=tool.model_copy(update=update))


def _content(output: Any) -> Any:
    items = output if isinstance(output, list | tuple) else [output]
    known = (isinstance(i, str) or kind_of(i) in TOOL_MESSAGE_BLOCK_TYPES for i in items)
    if (items is output and all(known)) or any(isinstance(i, ToolOutputMixin) for i in items):
        return output
    return [_block(part) for part in text_and_media(output)] or output


def _block(part: str | Media) -> dict[str, Any]:
    if isinstance(part, Media) and is_image(part):
        return {"type": "image_url", "image_url": {"url": address(part)}}
    if isinstance(part, Media) and is_pdf(part):
        source = {"base64": padded(part)} if part.data else {"url": part.url}
        name = part.name or "document.pdf"
        return {"type": "file", "mime_type": "application/pdf", "filename": name, **source}
    return {"type": "text", "text": part if isinstance(part, str) else as_words(part)}

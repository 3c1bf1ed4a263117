"""Small invented payloads in each provider's format."""

import copy

PNG = "iVBORw0KGgo+/+/A"
PDF = "JVBERi0xLjQK"

_REQUESTS = {
    "openai": {
        "messages": [
            {"role": "developer", "content": "Count stock."},
            {
                "role": "user",
                "name": "kim",
                "content": [
                    {"type": "text", "text": "How many of these?"},
                    {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PNG}"}},
                    {"type": "text", "text": "$text costs $5"},
                ],
            },
            {
                "role": "assistant",
                "content": None,
                "reasoning_content": "Both shelves matter.",
                "tool_calls": [
                    {
                        "id": "a",
                        "type": "function",
                        "function": {"name": "stock", "arguments": '{ "shelf":"윗단" }'},
                    },
                    {
                        "id": "b",
                        "type": "function",
                        "function": {"name": "stock", "arguments": '{"shelf": "lo'},
                    },
                ],
            },
            {"role": "tool", "tool_call_id": "b", "content": "Error: bad arguments"},
            {"role": "tool", "tool_call_id": "a", "name": "stock", "content": "twelve"},
            {"role": "assistant", "content": "Twelve on top."},
            {"role": "system", "content": "Be brief from now on."},
            {"role": "user", "content": "Thanks"},
        ]
    },
    "openai-responses": {
        "instructions": "Count stock.",
        "input": [
            {
                "role": "user",
                "content": [
                    {"type": "input_text", "text": "How many of these?"},
                    {"type": "input_image", "image_url": f"data:image/png;base64,{PNG}"},
                ],
            },
            {
                "type": "reasoning",
                "id": "rs_1",
                "summary": [{"type": "summary_text", "text": "Both shelves matter."}],
                "encrypted_content": "c2lnbmVk",
            },
            {"type": "web_search_call", "id": "ws_1", "action": {"query": "shelf sizes"}},
            {
                "type": "function_call",
                "id": "fc_1",
                "call_id": "a",
                "name": "stock",
                "arguments": '{"shelf":"윗단"}',
            },
            {"type": "custom_tool_call", "call_id": "b", "name": "sql", "input": "SELECT 1"},
            {"type": "function_call_output", "call_id": "a", "output": "twelve"},
            {"type": "custom_tool_call_output", "call_id": "b", "output": "1"},
            {"type": "shell_call", "id": "sh_1", "call_id": "c", "action": {"commands": ["ls"]}},
            {"type": "shell_call_output", "call_id": "c", "output": [{"stdout": "a.txt"}]},
            {
                "type": "message",
                "id": "msg_1",
                "role": "assistant",
                "phase": "final_answer",
                "content": [{"type": "output_text", "text": "Twelve on top.", "annotations": []}],
            },
            {"role": "developer", "content": "Be brief from now on."},
            {"role": "user", "content": "Thanks"},
        ],
    },
    "anthropic": {
        "system": [
            {"type": "text", "text": "Count stock.", "cache_control": {"type": "ephemeral"}}
        ],
        "messages": [
            {
                "role": "user",
                "content": [
                    {
                        "type": "image",
                        "source": {"type": "base64", "media_type": "image/png", "data": PNG},
                    },
                    {"type": "text", "text": "How many of these?"},
                ],
            },
            {
                "role": "assistant",
                "content": [
                    {
                        "type": "thinking",
                        "thinking": "Both shelves matter.",
                        "signature": "c2lnbmVk",
                    },
                    {
                        "type": "server_tool_use",
                        "id": "srvtoolu_1",
                        "name": "web_search",
                        "input": {"query": "shelf sizes"},
                    },
                    {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []},
                    {"type": "tool_use", "id": "a", "name": "stock", "input": {"shelf": "윗단"}},
                    {"type": "text", "text": "And below:"},
                    {"type": "tool_use", "id": "b", "name": "stock", "input": {"$ref": "$id"}},
                ],
            },
            {
                "role": "user",
                "content": [
                    {"type": "tool_result", "tool_use_id": "b", "content": "no", "is_error": True},
                    {
                        "type": "tool_result",
                        "tool_use_id": "a",
                        "content": [{"type": "text", "text": "twelve"}],
                    },
                    {"type": "text", "text": "Hurry."},
                ],
            },
            {"role": "system", "content": "Be brief from now on."},
            {"role": "assistant", "content": "Twelve on top."},
            {"role": "user", "content": "Thanks"},
        ],
    },
    "gemini": {
        "system_instruction": {"role": "user", "parts": [{"text": "Count stock."}]},
        "contents": [
            {
                "role": "user",
                "parts": [
                    {"text": "How many of these?"},
                    {"inline_data": {"mime_type": "image/png", "data": "iVBORw0KGgo-_-_A"}},
                ],
            },
            {
                "role": "model",
                "parts": [
                    {"text": "Both shelves matter.", "thought": True},
                    {"executableCode": {"language": "PYTHON", "code": "shelf sizes"}},
                    {
                        "functionCall": {"name": "stock", "args": {"shelf": "윗단"}},
                        "thoughtSignature": "c2lnbmVk",
                    },
                    {"function_call": {"name": "stock", "args": {}}},
                ],
            },
            {
                "role": "user",
                "parts": [
                    {"functionResponse": {"name": "stock", "response": {"output": "twelve"}}},
                    {"function_response": {"name": "stock", "response": {"error": "no"}}},
                ],
            },
            {"role": "model", "parts": [{"text": "Twelve "}, {"text": "on top."}]},
            {"role": "user", "parts": [{"text": "Thanks"}]},
        ],
    },
}


def request(format):
    """A conversation that has an image, reasoning, parallel calls and its format's oddities."""
    return copy.deepcopy(_REQUESTS[format])


def turns(body):
    return next(body[key] for key in ("messages", "input", "contents") if key in body)


def response(format, text=None, call=None):
    """A response with text, a call `(name, arguments as JSON, arguments)`, both or neither.

    Each used 100 tokens of input, 60 of them cached, and 30 of output, 20 of them reasoning.
    """
    return _RESPONSES[format](text, call)


def _chat(text, call):
    message = {"role": "assistant", "content": text, "refusal": None, "annotations": []}
    if call:
        function = {"name": call[0], "arguments": call[1]}
        message["tool_calls"] = [{"id": "call_1", "type": "function", "function": function}]
    finish = "tool_calls" if call else "stop"
    return {
        "object": "chat.completion",
        "model": "m",
        "choices": [{"index": 0, "message": message, "finish_reason": finish}],
        "usage": {
            "prompt_tokens": 100,
            "completion_tokens": 30,
            "prompt_tokens_details": {"cached_tokens": 60},
            "completion_tokens_details": {"reasoning_tokens": 20},
        },
    }


def _responses(text, call):
    output = [{"type": "reasoning", "id": "rs_9", "summary": [], "encrypted_content": "++//"}]
    if text:
        content = [{"type": "output_text", "text": text, "annotations": []}]
        output.append({"type": "message", "id": "msg_9", "role": "assistant", "content": content})
    if call:
        ids = {"id": "fc_9", "call_id": "call_1"}
        output.append({"type": "function_call", **ids, "name": call[0], "arguments": call[1]})
    return {
        "object": "response",
        "model": "m",
        "status": "completed",
        "output": output,
        "usage": {
            "input_tokens": 100,
            "output_tokens": 30,
            "input_tokens_details": {"cached_tokens": 60},
            "output_tokens_details": {"reasoning_tokens": 20},
        },
    }


def _anthropic(text, call):
    content = [{"type": "thinking", "thinking": "", "signature": "++//"}]
    if text:
        content.append({"type": "text", "text": text})
    if call:
        content.append({"type": "tool_use", "id": "call_1", "name": call[0], "input": call[2]})
    return {
        "type": "message",
        "role": "assistant",
        "model": "m",
        "content": content,
        "stop_reason": "tool_use" if call else "end_turn",
        "usage": {
            "input_tokens": 40,
            "cache_read_input_tokens": 60,
            "output_tokens": 30,
            "output_tokens_details": {"thinking_tokens": 20},
        },
    }


def _gemini(text, call):
    parts = [{"text": text}] if text else []
    if call:
        parts.append({"functionCall": {"name": call[0], "args": call[2]}})
    if parts:
        parts[-1]["thoughtSignature"] = "++//"
    return {
        "modelVersion": "m",
        "candidates": [{"content": {"role": "model", "parts": parts}, "finishReason": "STOP"}],
        "usageMetadata": {
            "promptTokenCount": 90,
            "toolUsePromptTokenCount": 10,
            "cachedContentTokenCount": 60,
            "candidatesTokenCount": 10,
            "thoughtsTokenCount": 20,
        },
    }


_RESPONSES = dict(zip(_REQUESTS, (_chat, _responses, _anthropic, _gemini), strict=True))

"""A small file of each product."""

import projections
from tests.kernel.files.samples import as_json


def history(log, session):
    return [
        m.get("content") for m in projections.history(log.session(session)).to("openai")["messages"]
    ]


def line(id, parent, kind, message, **more):
    when = f"2026-03-01T09:00:{id:02}Z"
    links = {"uuid": f"u{id}", "parentUuid": parent and f"u{parent}", "sessionId": "s"}
    return {"type": kind, **links, "timestamp": when, "message": {"role": kind, **message}, **more}


def typed(id, parent, content, **more):
    return line(id, parent, "user", {"content": content}, **more)


def block(id, parent, response, content, output=5, **more):
    content = {"type": "text", "text": content} if isinstance(content, str) else content
    usage = {"input_tokens": 10, "cache_read_input_tokens": 90, "output_tokens": output}
    message = {"id": response, "model": "claude", "content": [content], "usage": usage}
    return line(id, parent, "assistant", {**message, "stop_reason": None}, **more)


def use(id, **given):
    return {"type": "tool_use", "id": id, "name": "Agent", "input": given}


def answer(id, text, **more):
    return [{"type": "tool_result", "tool_use_id": id, "content": text, **more}]


CLAUDE_CODE = [
    {"type": "file-history-snapshot", "snapshot": {}},
    typed(1, None, "Count the bins."),
    block(2, 1, "m1", {"type": "thinking", "thinking": "Ask two.", "signature": "c2ln"}, 1),
    block(3, 2, "m1", "Asking.", 1),
    block(4, 3, "m1", use("a", prompt="North"), 1),
    typed(5, 4, answer("a", "Error log: clean")),
    block(6, 5, "m1", use("b", prompt="South"), 30),
    typed(7, 6, answer("b", "locked", is_error=True)),
    block(8, 7, "m2", "Four."),
]
SUB_AGENT = [
    typed(10, None, "South", isSidechain=True, agentId="x"),
    block(11, 10, "m3", "It is locked.", isSidechain=True, agentId="x"),
]


def codex(kind, /, **payload):
    return {"timestamp": "2026-03-01T09:00:00Z", "type": kind, "payload": payload}


def spoke(role, text):
    part = {"type": "output_text" if role == "assistant" else "input_text", "text": text}
    return codex("response_item", type="message", role=role, content=[part])


def turn(text):
    return [spoke("user", text), codex("event_msg", type="user_message", message=text)]


def count(total):
    info = {"total_token_usage": {"n": total}, "last_token_usage": {"input_tokens": 100}}
    return codex("event_msg", type="token_count", info=info)


def ran(id, output):
    return [
        codex("response_item", type="function_call", call_id=id, name="shell", arguments="{}"),
        codex("response_item", type="function_call_output", call_id=id, output=output),
    ]


CODEX = [
    codex("session_meta", id="s", base_instructions={"text": "Be brief."}),
    spoke("user", "<environment_context>here</environment_context>"),
    codex("turn_context", model="gpt"),
    *turn("Build it."),
    count(1),
    *ran("a", as_json({"output": "no rule", "metadata": {"exit_code": 2}})),
    count(1),
    *ran("b", "Exit code: 0\nOutput:\nExit code: 3"),
    count(2),
    codex("response_item", type="reasoning", summary=[{"type": "summary_text", "text": "Hm."}]),
    spoke("assistant", "Built."),
    count(3),
]


def node(parent, at, role, content, **more):
    content = {"content_type": "text", "parts": [content]} if isinstance(content, str) else content
    message = {"author": {"role": role}, "create_time": 1772355600 + at, "content": content}
    return {"parent": parent, "message": {**message, **more}}


CHATGPT = {
    "id": "s",
    "current_node": "f",
    "mapping": {
        "root": {"parent": None, "message": None},
        "a": node("root", 1, "user", "Add them."),
        "x": node("a", 9, "assistant", "Never mind."),
        "t": node(
            "a", 2, "assistant", {"content_type": "thoughts", "thoughts": [{"content": "Hm."}]}
        ),
        "b": node("t", 3, "assistant", {"content_type": "code", "text": "1+1"}, recipient="python"),
        "c": node("b", 4, "tool", {"content_type": "execution_output", "text": "2"}),
        "d": node("c", 5, "tool", "exactly"),
        "f": node("d", 6, "assistant", "Two.", metadata={"model_slug": "gpt"}),
    },
}
CLAUDE_AI = {
    "chat_messages": [
        {
            "sender": "human",
            "text": "Read it.",
            "created_at": "2026-03-01T09:00:00Z",
            "attachments": [{"file_name": "a.txt", "extracted_content": "재고 12"}],
        },
        {
            "sender": "assistant",
            "content": [
                {"type": "tool_use", "name": "repl", "input": {"code": "1"}},
                {"type": "tool_result", "name": "repl", "content": "stuck", "is_error": True},
                {"type": "text", "text": "Twelve."},
            ],
        },
    ],
    "uuid": "s",
}
PYDANTIC_AI = [
    {
        "kind": "request",
        "conversation_id": "s",
        "instructions": "Be brief.",
        "parts": [{"part_kind": "user-prompt", "content": "Count."}],
    },
    {
        "kind": "response",
        "usage": {"request_tokens": 7, "response_tokens": 2},
        "parts": [
            {"part_kind": "tool-call", "tool_name": "n", "args": '{"a": 1}', "tool_call_id": "c"}
        ],
    },
    {
        "kind": "request",
        "instructions": "Be brief.",
        "parts": [
            {"part_kind": "retry-prompt", "tool_name": "n", "tool_call_id": "c", "content": "no"}
        ],
    },
]
BEDROCK = {
    "id": "s",
    "system": [{"text": "Be brief."}, {"cachePoint": {"type": "default"}}],
    "messages": [
        {"role": "user", "content": [{"text": "Count."}]},
        {
            "role": "assistant",
            "content": [{"toolUse": {"toolUseId": "c", "name": "n", "input": {}}}],
        },
        {
            "role": "user",
            "content": [
                {"toolResult": {"toolUseId": "c", "content": [{"json": [1]}], "status": "error"}}
            ],
        },
    ],
}

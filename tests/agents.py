"""A plain agent that plays a transcript, in each of the ways that programs keep a history."""

import kernel
import projections


def _questions_and_answers(past):
    return [
        m for m in past if m["role"] == "user" or not (m.get("tool_calls") or m["role"] == "tool")
    ]


def _last_turns(past, count=2):
    starts = [at for at, message in enumerate(past) if message["role"] == "user"]
    return past[starts[-count] :] if len(starts) > count else past


def _summarised(past):
    kept = _last_turns(past, 1)
    gone = len(past) - len(kept)
    return [{"role": "user", "content": f"Summary of {gone} messages."}] * bool(gone) + kept


def _edited(past):
    return [
        {**m, "content": m["content"][:20] + "…"} if m["content"] else m for m in past[:3]
    ] + past[3:]


def _flat(past, run):
    said = [*_questions_and_answers(_last_turns(past, 3)), run[0]]
    lines = [f"{m['role'].title()}: {m['content']}" for m in said]
    return [
        {"role": "user", "content": "\n".join(["The chat so far:", *lines, "Assistant:"])},
        *run[1:],
    ]


STYLES = {
    "growing": lambda past, run: past + run,
    "window": lambda past, run: _last_turns(past) + run,
    "answers": lambda past, run: _questions_and_answers(past) + run,
    "summary": lambda past, run: _summarised(past) + run,
    "edited": lambda past, run: _edited(past) + run,
    "clock": lambda past, run: past + run,
    "stateless": lambda past, run: run,
    "flat": _flat,
}


def play(provider, client, messages, style):
    """Ask for each assistant message, and once more if the transcript ends on something else."""
    prompt = [m for m in messages if m["role"] == "system"] or [
        {"role": "system", "content": "Help."}
    ]
    past, run = [], []
    messages = [m for m in messages if m["role"] != "system"]
    if messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": "Goodbye."})
    for at, message in enumerate(messages):
        if message["role"] == "user":
            past, run = past + run, []
        elif message["role"] == "assistant":
            provider.will(message)
            now = f"\nIt is 10:{at:02}." * (style == "clock")
            system = {"role": "system", "content": prompt[0]["content"] + now}
            body = {"model": "m", "messages": [system, *STYLES[style](past, run)]}
            # `post` skips the SDK's slow check of each message against its types.
            answer = client.post("/chat/completions", body=body, cast_to=object)
            message = {"refusal": None, **answer["choices"][0]["message"]}
        run.append(message)


def of(chat, kind):
    return [record for record in chat.events() if isinstance(record.event, kind)]


def explained(chat, format="openai"):
    """Each request that got a reply, as `explain` gives it."""
    contexts = [projections.explain(chat, reply.seq) for reply in of(chat, kernel.Reply)]
    assert all(context.exact for context in contexts)
    return [context.settings | context.to(format) for context in contexts]

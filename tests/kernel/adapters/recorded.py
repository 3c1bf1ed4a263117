"""What a framework's run has left in a session."""

import kernel
from kernel.log import stream_of


def events(chat, kind):
    return [record.event for record in chat.events() if isinstance(record.event, kind)]


def status(chat):
    return stream_of(chat).now().state.status


def long_past(chat):
    for n in range(60):
        chat.append(kernel.UserTurn(f"Question {n} " * 20), kernel.Reply("Answer " * 40))

"""Whether a request is the next step of a conversation, or a side call such as a title."""

import re
from typing import Any

from ..events import UserTurn
from ..folds.requests import seq_of
from .matching import Match

_WORD = re.compile(r"[^\W\d]+")
_ALIKE = 0.6


def continues(match: Match) -> bool:
    """Whether it repeats part of the session, and takes that further."""
    held, settings = _settings(match), match.reading.settings
    if match.follows:
        return True
    if not match.shared:
        return bool(
            settings.get("conversation") and held.get("conversation") == settings["conversation"]
        )
    asked = match.flats.get(-1 if match.question is None else match.question)
    if asked and asked.quoted and match.begins_a_run:
        return bool(match.asked) and same_prompt(match)
    # Only the conversation itself answers its calls, or keeps the replies that it was given.
    if not held or not match.view.state.replied or match.new - {match.question}:
        return True
    if held.get("tools") and not settings.get("tools"):
        return False
    return same_prompt(match) or (match.anchored and match.begins_a_run and settings == held)


def follows_on(match: Match) -> bool:
    """Whether a request that repeats nothing is still the session's next turn."""
    index, state = match.index, match.view.state
    if not (index.items and index.hashes):  # It is new, or all of it is erased.
        return True
    if not same_agent(match) or (state.unanswered and not match.reading.opening):
        return False
    if match.reading.opening or match.reading.settings.get("tools") or match.asked:
        return True
    # With no prompt to tell by, a lone message is a side call where the history used to be sent.
    sent = {seq_of(item) for item in index.items}
    lone = len(match.events) == 1
    return not (mentions(match) or (lone and not sent.isdisjoint(index.by_tag["reply"])))


def is_about(match: Match) -> bool:
    """Whether a request that does not continue the session is a side call of it."""
    if match.reading.opening and same_agent(match):
        return False
    waiting = match.view.state.unanswered and not same_agent(match)
    return bool(waiting or mentions(match) or (match.shared and match.question not in match.twins))


def same_agent(match: Match) -> bool:
    held, settings = _settings(match), match.reading.settings
    same_model = match.reading.opening or held.get("model") == settings.get("model")
    # The request that brought the results of a tool may have left the tools out.
    same_tools = ("tools" in held) == ("tools" in settings) or (
        "tools" in settings and match.index.last("tool_call")
    )
    return bool(same_model and same_tools) and same_prompt(match)


def same_prompt(match: Match) -> bool:
    """Whether most words of the shorter prompt are in the other. Times and numbers may change."""
    held, opening = match.view.instructions(), match.reading.opening
    if not (held and opening):
        return not (held or opening)
    if (text := getattr(held.event, "text", "")) == opening.text:
        return True
    old, new = set(_WORD.findall(text)), set(_WORD.findall(opening.text))
    return len(old & new) >= _ALIKE * min(len(old), len(new))


def mentions(match: Match) -> bool:
    """Whether its one message is about the session's last turn, which it quotes.

    Under another system prompt, the quotation may be all of it.
    """
    if len(match.events) != 1 or not isinstance(asked := match.events[0], UserTurn):
        return False
    texts = (getattr(record.event, "text", "") for record in match.view.current_run())
    return not match.asked and any(
        not same_prompt(match) if text == asked.text else len(text) > 3 and text in asked.text
        for text in filter(None, texts)
    )


def _settings(match: Match) -> dict[str, Any]:
    latest = match.view.latest("settings")
    return getattr(latest.event, "data", {}) if latest else {}

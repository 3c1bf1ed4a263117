"""From the text of an error to its pattern, so that one cause is one row."""

import re
from itertools import chain

from kernel.error_rule import EXIT_LINE, PRINTED_KEYS, structured
from kernel.events import ToolResult
from kernel.formats import obj
from kernel.redaction import mask

_READ = 8000  # far more than is kept, so that a secret is masked before it can be cut in two
_KEPT = 200
_TRACEBACK = "Traceback (most recent call last)"

# The edges are ASCII because Korean joins its particles to a value: 4471은.
_VALUE = re.compile(
    r"""
      (?P<url>   (?<![A-Za-z0-9+])[A-Za-z][A-Za-z0-9+]*://[^\s"'<>]*[^\s"'<>.,;:)] )
    | (?P<value> (?<![A-Za-z0-9])
                 (?: '[^']*'(?![A-Za-z0-9]) | "(?:[^"\\]|\\.)*" | `[^`]*`
                   | “[^”]*” | ‘[^’]*’ | 「[^」]*」 ) )
    | (?P<email> (?<![\w.+-])[\w.+-]+@[A-Za-z0-9-]+(?:\.[A-Za-z0-9-]+)+ )
    | (?P<path>  (?<![\w/\\.~-])
                 (?: (?:[A-Za-z]:|~|\.{1,2})?[/\\]+[\w.~%+@-][\w.~%+@/\\-]*(?<!\.)
                   | [\w.-]+(?:[/\\][\w.-]+){2,}(?<!\.)
                   | (?:[\w.-]+[/\\])?[\w.-]+\.(?:
                        txt|md|jsonl?|csv|tsv|ya?ml|toml|ini|xml|html?|pdf|docx?|xlsx?|pptx?|hwp
                       |png|jpe?g|gif|zip|log|db|py|js|ts|sh)(?![A-Za-z0-9]) ) )
    | (?P<n>     (?<![A-Za-z0-9_])-?\d+(?:[.,:]\d+)*
                 (?=(?:ms|s|m|h|[kKMG]i?B)?(?![A-Za-z0-9_]|[-.,:]\d|-[A-Za-z])) )
    | (?P<id>    (?<![A-Za-z0-9_])(?<![A-Za-z0-9_]-)
                 (?![A-Za-z0-9]*(?:Error|Exception)\b)(?=[A-Za-z_-]*\d)
                 [A-Za-z0-9_]+(?:-[A-Za-z0-9_]+|[.:+]\d[A-Za-z0-9_]*)* )
    """,
    re.VERBOSE,
)
# A booking code may happen to have no digit. Only the word before tells it from a word like DNS.
_CODE = re.compile(
    r"\b((?i:id|sku|order|reservation|booking|ticket|invoice|account)[ :=#]+)[A-Z]{4,}(?![A-Za-z])"
)
_LIST = re.compile(r"(<[a-z]+>)(?:, ?<[a-z]+>)+")
_COMPLAINT = re.compile(r"error|fail|fatal|exception|오류|에러|실패", re.IGNORECASE)
_PLACEHOLDER = re.compile(r"<(?:url|value|email|path|n|id)>")


def result_message(result: ToolResult) -> str:
    """The line that says why a tool failed, with secrets masked."""
    return message(_error_field(result) or result.text, result.error_type)


def message(text: str, error_type: str | None = None) -> str:
    """The line of `text` that says what went wrong, with secrets masked."""
    if _TRACEBACK in text:
        frames = text.rpartition(_TRACEBACK)[2].splitlines()[1:]
        text = next((line for line in frames if line[:1].strip()), text)
    lines = [line for line in mask(text[:_READ]).splitlines() if line.strip()] or [""]
    # A line such as "Error:" only announces the next one.
    announces = lines[0].rstrip().endswith((":", "{", "[")) or len(lines[0].split()) == 1
    line = " ".join(" ".join(lines[: 2 if announces else 1]).split())
    if error_type and error_type.rpartition(".")[2] not in line:
        line = f"{error_type}: {line}" if line else error_type
    return _clipped(line) or "(no message)"


def excerpt(text: str) -> str:
    """The start of `text` on one line, with secrets masked."""
    return _clipped(" ".join(mask(text[:_READ]).split()))


def pattern(line: str) -> str:
    """`line` with its ids, numbers, paths and quoted values replaced by placeholders."""
    line = _VALUE.sub(lambda found: f"<{found.lastgroup}>", line)
    return _LIST.sub(r"\1", _CODE.sub(r"\1<id>", line))


def shape(pattern: str) -> str:
    """What patterns of one cause share: an id may be all digits one time and not the next."""
    return _PLACEHOLDER.sub("<>", pattern)


def _clipped(line: str) -> str:
    return line[: _KEPT - 1] + "…" if len(line) > _KEPT else line


def _error_field(result: ToolResult) -> str | None:
    """The message inside a JSON error or a command's output, where the first line is not it."""
    value = result.output if result.error is None else result.error
    if isinstance(value, str) and (value := structured(value)) is None:
        lines = result.text.strip().splitlines() or [""]
        ran = any(map(EXIT_LINE.match, lines[:3] + lines[-1:])) and not _COMPLAINT.match(lines[0])
        return _complaint(result.text) if ran else None
    entries = value if isinstance(value, list) else [value]
    return next(filter(None, (_message_in(e) or _printed(e) for e in entries)), None)


def _printed(value: object) -> str | None:
    """What a command printed about its failure, or the text of an MCP result."""
    if not isinstance(value, dict):
        return None
    if isinstance(blocks := value.get("content"), list):
        return next((b["text"] for b in blocks if isinstance(obj(b).get("text"), str)), None)
    texts = (value[key] for key in PRINTED_KEYS if isinstance(value.get(key), str))
    return next(filter(None, map(_complaint, texts)), None)


def _complaint(printed: str) -> str | None:
    """The last line that speaks of an error, or else the last line."""
    # Masked first, since a secret may span lines.
    lines = [line for line in mask(printed).splitlines() if line.strip()]
    lines = [line for line in lines if not (EXIT_LINE.match(line) or line.endswith(":"))][::-1]
    return next(chain(filter(_COMPLAINT.search, lines), lines), None)


def _message_in(value: object) -> str | None:
    if not isinstance(value, dict):
        return None
    parts = []
    for key in ("error", "message", "msg", "detail", "reason"):
        inner = value.get(key)
        if isinstance(inner, list) and inner:
            inner = inner[0]
        parts.append(inner if isinstance(inner, str) else _message_in(inner))
    if any(parts):
        return ": ".join(part for part in parts if part)
    named = (value.get(key) for key in ("code", "type", "status"))
    return next((name for name in named if isinstance(name, str)), None)

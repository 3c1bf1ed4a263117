"""Whether a tool's output, which came with no error flag, plainly is an error."""

import json
import re
from typing import Any

EXIT_KEYS = ("exit_code", "exitCode", "exit_status", "returncode", "return_code")
# Where a command's result holds what it printed.
PRINTED_KEYS = ("stderr", "stdout", "output", "aggregated_output")
EXIT_LINE = re.compile(
    r"\W*(?:(?:the )?(?:command|process|script) (?:\w+ ){0,2})?"
    r"(?:exit(?:ed)?(?: with)?(?: exit)?[ _]?(?:code|status)|return[ _]?code|종료 ?코드)"
    r"[ :=>]+(-?\d{1,10})(?:\W*$|</\w+>|[:.,;)\]] )",
    re.IGNORECASE,
)

COLOUR = re.compile(r"\x1b\[[\d;]*[mK]")

_PROCESS = "CompletedProcess(args="
_RETRY_PROMPT = "\n\nFix the errors and try again."  # Pydantic AI's.
_OPENING = re.compile(
    r"[\s❌]*(?:(?:Error|ERROR)(?![\w-])(?!(?: count)?: 0\s*$)"
    r"|(?:error|fatal|FATAL|Exception)\s*:|Traceback\b"
    r"|[\w.]*[a-zA-Z](?:Error|Exception):|\[(?i:error|fatal|오류|에러|错误|錯誤|エラー)\]"
    # The fixed words of the Agents SDK and of LangChain's retries.
    r"|An error occurred while (?:running the tool|parsing tool arguments)"
    r"|Tool '[^']+' failed after \d+ attempts? with "
    r"|(?:오류|에러)가 발생(?:했|하였)|エラーが発生しました"
    # "오류: 0건" and "오류: 없음" count the errors, and find none. "오류: 0으로 나눔" is one.
    r"|(?:(?:오류|에러)(?: ?발생)?|실패|(?:发生|發生)?(?:错误|錯誤)|失败|失敗|エラー)\s*[:：]"
    r"(?!\s*(?:0(?:[건개회件个個次]|(?![\w.]))|없음|없습니다|なし|ありません|[无無](?!\w))))"
)
# Only text with such a key is worth parsing. The words are far quicker to look for than the keys.
_KEY_WORDS = ("rror", "success", "exit", "return")
_TELLING_KEY = re.compile(rf"""(?:error|isError|success|{"|".join(EXIT_KEYS)})["'=]""")
_ERROR_STATUS = re.compile(r"""status["']\s*:\s*["']?[eE]""")
# What a shell tool writes around a command's own output.
_LABEL = re.compile(
    r"\W*(?:(?:wall time|duration|command|chunk id|original token count):.*"
    r"|(?:(?:output|stdout|stderr|no output|empty)\W*)*)",
    re.IGNORECASE,
)


def plainly_an_error(output: object) -> bool:
    if isinstance(output, str):
        output = COLOUR.sub("", output) if "\x1b" in output else output
        if _OPENING.match(output) or output.endswith(_RETRY_PROMPT):
            return True
        if not output.lstrip().startswith(("{", "[{", _PROCESS)):
            return _exited_badly(output)
        has_key = any(word in output for word in _KEY_WORDS) and _TELLING_KEY.search(output)
        output = (has_key or _ERROR_STATUS.search(output)) and structured(output)
    if isinstance(output, list):  # OpenAI's shell tool gives an entry for each command.
        return any(_command_failed(e) for e in output if isinstance(e, dict) and "outcome" in e)
    return isinstance(output, dict) and (_says_so(output) or _command_failed(output))


def structured(text: str) -> Any:
    """The object or list that `text` spells as JSON, or as `str` does a dict or a process."""
    if not text.lstrip().startswith(("{", "[", _PROCESS)):
        return None
    try:
        return _from_python(text) if text.startswith(("{'", _PROCESS)) else json.loads(text)
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return None


def _from_python(text: str) -> Any:
    import ast

    node = ast.parse(text, mode="eval").body
    if not isinstance(node, ast.Call):
        return ast.literal_eval(node)
    # What `subprocess.run` returns. Its command may hold a `Path`, which is no literal.
    fields = {given.arg: ast.literal_eval(given.value) for given in node.keywords[1:]}
    return {k: v.decode(errors="replace") if type(v) is bytes else v for k, v in fields.items()}


def _says_so(output: dict[str, Any]) -> bool:
    return (
        bool(output.get("error"))
        or any(output.get(key) is True for key in ("isError", "is_error"))
        or output.get("success") is False
        or output.get("status") in ("error", "Error", "ERROR")
    )


def _command_failed(output: dict[str, Any]) -> bool:
    places = [p for p in (output, output.get("metadata"), output.get("outcome")) if type(p) is dict]
    code = next((p[key] for p in places for key in EXIT_KEYS if type(p.get(key)) is int), 0)
    # A silent 1 is how grep, diff and test say "no".
    return code != 0 and (code != 1 or any(str(output.get(k) or "").strip() for k in PRINTED_KEYS))


def _exited_badly(text: str) -> bool:
    """By a line of its own among the first three, or the last. Any other may be a quotation."""
    edges = [*text[:400].splitlines()[:3], *text[-200:].strip().splitlines()[-1:]]
    found = next(filter(None, map(EXIT_LINE.match, edges)), None)
    if found is None or int(found[1]) == 0:
        return False
    printed = text.replace(found[0], "", 1).splitlines()
    return int(found[1]) != 1 or not all(map(_LABEL.fullmatch, printed))

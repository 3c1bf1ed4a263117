import json

import pytest
from markdown_it import MarkdownIt

import projections
from kernel import InvalidInput, import_files
from kernel.formats import FORMATS
from tests.kernel.files.samples import STOCK, call, result, said
from tests.kernel.upkeep.samples import is_private


def test_history_is_the_text_that_was_said_with_korean_unescaped(chat):
    chat.record(STOCK)
    text = projections.export(chat)
    assert json.loads(text) == [STOCK[0], STOCK[1], STOCK[4]]
    assert "똠얌" in text


@pytest.mark.parametrize("format", FORMATS)
def test_a_providers_file_imports_as_the_same_conversation(chat, tmp_path, format):
    chat.record(STOCK)
    projections.export(chat, format, file=tmp_path / "new" / "copy.json")
    import_files(chat.log, tmp_path / "new" / "copy.json")
    copy = chat.log.session("copy")
    assert projections.history(copy).to(format) == projections.history(chat).to(format)


def test_any_text_survives_a_file_that_is_private(chat, tmp_path):
    text = "caf\udce9\0\u2028\x9b"
    chat.user(text)
    projections.export(chat, file=tmp_path / "a.json")
    assert json.loads((tmp_path / "a.json").read_text("ascii")) == [said("user", text)]
    assert is_private(tmp_path / "a.json")


def test_markdown_shows_turns_calls_and_results(chat):
    chat.record(
        [said("user", "재고?"), call("c"), result("c", "Error: x"), said("assistant", "*No*")]
    )
    assert projections.export(chat, "markdown").split("\n\n") == [
        "# `chat`",
        "## User",
        "재고?",
        "## Assistant",
        "**Call** `stock`",
        '```\n{"item": 4471}\n```',
        "**Error** of `stock`",
        "```\nError: x\n```",
        "*No*\n",
    ]


@pytest.mark.parametrize(
    "text",
    [
        "<script>alert(1)</script> <!-- \x1b[2J",
        "![x](pixel.png) [a]\n\n[a]: page.html",
        "```\n<img src=x>\n````\n<img src=x>",
        "````\n~~~\n## User\n\nUser\n---",
        "```html\n<img src=x>\n```\n`<img src=x>`",
    ],
)
def test_no_stored_text_takes_effect_in_markdown(chat, text):
    chat.record([said("user", text), call("c", text), result("c", text), said("assistant", text)])
    page = MarkdownIt().render(projections.export(chat, "markdown"))
    assert not [mark for mark in ("<script", "<img", "<a ", "<!--", "\x1b") if mark in page]
    assert page.count("<h2>") == 2


def test_an_unknown_format_is_refused(chat):
    with pytest.raises(InvalidInput, match="history, markdown, openai"):
        projections.export(chat, "csv")

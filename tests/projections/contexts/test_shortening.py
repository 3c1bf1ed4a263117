"""What survives when results and pictures have to make room, and reading the rest."""

import json
from subprocess import CompletedProcess

import pytest

import projections
from kernel import Media, Reply, ToolCall, ToolResult, UserTurn
from kernel.formats import FORMATS
from projections import context, explain, result_tools
from projections.contexts.summary import is_standing_rule
from projections.contexts.tokens import estimate
from tests.pictures import pdf, png

OK = [f"spec/error_page_{n}.js ... ok" for n in range(400)]
LINES = [*OK[:200], "src/tax.c:9: error: rate is undeclared", *OK[200:], "Stopped after 31s"]
LOG = "\n".join(LINES)


def ran(chat, output, **more):
    result = ToolResult(output, name="build", **more)
    return chat.append(UserTurn("Build."), Reply(""), ToolCall("build", {}), result)[-1].seq


def answered(chat, **options):
    made = context(chat, **options)
    (reply,) = chat.record({"role": "assistant", "content": "Seen."}, context=made)
    again = explain(chat, reply.seq)
    assert again.exact and all(again.to(format) == made.to(format) for format in FORMATS)
    assert made.tokens <= options["budget"]
    return made


@pytest.mark.parametrize(
    "output",
    [
        f"Exit code: 42\n{LOG}",
        f"{LOG}\nexit status 42",
        {"stdout": LOG, "stderr": "", "exit_code": 42},
        {"lines": LINES, "metadata": {"exit_code": 42}},
        {"content": [{"type": "text", "text": json.dumps({"out": LOG, "returncode": 42})}]},
        str(CompletedProcess(["make"], 42, LOG.encode(), b"")),
        f"Exit code: 42\n{LOG}".replace("error:", "\x1b[31merror\x1b[0m:"),
    ],
    ids=range(7),
)
def test_a_log_keeps_its_error_its_end_and_its_exit_code_when_new_and_when_old(talk, output):
    ran(talk, output)
    new = answered(talk, budget=1500)
    ran(talk, "word " * 300)
    for made in new, answered(talk, budget=1500):
        text = next(r.event.text for r in made if isinstance(r.event, ToolResult))
        assert "[shortened from" in text and "read_result" not in text
        assert "rate is undeclared" in text and "Stopped after 31s" in text
        assert any(f"{before}42" in text for before in ("code: ", "status ", "code="))


def test_one_error_said_many_times_does_not_crowd_out_another(talk):
    noise = [f"ERROR retry {n} timed out" for n in range(500)]
    ran(talk, "\n".join([*noise, "KeyError: 'tax'", *noise]))
    assert "KeyError: 'tax'" in answered(talk, budget=400).transcript()


def test_the_mark_names_the_tool_only_for_a_program_that_has_it(talk):
    seq = ran(talk, LOG)
    assert "read_result" not in context(talk, budget=900).transcript()
    assert f"read_result(seq={seq})" in answered(talk, budget=900, read_result=True).transcript()


def test_the_model_reads_the_lines_that_match(chat):
    seq = ran(chat, {"stdout": LOG})
    chat.append(Reply(""), ToolCall("read_result", {"seq": seq, "match": "UNDECLARED|stopped"}))
    chat.run_tools([*result_tools(chat)])
    assert list(chat.events())[-1].event.text.splitlines()[1:] == [
        "202: src/tax.c:9: error: rate is undeclared",
        '403: Stopped after 31s"',
        "[no more lines]",
    ]


@pytest.mark.parametrize("text", [LOG, "가나다" * 3000], ids=["lines", "one line"])
def test_stretches_are_bounded_and_add_up_to_the_whole(talk, text):
    seq, (read,) = ran(talk, text), result_tools(talk)
    start, got = "1", ""
    while start.isdigit():
        page = read(seq, int(start))
        assert estimate(page) < 1600
        _, *lines, footer = page.splitlines()
        got += "".join(line.partition(": ")[2] for line in lines)
        start = footer[:-1].partition("=")[2]
    assert got == text.replace("\n", "")
    assert text[-9:] in read(seq, -1)


def test_only_results_in_the_sessions_history_can_be_read(memory, talk):
    first, erased, undone = (ran(talk, word) for word in ("one", "two", "three"))
    fork = talk.fork(first)
    talk.undo()
    memory.erase(session=talk.id, seq=erased)
    recalled = talk.append(ToolCall("read_memory", {}), ToolResult("x", name="read_memory"))[1].seq
    (read,), (in_fork,), (elsewhere,) = map(result_tools, [talk, fork, memory.session("other")])
    assert "1: one" in read(first) and "1: one" in in_fork(first)
    refused = [*map(read, [erased, undone, recalled, 1, 0, -1, 10**30]), elsewhere(first)]
    assert all(text.startswith("Error: no tool result") for text in refused)


def test_the_schema_asks_only_for_the_seq(talk):
    (schema,) = result_tools(talk).schemas("anthropic")
    assert schema["input_schema"]["required"] == ["seq"]
    assert schema["input_schema"]["properties"]["seq"]["type"] == "integer"


@pytest.mark.parametrize("count", [None, lambda text: len(text.split())])
def test_old_pictures_go_before_any_text(talk, count):
    page = "The basket holds a kettle and a lamp. " * 12
    talk.append(UserTurn("Like this one.", media=(png(1000, 900),)), Reply("I see."))
    for _ in range(6):
        ran(talk, page, media=(png(1000, 900),))
        made = answered(talk, budget=5000, count=count)
    text = made.transcript()
    assert text.count(page) == 6 and "Like this one.\n[1 old picture(s) left out]" in text
    assert text.endswith("[image]")
    assert {part.why for part in made.parts if part.fate != "kept"} == {"old picture"}


def test_the_picture_of_the_current_user_turn_stays(talk):
    talk.append(turn := UserTurn("Find this.", media=(png(1000, 900),)))
    for _ in range(5):
        shot = ToolResult("", name="look", media=(png(1000, 900),))
        talk.append(Reply(""), ToolCall("look", {}), shot)
    assert turn in [record.event for record in answered(talk, budget=5000)]


@pytest.mark.parametrize(
    ("media", "tokens"),
    [
        (png(30, 25), 301),
        (png(1500, 1000), 2300),
        (png(8000, 6000), 4784),
        (Media("image", "image/png", "broken!"), 1600),
        (pdf(12), 30_000),
        (pdf(12, packed=True), 30_000),
    ],
)
def test_images_are_counted_by_size_and_pdfs_by_the_page(memory, media, tokens):
    one, other = memory.session("a"), memory.session("b")
    one.append(UserTurn("See.", media=(media,)))
    other.user("See.")
    assert context(one).tokens - context(other).tokens == tokens


@pytest.mark.parametrize(
    ("sentence", "is_rule"),
    [
        ("Never email the supplier.", True),
        ("From now on, quote prices in won.", True),
        ("Please don't touch the billing code.", True),
        ("You must always ask first.", True),
        ("답은 항상 존댓말로 해 줘.", True),
        ("운영 DB는 건드리지 마세요.", True),
        ("**Never** delete a file.", True),
        ("이모지 쓰지마ㅠㅠ", True),
        ("영어는 쓰지 말것", True),
        ("I never got the parcel.", False),
        ("Never mind that.", False),
        ("Don't worry about it.", False),
        ("Do you always round up?", False),
        ("페이지 마지막 줄을 고쳐 줘.", False),
    ],
)
def test_what_a_standing_rule_is(sentence, is_rule):
    assert is_standing_rule(sentence) is is_rule


def test_standing_rules_outlast_many_summaries(talk):
    rules = {3: "From now on, quote every price in won and with tax.", 9: "운영 DB는 건드리지 마."}
    words = [f"{a}{b}" for a in ("tea", "soup", "milk", "rice") for b in ("pot", "bowl", "spoon")]
    for turn in range(110):
        wish = f"Please order my {words[turn % 11]} and cancel the {words[turn // 11]}."
        talk.append(UserTurn(rules.get(turn, wish)), Reply(f"That is order B-{7000 + turn}."))
        projections.compact(talk, over=700, keep=50)
    assert all(rule in context(talk).transcript() for rule in rules.values())


@pytest.mark.parametrize(
    ("answer", "stored"),
    [
        ("Error: overloaded", False),
        ('{"error": {"type": "rate_limit"}}', False),
        ("An error occurred while calling the model.", False),
        ("I'm sorry, but I can't help with that.", False),
        ("요약 생성에 실패했습니다.", False),
        ("Internal Server Error", False),
        ("<html><body>502 Bad Gateway</body></html>", False),
        ("죄송합니다. 요약할 수 없습니다.", False),
        ("Kim reported an error in the stock figures.", True),
    ],
)
def test_an_error_from_the_summariser_is_not_a_summary(talk, answer, stored):
    talk.append(*[UserTurn("How many kettles are left?"), Reply("Twelve.")] * 30)
    assert bool(projections.compact(talk, over=300, summarize=lambda _: answer)) is stored

import json
import re
import shlex
import socket
import sys

import openai
import pytest

import kernel
import projections
from kernel import Failure, Media, Reply, ToolCall, ToolResult, ToolStarted, Usage, UserTurn
from kernel.events import Request
from kernel.log import journal_of
from tests.pictures import png
from tests.projections.reports.stories import anything, used
from tests.projections.viewer.serving import answer, viewing, words
from tests.provider import Provider

KEY = "sk-proj-" + "a1B2c3D4" * 5
LISTS = ["/", "/runs", "/failures", "/compare", "/usage"]


def seqs(page):
    return [int(seq) for seq in re.findall(r'<li id="e(\d+)"', page)]


def test_every_page_opens_on_any_history_and_nothing_is_written(target):
    with kernel.open(target) as log:
        *_, chats = anything(log, seed=3, steps=40)
        chat = log.session("last")
        chat.append(UserTurn("a needle"), *used("find", "Error: gone"), Reply("", model="m"))
        reply = answer(chat, "hello")
        before = log.verify().digest
        with viewing(target, "last", "--tz", "Asia/Seoul") as viewer:
            assert "times in Asia/Seoul" in viewer.ask(viewer.url).body.decode()
            for path in LISTS:
                viewer.get(path)
            for each in chats:
                if held := [record.seq for record in each.events()]:
                    assert sorted(seqs(viewer.get("/session", id=each.id)))[-1] == held[-1]
            assert "a needle" in viewer.words("/", q="needle")
            assert "Exactly what was sent" in viewer.words("/saw", id="last", event=reply)
            found = viewer.words("/runs", kind="tool_error", tool="find", pattern="Error: gone")
            assert "1 run with" in found
            assert "a needle" in viewer.words("/session", id="last", run=1)
        assert log.verify().digest == before


def test_it_wants_its_token_and_its_own_host(shared, viewer):
    shared.session("guarded").user("private words")
    for path in [*LISTS, "/session", "/saw", "/event", "/picture", "/viewer.js"]:
        for token in ("", "wrong", "é"):
            assert "private" not in viewer.get(path, 403, id="guarded", event=1, token=token)
    assert viewer.ask("/").status == 403
    assert viewer.ask(viewer.url, Host="example.invalid").status == 400
    assert viewer.ask(viewer.url, "POST").status == 405
    assert viewer.host.startswith("127.0.0.1:")
    policy = viewer.ask(viewer.url).headers["Content-Security-Policy"]
    assert policy.startswith("default-src 'none'") and "unsafe" not in policy


@pytest.mark.parametrize(
    ("path", "query", "status", "said"),
    [
        ("/session", {"id": "nobody"}, 404, 'no session "nobody"'),
        ("/session", {"id": "one", "event": 9}, 404, "has events 1 to 1"),
        ("/session", {"id": "one", "run": 2}, 404, "has no run 2"),
        ("/session", {"id": "one", "event": "-1"}, 400, "whole number"),
        ("/saw", {"id": "one", "event": 1}, 200, "is not a reply"),
        ("/runs", {"since": "soon"}, 400, "is not a time"),
        ("/", {"tag": "prompt"}, 400, "NAME=VALUE"),
        ("/usage", {"by": "moon"}, 400, "by must be"),
        ("/", {"q": "\0", "path": "x"}, 200, "Nothing matches"),
    ],
)
def test_a_bad_address_says_what_is_wrong(shared, viewer, path, query, status, said):
    shared.session("one").append(UserTurn("hi"), key="once")
    assert said in viewer.words(path, status, **query)


def test_a_taken_port_and_a_missing_extra_are_named(path, cli, monkeypatch):
    kernel.open(path).close()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        printed = cli("view", "--no-open", "--port", taken.getsockname()[1], "--log", path)
    assert (printed.code, "leave out --port" in printed.err) == (1, True)
    monkeypatch.delitem(sys.modules, "projections.viewer.server")
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert "[view]" in cli("view", "--no-open", "--log", path).err


def test_a_long_session_is_read_a_page_at_a_time(shared, viewer):
    chat = shared.session("long")
    chat.append(*(e for n in range(1, 41) for e in (UserTurn(f"question {n}."), Reply("yes"))))
    chat.undo()
    chat.append(UserTurn("many steps"), *(Reply("on", stop="paused") for _ in range(600)))
    page = viewer.get("/session", id="long")
    shown = seqs(page)
    assert len(shown) == 500
    while "Earlier runs" in page:
        page = viewer.follow(page, "Earlier runs")
        shown = seqs(page) + shown
    assert shown == list(range(1, 683))
    page = viewer.get("/session", id="long", run=20)
    assert "question 20." in page and "question 10." not in page and "question 35." not in page
    assert "question 35." in viewer.follow(page, "Later runs")
    assert re.search(r'id="e82"[^>]*target', viewer.get("/session", id="long", run=41))


@pytest.mark.parametrize("id", ["it's open", "-dashed"])
def test_the_command_beside_an_open_call_settles_it(shared, viewer, cli, id):
    chat = shared.session(id)
    chat.append(UserTurn("pay"), ToolCall("pay", {}), ToolStarted(2, "key-7"), ToolCall("mail", {}))
    chat.append(kernel.Decision(4, None))
    chat.append(*(UserTurn("later") for _ in range(20)))
    page = viewer.get("/session", id=chat.id, event=1)
    assert "may have run" in page and "key-7" in page and "Waiting for approval" in page
    for command in re.findall(r"<code>kernel (settle[^<]*(?:--output|--deny)[^<]*)", page):
        assert cli(*shlex.split(words(command))).code == 0
    assert chat.pending() == []
    assert "kernel settle" not in viewer.get("/session", id=chat.id, event=1)


def test_undo_fork_and_erasure_are_drawn_where_they_happened(shared, viewer):
    chat = shared.session("branching")
    chat.append(UserTurn("my address"), Reply("noted"), UserTurn("oops"))
    chat.undo()
    chat.fork(2, "twig")
    assert "my address" in viewer.get("/")
    shared.erase(session="branching", seq=1)
    page = viewer.get("/session", id="branching")
    order = "erased.*noted.*twig branches off.*Run 2 undone.*took back event 3.*erasure event 1"
    assert re.search(order, words(page))
    assert "my address" not in page + viewer.get("/")
    assert "of branching, after event 2" in viewer.follow(page, "twig")


def test_a_request_shows_what_was_cut_and_what_changed(shared, viewer):
    chat = shared.session("cache")
    chat.append(UserTurn("look"), *used("find", "lorem ipsum " * 400))
    first = answer(chat, "found")
    chat.user("and?")
    second = answer(chat, "that is all")
    chat.user("sure?")
    third = answer(chat, "yes", budget=500, model="other")
    assert "No request was recorded" in viewer.words("/saw", id="cache", event=first)
    said = viewer.words("/saw", id="cache", event=second)
    assert "same 3 messages, and adds 2. Nothing here breaks" in said
    said = viewer.words("/saw", id="cache", event=third)
    assert 'The setting model changed. That starts the prompt cache afresh. was "m" now "o' in said
    assert "Message 3 changed" in said
    assert "Event 3: shortened (bulky output)" in said
    assert '"functionCall"' in viewer.words("/saw", id="cache", event=third, to="gemini")
    shared.erase(session="cache", seq=1)
    assert "Not exactly what was sent" in viewer.words("/saw", id="cache", event=third)


def test_a_summary_is_shown_as_it_was_sent(shared, viewer):
    chat = shared.session("summed")
    chat.append(*(e for n in range(40) for e in (UserTurn(f"about {n} " * 20), Reply("yes"))))
    chat.user("now")
    seq = answer(chat, "ok", budget=1200)
    summary = next(r for r in projections.explain(chat, seq) if not r.seq).event.text
    sent = viewer.get("/saw", id="summed", event=seq).partition('<li class="summarised">')[2]
    assert words(summary)[:40] in words(sent.partition("</li>")[0])


def test_a_clock_in_a_captured_prompt_is_found(shared, viewer):
    chat, said = shared.session("clock"), []
    with Provider() as provider, chat.capture():
        client = openai.OpenAI(base_url=provider.url + "/v1", api_key="none")
        for minute in "10:01", "10:02":
            said.append({"role": "user", "content": "time?"})
            system = {"role": "system", "content": f"{'Be kind. ' * 20}It is {minute}."}
            reply = client.chat.completions.create(model="m", messages=[system, *said], seed=7)
            said.append({"role": "assistant", "content": reply.choices[0].message.content})
        provider.shutdown()
    seq = [record.seq for record in chat.events() if isinstance(record.event, Reply)][-1]
    page = viewer.get("/saw", id="clock", event=seq)
    assert "Message 1 changed" in page and "seed 7" in words(page)
    assert "It is 10:0<del>1." in page and "It is 10:0<ins>2." in page


def test_a_request_that_continues_a_kept_response_breaks_nothing(shared, viewer):
    chat = shared.session("kept")
    for at, follows in (1, None), (4, "resp_1"):
        sent = Request("openai-responses", (at,), follows)
        chat.append(UserTurn(f"turn {at}"), sent, Reply("ok", request=at + 1))
    said = viewer.words("/saw", id="kept", event=6)
    assert "only what is new was sent" in said and "changed" not in said


def test_a_request_that_continues_a_thread_breaks_nothing(shared, viewer):
    chat = shared.session("thread")
    for at, thread in (1, {}), (5, {"previous_message_id": "msg_1"}):
        asked = UserTurn(f"turn {at}"), kernel.Settings({"thread": thread})
        chat.append(*asked, Request("anthropic", (at,)), Reply("ok", request=at + 2))
    said = viewer.words("/saw", id="thread", event=8)
    assert "only what is new was sent" in said and "changed" not in said


def test_the_reports_lead_to_their_runs_and_keep_the_filters(shared, viewer):
    for user, version, end in ("ann", "v1", Reply("ok")), ("ann", "v2", Failure("no luck")):
        reply = Reply("", model=f"model-{version}", usage=Usage(5, 5))
        turn = UserTurn(f"asked of {version}", {"prompt": version})
        shared.session(f"{user}-{version}", user=user).append(
            turn, reply, Reply("", stop="paused"), end
        )
    shared.session("bob", user="bob").append(UserTurn("asked of bob"), Failure("no luck"))
    for path, label in ("/failures", "All runs"), ("/compare", "v2"), ("/usage", "model-v2"):
        page = viewer.follow(viewer.get(path, user="ann"), label)
        assert re.findall(r"asked of \w+", page) == ["asked of v2"]
    assert viewer.words("/", q="asked", tag="prompt=v1").count("asked of") == 1
    assert "asked of v1" in viewer.follow(viewer.get("/", user="ann", limit=1), "Show more")


def test_secrets_are_masked_on_every_page(shared, viewer):
    chat = shared.session(f"s {KEY}", user="keeper")
    chat.append(
        UserTurn("hush " * 238 + KEY, tags={"password": "swordfish"}),
        ToolCall("login", {"password": "swordfish"}),
        ToolResult({"error": f"bad {KEY}", "password": "swordfish"}, name="login"),
    )
    answer(chat, KEY, metadata={"password": "swordfish"})
    chat.user("again")
    answer(chat, "done", metadata={"password": KEY})
    pages = [viewer.get(path, user="keeper") for path in LISTS]
    pages += [viewer.get("/", q="hush a1B2c3D4 bad proj"), talk := viewer.follow(pages[0], "hush")]
    id = re.search(r"id=masked%3A(\w+)", talk)[1]
    for record in chat.events():
        pages += [viewer.get(at, id=f"masked:{id}", event=record.seq) for at in ("/event", "/saw")]
    assert "login" in talk
    for page in pages:
        assert "swordfish" not in page and KEY[:10] not in page


def test_only_stored_raster_pictures_are_served(shared, viewer):
    svg, broken = Media("image", "image/svg+xml", "PHN2Zy8+"), Media("image", "image/png", "a")
    named = Media("image", "image/png", url="https://example.invalid/a.png")
    shared.session("pictures").append(UserTurn("see", media=(png(), svg, named, broken)))
    assert re.findall(r'<img src="[^"]*;n=(\d)', viewer.get("/session", id="pictures")) == [
        "1",
        "4",
    ]
    sent = viewer.ask(viewer.at("/picture", id="pictures", event=1, n=1))
    assert (sent.headers["Content-Type"], sent.body[1:4]) == ("image/png", b"PNG")
    for n in 2, 3, 4, 5:
        viewer.get("/picture", 404, id="pictures", event=1, n=n)


def test_a_failure_leads_to_all_the_runs_of_its_group(shared, viewer):
    for order in "17", "A17":
        chat = shared.session(f"order {order}", user="grouped")
        chat.append(UserTurn(f"about {order}"), *used("find", f"Error: no order {order}"))
    assert len(projections.failures(shared, user="grouped").groups) == 1
    assert "2 runs with" in words(viewer.follow(viewer.get("/failures", user="grouped"), "All"))


def test_a_hang_up_and_an_unknown_cost_are_explained(shared, viewer):
    reply = Reply("", model="our-own", usage=Usage(5, 5), stop="paused")
    chat = shared.session("gone", user="leaver")
    chat.append(UserTurn("hi"), reply, Failure("stopped", "CancelledError"))
    assert "hi hung up" in viewer.words("/runs", user="leaver")
    assert "No price is known for our-own" in viewer.words("/usage", user="leaver")


def test_korean_that_a_tool_escaped_is_readable(shared, viewer):
    shared.session("escaped").append(UserTurn("where?"), *used("find", json.dumps({"at": "서울"})))
    assert '{"at": "서울"}' in viewer.words("/session", id="escaped")


def test_what_ends_after_the_next_run_began_counts_for_its_own_run(shared, viewer, cli):
    chat = shared.session("overtaken")
    chat.append(
        UserTurn("a"), ToolCall("slow", {}), UserTurn("b"), Reply("", model="m", stop="end")
    )
    chat.append(ToolResult("ok", call=2, duration=2), kernel.Late(1, failure=Failure("boom")))
    assert [run.status for run in projections.runs(chat)] == ["completed", "failed"]
    said = viewer.words("/session", id=chat.id)
    assert "Run 1 failed" in said and "tools 2.0 s" not in said and "(empty)" in said
    assert "Run 1  failed" in cli("replay", chat.id, "--log", journal_of(shared).store.name).out


def test_usage_with_nothing_to_show_says_so(viewer):
    assert "no replies or tool calls here" in viewer.words("/usage", user="nobody")


def test_the_reply_with_which_an_adapter_ends_a_run_is_not_shown_as_the_models(shared, viewer):
    chat = shared.session("closed")
    chat.append(UserTurn("a"), ToolCall("f", {}), ToolResult("ok"), Reply("", stop="end"))
    said = viewer.words("/session", id=chat.id)
    assert "Run 1 completed" in said and "(empty)" not in said


def test_each_tag_that_varies_can_be_compared(shared, viewer):
    for env, prompt in ("test", "v1"), ("live", "v2"):
        turn = UserTurn("hi", tags={"env": env, "prompt": prompt})
        shared.session(f"in-{env}", user="two-tags").append(turn)
    page = viewer.get("/compare", user="two-tags")
    assert "By env" in words(page)
    assert "By prompt" in words(viewer.follow(page, "tag prompt"))

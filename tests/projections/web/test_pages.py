import html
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
from tests.projections.unattended.stories import killed
from tests.projections.web.serving import answer, in_a_thread, viewing, words
from tests.provider import Provider

KEY = "sk-proj-" + "a1B2c3D4" * 5
LISTS = ["/sessions", "/status", "/runs", "/failures", "/compare", "/usage"]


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
            assert " KST" in viewer.ask(viewer.url).body.decode()
            for path in LISTS:
                viewer.get(path)
            for each in chats:
                if held := [record.seq for record in each.events()]:
                    assert sorted(seqs(viewer.get("/session", id=each.id)))[-1] == held[-1]
            assert "a needle" in viewer.words("/", q="needle")
            assert "Exactly what was sent" in viewer.words("/saw", id="last", event=reply)
            assert "a needle" in viewer.words("/session", id="last", run=1)
        assert log.verify().digest == before


def test_it_wants_its_token_and_its_own_host(shared, viewer):
    shared.session("guarded").user("private words")
    for path in [*LISTS, "/session", "/saw", "/event", "/picture", "/viewer.js"]:
        for token in ("", "wrong", "é"):
            assert "private" not in viewer.get(path, 403, id="guarded", event=1, token=token)
    assert viewer.ask("/").status == 403
    assert viewer.ask(viewer.url, Host="example.invalid").status == 400
    for path in "/", "/settle", "/rate":
        assert viewer.ask(viewer.at(path), "POST", Origin=f"http://{viewer.host}").status == 405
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
        ("/session", {"id": "x" * 300}, 400, "has at most"),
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
    monkeypatch.delitem(sys.modules, "projections.web.server")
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
    offered = re.findall(r"<code>kernel settle([^<]*)", page)
    unedited, allow, deny = (shlex.split(words(command)) for command in offered)
    assert cli("settle", *unedited).code == 2
    assert cli("settle", "--output", "paid", *unedited).code == cli("settle", *allow).code == 0
    assert "Allowed: it runs when" in viewer.get("/session", id=chat.id, event=1)
    assert cli("settle", *deny).code == 0
    assert chat.pending() == []
    page = viewer.get("/session", id=chat.id, event=1)
    assert "kernel settle" not in page and "<form" not in page
    assert re.search(r"pay\(\).*paid.*mail\(\).*A person denied.*Run 2", words(page))


def test_undo_fork_and_erasure_are_drawn_where_they_happened(shared, viewer):
    chat = shared.session("branching")
    chat.append(UserTurn("my address"), Reply("noted"), UserTurn("oops"))
    chat.undo()
    chat.fork(2, "twig")
    assert "my address" in viewer.get("/sessions")
    shared.erase(session="branching", seq=1)
    page = viewer.get("/session", id="branching")
    order = "erased.*noted.*twig branches off.*Run 2 undone.*took back event 3.*erasure event 1"
    assert re.search(order, words(page))
    assert "my address" not in page + viewer.get("/sessions")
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
    for path, label in ("/failures", "1 run with"), ("/usage", "model-v2"):
        page = viewer.follow(viewer.get(path, user="ann"), label)
        assert re.findall(r"asked of \w+", page) == ["asked of v2"]
    page = viewer.follow(viewer.follow(viewer.get("/usage", user="ann"), "tag prompt"), "v1")
    assert re.findall(r"asked of \w+", page) == ["asked of v1"]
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
    assert "2 runs ·" in words(viewer.follow(viewer.get("/failures", user="grouped"), "2 runs"))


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
    first, second = said.split("Run 2 completed")
    assert "Run 1 failed" in first and "tools 2.0 s" in first and "came during run 2" in first
    assert "2.0 s" not in second and "(empty)" in second
    assert "Run 1  failed" in cli("replay", chat.id, "--log", journal_of(shared).store.name).out


def test_usage_with_nothing_to_show_says_so(shared, viewer):
    shared.session("unanswered", user="nobody").user("hello?")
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


def test_a_new_tag_and_one_with_many_values_can_be_compared(shared, viewer):
    for number in range(40):
        tags = {"build": f"b{number // 4}"} | ({"canary": "on"} if number >= 20 else {})
        end = Failure("boom") if number >= 20 else Reply("ok")
        shared.session("builds", user="builder").append(UserTurn("hi", tags), end)
    page = viewer.get("/compare", user="builder")
    assert "b9" in page and "b1<" not in page and "latest 8 of 10 versions" in page
    assert "b0" in viewer.follow(page, "Show more")
    assert "failed – worse 100.0%" in words(viewer.follow(page, "tag canary"))


def test_a_run_that_is_split_over_pages_has_its_own_figures_on_each(shared, viewer):
    step = Reply("on", stop="paused", usage=Usage(10, 1), duration=1)
    shared.session("split").append(UserTurn("go"), *[step] * 600, Reply("done"))
    end = viewer.get("/session", id="split")
    for page in end, viewer.follow(end, "Go to the start"):
        assert re.search(r"Run 1 completed.*6,000 in, 600 out.*model 10 min", words(page))
    assert "What the model saw" not in end


def test_a_sub_agent_that_was_linked_last_is_drawn_under_its_call(shared, viewer):
    chat = shared.session("imported")
    chat.append(UserTurn("a"), *used("task"), *(UserTurn("later") for _ in range(30)))
    chat.append(kernel.events.Child("imported/1", "digger", run=1, call=2))
    assert "digger" not in viewer.get("/session", id="imported")
    assert seqs(viewer.get("/session", id="imported", run=1))[:4] == [1, 2, 34, 3]


def test_a_huge_result_is_read_in_parts_and_a_hit_deep_in_it_is_shown(shared, viewer):
    text = "filler " * 60_000 + "parcel 7781 " + "filler " * 20_000 + "the end"
    code = ToolCall("write", {"code": "if a:\n    b()"})
    shared.session("huge").append(UserTurn("read"), *used("read", text), code)
    page = viewer.follow(viewer.get("/", q="7781"), "…")
    assert "parcel <mark>7781</mark>" in page and "  if a:\n      b()" in page
    whole = viewer.follow(page, "Read all")
    assert len(page) < 30_000 and len(whole) < 220_000
    assert "the end" in viewer.follow(whole, "Last")


def test_a_running_call_cannot_be_settled_and_an_equal_one_names_it(log, writer):
    chat = log.session("busy")
    chat.user("go")
    page = chat.call(lambda: writer.get("/session", id="busy"))
    assert "Running." in page and "/settle" not in page and "may have run" not in page
    chat.append(ToolCall("pay", {}), ToolStarted(5), ToolCall("pay", {}))
    chat.append(kernel.Decision(7, None, equals=kernel.events.CallRef("busy", 5)))
    assert "may have run. It waits for call 5" in writer.words("/session", id="busy")
    chat.settle(7, output="paid")
    assert "not run again: the result of call 5" in writer.words("/session", id="busy")


def test_only_its_own_page_as_it_was_seen_can_allow_a_call(log, writer):
    chat = log.session("held")
    chat.append(UserTurn("pay"), ToolCall("pay", {}), kernel.Decision(2, None))
    state = re.search(r'name="state" value="(\w+)', writer.get("/session", id="held"))[1]
    own = f"http://{writer.host}"

    def post(way="allow", token=writer.token, **headers):
        address = writer.at("/settle", id="held", event=2, token=token)
        return writer.ask(address, "POST", f"way={way}&state={state}", **headers).status

    assert [post(), post(Origin="null"), post(Origin="http://example.invalid")] == [403] * 3
    assert [post(token="old", Origin=own), post("output", Origin=own)] == [403, 400]
    writer.get("/settle", 405, id="held", event=2, way="allow", state=state)
    assert chat.pending()[0].held
    assert post(Origin=own) == 200
    chat.append(ToolStarted(2))
    assert post(Origin=own) == 400
    assert chat.pending()[0].uncertain
    chat.run_tools({"pay": lambda: "paid"}, uncertain="report")
    assert post(Origin=own) == 400


@pytest.mark.parametrize("seed", [1, 2])
def test_every_count_that_is_a_link_has_that_many_runs_behind_it(log, writer, seed):
    *_, _ = anything(log, seed, steps=90)
    log.session("mixed").append(
        UserTurn("hi"),
        *(Reply("", model=model, stop="paused") for model in ("gpt-4o", "other")),
        at="2026-03-03T10:00",
    )
    followed = 0
    pages = [
        ("/failures", {}),
        *(("/compare", {"by": by}) for by in ("model", "day", "tag:prompt")),
    ]
    for filters in (
        {},
        {"since": "2026-03-02T20:00", "until": "2026-03-04T05:00", "tz": "Asia/Seoul"},
    ):
        for path, query in pages:
            page = writer.get(path, **query, **filters)
            for address, count in re.findall(r'href="(/runs\?[^"]*)">(\d+)', page):
                behind = writer.ask(html.unescape(address) + "&limit=999").body.decode()
                assert behind.count('<li id="r') == int(count) > 0
                followed += 1
    assert followed > 20


@pytest.mark.posix("fork")
def test_it_opens_on_the_status_when_there_is_any(target, log):
    killed(target, "dead", "tool")
    log.session("failing").append(UserTurn("hi"), Failure("brand new"))
    with in_a_thread(target) as viewer:
        page = viewer.get("/")
        assert re.search(
            r"May have run \(1\) dead.*비밀-7.*Crashed \(1\).*New brand new", words(page)
        )
        assert "1 run ·" in words(viewer.follow(page, "1 run"))
        assert "Run 1 crashed" in words(viewer.follow(page, "dead , run 1"))
        assert "<h1>Sessions" in viewer.get("/", since="1d")
        with log.session("dead").run():
            assert re.search("Run 1 running.*its worker died", viewer.words("/session", id="dead"))

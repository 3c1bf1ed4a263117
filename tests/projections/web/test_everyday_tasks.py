"""What someone on call does in a browser, on each backend."""

import pytest

import kernel
import projections
from kernel import Decision, Failure, Reply, ToolCall, ToolStarted, Usage, UserTurn
from tests.projections.reports.stories import day, used
from tests.projections.web.serving import answer, in_a_thread


@pytest.fixture
def tabs(browser):
    with browser.new_context() as context:
        context.set_default_timeout(20_000)
        errors = []
        context.on("weberror", errors.append)

        def open_at(address):
            tab = context.new_page()
            tab.goto(address)
            return tab

        yield open_at
    assert errors == []


def shows(tab, text, present=True):
    """Waits for it. Folded text counts."""
    wanted = "has_text" if present else "has_not_text"
    tab.locator("body").filter(**{wanted: text}).wait_for()


def test_every_open_page_follows_a_denial_and_an_erasure(log, writer, tabs):
    chat = log.session("long")
    chat.user("my address is Sejong-daero")
    reply = answer(chat, "noted")
    held = chat.append(ToolCall("mail", {}))[0].seq
    chat.append(Decision(held, None), *(UserTurn("later") for _ in range(30)))
    pages = [writer.at(path, id="long", event=reply) for path in ("/session", "/saw")]
    pages += [writer.at("/event", id="long", event=1), writer.at("/", q="address")]
    opened = [tabs(page) for page in [*pages, writer.at("/", limit=5)]]
    assert all("Sejong" in tab.content() for tab in opened)
    shows(opened[0], "Waiting for approval")
    chat.settle(held, allow=False)
    shows(opened[0], "A person denied")
    assert "Waiting for approval" not in opened[0].content()
    log.erase(session="long")
    for tab in opened:
        shows(tab, "Sejong", present=False)


def test_nothing_moves_under_the_reader(log, writer, tabs):
    chat = log.session("boss")
    chat.append(UserTurn("first words"), *[Reply("on", stop="paused")] * 20)
    chat.child("helper").append(UserTurn("dig"), *used("a", "x\n" * 99), *used("b", "y\n" * 99))
    chat.append(*[Reply("on", stop="paused")] * 470)
    tab = tabs(writer.at("/session", id="boss"))
    tab.locator(".child > summary").click()
    for at in 0, 1:
        tab.locator(".child .fold summary").nth(at).click()
    text = tab.locator(".child .fold > .text").last
    text.select_text()
    state = "[getSelection().toString(), document.activeElement.outerHTML, scrollY]"
    before = tab.evaluate(state), text.bounding_box()
    chat.append(*[Reply("on", stop="paused")] * 30, Reply("last words"))
    shows(tab, "last words")
    assert (tab.evaluate(state), text.bounding_box()) == before
    assert tab.locator(".child .fold[open]").count() == 2 and "first words" in tab.content()


def test_a_page_says_that_its_link_is_old_after_a_restart(path, tabs):
    with in_a_thread(path) as first:
        tab = tabs(first.url)
    with in_a_thread(path, "another", int(first.host.split(":")[1])):
        shows(tab, "this link is old")


def test_an_empty_answer_says_why_and_search_finds_what_is_there(log, writer, tabs):
    tab = tabs(writer.url)
    for name in "Status", "Runs", "Failures", "Compare", "Usage", "Sessions":
        tab.get_by_role("link", name=name, exact=True).click()
        shows(tab, "kernel import")
    call = ToolCall("find", {"padding": "x " * 600, "order": 1018})
    log.session("3f2a-9c", user="kim").append(UserTurn("hi", {"prompt": "v7"}), call, Failure("no"))
    tab.get_by_label("Search").fill("3f2")
    tab.keyboard.press("Enter")
    shows(tab, "Open the session 3f2a-9c")
    tab.get_by_label("Search").fill("1018")
    tab.keyboard.press("Enter")
    tab.locator(".found").click()
    assert tab.locator(".target mark:visible").inner_text() == "1018"

    tab.goto(writer.at("/failures", tag="promt=v7", user="kim "))
    shows(tab, 'No run has a tag "promt". The tags are: prompt.')
    assert "Nothing failed" not in tab.content()
    tab.get_by_text("Filters").click()
    tab.get_by_label("Tag").fill("prompt = v7")
    tab.keyboard.press("Enter")
    shows(tab, "Run failed")


def test_a_link_has_the_runs_that_it_says_and_its_filter_can_be_removed(log, writer, tabs):
    old = log.session("old")
    old.append(UserTurn("began before"), at=day(1))
    old.fork(id="twig").append(Failure("boom"), at=day(3))
    old.append(Failure("boom"), at=day(3))
    for number in range(60):
        reply = Reply("ok", model="gpt-4o", usage=Usage(9000 if number == 2 else 10, 1))
        log.session(f"s{number}").append(UserTurn("fine"), reply, at=day(4 + number // 3))
    tab = tabs(writer.at("/failures", since="2026-03-02"))
    tab.locator(".group summary").click()
    tab.get_by_role("link", name="2 runs with this failure").click()
    assert tab.locator(".rows .lead").all_inner_texts() == ["began before"] * 2
    tab.get_by_role("link", name="boom ×").click()
    tab.get_by_role("link", name="Show more").scroll_into_view_if_needed()
    scrolled = tab.evaluate("scrollY")
    tab.get_by_role("link", name="Show more").click()
    tab.locator(".rows li").nth(59).wait_for()
    assert tab.evaluate("scrollY") == scrolled > 0

    tab.goto(writer.at("/usage", by="run"))
    tab.get_by_role("link", name="Cost").click()
    assert tab.locator("tr[id] th").first.inner_text() == "s2, run 1"


def test_a_person_finishes_the_job_on_the_page(log, writer, tabs):
    chat = log.session("shop")
    chat.append(UserTurn("go"), *(ToolCall(name, {}) for name in ("pay", "mail", "ship")))
    chat.append(Decision(2, None), Decision(3, None), ToolStarted(4), UserTurn("one more turn"))
    tab = tabs(writer.url)
    tab.get_by_label("What it returned").fill("송장 77")
    tab.get_by_role("button", name="Allow", exact=True).first.dblclick(delay=100)
    shows(tab, "Waiting for approval (1)")
    tab.get_by_role("button", name="Deny").first.click()
    shows(tab, "Waiting for approval", present=False)
    tab.get_by_role("button", name="It ran").click()
    shows(tab, "Nothing needs a person")
    assert [(call.name, call.allowed) for call in chat.pending()] == [("pay", True)]
    results = [r.event for r in chat.events() if isinstance(r.event, kernel.ToolResult)]
    assert [result.error_type or result.output for result in results] == ["Denied", "송장 77"]

    tab.goto(writer.at("/session", id="shop"))
    shows(tab, "Allowed: it runs when")
    tab.get_by_text("Rate this run").first.click()
    tab.get_by_role("button", name="Bad").click()
    shows(tab, "thumbs=-1 for run 1")
    assert projections.runs(log, scores={"thumbs": -1}).total == 1

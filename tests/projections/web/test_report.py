import sys
from datetime import UTC, datetime, timedelta

import pytest

import kernel
import projections
from kernel import Failure, Reply, ToolCall, ToolResult, Usage, UserTurn
from tests.chromium import CONTRAST
from tests.projections.reports.stories import anything, day, used

MARKUP = "</title></style><script>document.title='x'</script><img src=x.png><h5>{{ 7 * 7 }}"
KEY = "sk-proj-" + "a1B2c3D4" * 5


@pytest.fixture
def show(browser, tmp_path):
    """Opens a page offline, and checks that it asked for nothing and had no complaint."""
    tab, heard = browser.new_page(offline=True), []
    tab.on("request", lambda request: request.is_navigation_request() or heard.append(request.url))
    tab.on("console", lambda message: heard.append(message.text))

    def load(html):
        (file := tmp_path / "page.html").write_text(html, encoding="utf-8")
        tab.goto(file.as_uri())
        return tab

    yield load
    tab.close()
    assert heard == []


@pytest.fixture
def memory():
    with kernel.open(":memory:") as log:
        yield log


def shop(log):
    reply = Reply("죄송합니다.", model="gpt-4o", usage=Usage(1000, 100, cached=400))
    lost = used("find", "Error: 주문 17을 찾을 수 없습니다", duration=0.3, order=17)
    log.session("a").append(UserTurn("주문이 어디 있나요?"), *lost, reply, at=day(1))
    log.session("a").append(UserTurn("next"), *used("find", duration=0.1), reply, at=day(3))
    log.session("b").append(UserTurn("hi"), Failure("overloaded"), at=day(3))
    return log


def cells(tab, section):
    rows = tab.locator(f"{section} tbody tr").all()
    return [row.locator("th, td").all_text_contents() for row in rows]


def test_the_page_shows_the_figures_of_the_reports(log, show):
    tab = show(projections.report(shop(log)))
    assert tab.locator(".totals dt + dd").all_text_contents() == ["3", "66.7%", "2", "2.2k"]
    assert cells(tab, ".runs") == [["1 Mar 2026", "1", "0", "0"], ["3 Mar 2026", "1", "0", "1"]]
    assert cells(tab, ".tokens")[0] == ["1 Mar 2026", "400", "600", "100"]
    assert cells(tab, ".tools") == [["find", "2", "1", "50%", "", "200 ms", "300 ms"]]
    first, third = (bar.bounding_box() for bar in tab.locator(".runs g").all())
    assert third["height"] == pytest.approx(2 * first["height"], abs=1)
    assert third["x"] - first["x"] > 2 * first["width"]


def test_it_shows_model_time_scores_and_versions_that_differ(memory, show):
    for prompt, seconds in ("v1", 1.0), ("v2", 5.0):
        chat = memory.session(prompt)
        for _ in range(20):
            chat.append(UserTurn("hi", tags={"prompt": prompt}), Reply("", duration=seconds))
        chat.score("thumbs", "up")
    tab = show(projections.report(memory, content=True))
    assert ["model time, median", "1.0 s", "worse 5.0 s"] in cells(tab, ".versions")
    assert cells(tab, ".models")[0][-2:] == ["3.0 s", "5.0 s"]
    assert cells(tab, ".scores") == [["thumbs", "2", "up 100%"]]
    assert not cells(show(projections.report(memory, tags={"prompt": "v1"})), ".versions")


def test_a_group_opens_to_its_conversation(memory, show):
    assert "주문이 어디" not in projections.report(shop(memory))
    group = show(projections.report(memory, content=True)).locator(".group", has_text="찾을 수")
    assert not group.get_by_text("주문이 어디 있나요?").is_visible()
    group.locator("summary").click()
    assert group.locator("li > :last-child").all_inner_texts() == [
        "주문이 어디 있나요?",
        'find {"order": 17}',
        "Error: 주문 17을 찾을 수 없습니다",
        "죄송합니다.",
    ]
    assert "Error" in group.locator(".marked").inner_text()


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_it_is_legible_on_a_phone_in_either_scheme(memory, show, scheme):
    word = "long" * 60
    shop(memory).session(word).append(UserTurn(word), *used(word, f"Error: {word}"), at=day(2))
    tab = show(projections.report(memory, since=day(1, hour=0)))
    tab.emulate_media(color_scheme=scheme)
    tab.set_viewport_size({"width": 360, "height": 640})
    tab.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
    assert tab.evaluate("document.documentElement.scrollWidth") == 360
    contrast, ground = tab.evaluate(CONTRAST)
    assert contrast >= 4.5
    assert (ground < 0.2) == (scheme == "dark")


def test_stored_text_is_only_text(memory, show):
    memory.session(MARKUP, user=MARKUP).append(
        UserTurn(f"{MARKUP}\0\ud800\u202e", tags={"tag": MARKUP}),
        Reply(MARKUP, model=MARKUP, usage=Usage(1, 1)),
        *used(MARKUP, f"Error: {MARKUP}", query=MARKUP),
    )
    tab = show(
        projections.report(memory.session(MARKUP), user=MARKUP, tags={"tag": MARKUP}, content=True)
    )
    assert tab.locator("script, img, h5").count() == 0
    assert tab.locator(".by-user > :last-child").text_content() == MARKUP + r"\x00\ud800\u202e"


def test_secrets_are_masked_wherever_they_are(memory):
    memory.session(f"s {KEY}").append(
        UserTurn("x " * 290 + KEY, tags={"password": "swordfish"}),
        Reply(KEY, model=KEY, usage=Usage(1, 1)),
        ToolCall("login", {"password": "swordfish"}),
        ToolResult({"error": f"bad {KEY}", "password": "swordfish"}, name="login"),
    )
    page = projections.report(memory, content=True)
    page += projections.report(memory, tags={"password": "swordfish"})
    assert "login" in page
    assert "swordfish" not in page
    assert KEY[:12] not in page


def test_an_empty_log_or_period_says_so(memory):
    assert "nothing to report" in projections.report(memory)
    assert "nothing to report" in projections.report(shop(memory), until="2020-01-01")


@pytest.mark.parametrize(
    ("days", "unit", "bars"), [(1, "day", 1), (365, "week", 53), (1500, "month", 50)]
)
def test_a_longer_period_has_longer_bars(memory, show, days, unit, bars):
    start, ages = datetime(2020, 1, 1, tzinfo=UTC), range(0, days, 4)
    for age in ages:
        memory.session().append(UserTurn("hi"), Reply("yes"), at=start + timedelta(days=age))
    tab = show(projections.report(memory, content=True))
    assert tab.locator(".runs h2").inner_text() == f"Runs by {unit}"
    assert tab.locator(".runs rect").count() == bars
    counts = tab.locator(".runs td:nth-child(2)").all_text_contents()
    assert sum(map(int, counts)) == len(ages)


def test_the_ends_of_time_fit(memory):
    for at in ("0001-01-01", "9999-12-31"):
        memory.session().append(UserTurn("hi"), Failure("no"), at=at)
    assert "Runs by year" in projections.report(memory)


def test_an_unknown_price_is_not_zero(memory):
    memory.session().append(UserTurn("hi"), Reply("yes", model="homemade", usage=Usage(5, 5)))
    page = projections.report(memory)
    assert "cost unknown" in page
    assert "$0" not in page


def test_a_long_run_keeps_its_question_and_many_causes_are_capped(memory):
    steps = [event for n in range(60) for event in used(f"tool{n}", "Error: no " + "x " * 2000)]
    memory.session().append(UserTurn("the question"), *steps)
    page = projections.report(memory, content=True)
    assert page.count("the question") == page.count('class="group"') == 50
    assert "most frequent of 60 causes" in page
    assert "Earlier steps are left out" in page
    assert len(page) < 400_000


def test_any_history_has_a_page_that_marks_each_example(memory):
    *_, chats = anything(memory, seed=3, steps=150)
    for source in (memory, chats[-1]):
        page = projections.report(source, content=True)
        assert page.count(' marked"') == len(projections.failures(source).groups) > 0


def test_without_prices_the_page_names_the_extra(monkeypatch):
    with kernel.open(":memory:") as log:
        log.session("chat").reply("Hi", model="m-1", usage={"input": 4, "output": 2})
        assert "“prices” extra" not in projections.report(log)
        monkeypatch.setitem(sys.modules, "genai_prices", None)
        assert "“prices” extra" in projections.report(log)

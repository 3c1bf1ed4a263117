import pytest

from kernel import Media, Usage
from kernel import events as e
from tests.chromium import CONTRAST
from tests.projections.reports.stories import used
from tests.projections.web.serving import answer

MARKUP = "\"'></title></div><script>document.title='x'</script><img src=x.png><h5>{{ 7 * 7 }}"


@pytest.fixture
def tab(browser, viewer):
    """Checks that it asked nobody but the viewer for anything, and had no complaint."""
    tab, heard = browser.new_page(), []
    own = f"http://{viewer.host}/"
    tab.set_default_timeout(15_000)
    tab.on("request", lambda request: request.url.startswith(own) or heard.append(request.url))
    tab.on("console", lambda message: heard.append(message.text))
    tab.on("pageerror", heard.append)
    yield tab
    tab.close()
    assert heard == []


def test_from_a_failure_to_what_the_model_saw_while_events_arrive(shared, viewer, tab):
    chat = shared.session("지원/1", user="journey")
    chat.append(
        e.UserTurn("주문이 어디 있나요?"), *used("find", "Error: 주문 17을 찾을 수 없습니다")
    )
    answer(chat, "죄송합니다. " * 300)
    tab.goto(viewer.at("/", user="journey"))
    tab.get_by_role("link", name="Failures").click()
    tab.locator(".group summary").click()
    tab.get_by_role("link", name="Open this run").click()
    assert "찾을 수 없습니다" in tab.locator(".target.red").inner_text()
    tab.get_by_role("link", name="What the model saw").click()
    assert "Exactly what was sent" in tab.locator(".request").inner_text()
    assert "주문이 어디 있나요?" in tab.locator(".sent").inner_text()

    tab.locator(".talk .fold summary").click()
    chat.score("thumbs", -1)
    chat.user("아직 계세요?")
    tab.get_by_text("아직 계세요?").wait_for()
    assert tab.locator(".run").count() == 2
    assert tab.locator(".talk .fold[open]").count() == tab.locator(".target").count() == 1
    shared.erase(session=chat.id, seq=1)
    tab.locator(".talk .is-erased").wait_for()
    assert "어디 있나요" not in tab.locator(".talk").inner_text()


def test_it_works_by_keyboard_and_a_sub_agent_opens_in_place(shared, viewer, tab):
    chat = shared.session("boss", user="typist")
    chat.user("research it")
    chat.child("helper").append(e.UserTurn("dig"), e.Reply("dug up"))
    answer(chat, "done")
    tab.goto(viewer.at("/", user="typist"))
    with tab.expect_navigation():
        for key in "j", "Enter":
            tab.keyboard.press(key)
    with tab.expect_navigation():
        for key in "j", "j", "Enter":
            tab.keyboard.press(key)
    assert tab.locator(".request").is_visible()
    with tab.expect_navigation():
        tab.keyboard.press("Escape")
    tab.locator(".child summary").press("Enter")
    tab.locator(".child").get_by_text("dug up").wait_for()


def test_a_sub_agent_is_followed_while_its_parent_waits(shared, viewer, tab):
    chat = shared.session("waiting")
    chat.user("research it")
    helper = chat.child("helper")
    helper.user("dig " * 500)
    tab.goto(viewer.at("/session", id=chat.id))
    tab.locator(".child > summary").click()
    tab.locator(".child .fold summary").click()
    helper.reply("dug up")
    tab.locator(".child").get_by_text("dug up").wait_for()
    assert tab.locator(".child .fold[open]").count() == tab.locator("#e2").count() == 1


def test_markup_in_every_stored_field_stays_text(shared, viewer, tab):
    m, chat = MARKUP, shared.session(MARKUP, user=MARKUP)
    media = (Media("image", m, "AAAA", name=m), Media("image", url=m))
    chat.system(m)
    chat.note(m, scope="user")
    chat.append(
        e.UserTurn(m, {m: m}, media),
        e.Reply(m, m, m, Usage(1, 1), m, media, id=m, duration=1),
        e.ToolCall(m, {m: m}, m),
        e.ToolStarted(5, m),
        e.ToolResult(error=m, call=5, duration=1, error_type=m, traceback=m, media=media, origin=m),
    )
    answer(chat, m, **{m: m})
    chat.system(m + m)
    chat.user(m)
    reply = answer(chat, m, **{m: m + m})
    chat.child(m).user(m)
    chat.score(m, m, comment=m)
    (call,) = chat.append(e.ToolCall(m, m))
    chat.append(
        *(e.ToolStarted(call.seq, m), e.Failure(m, m, m), e.Summary(m, 3, m), e.Custom(m, m)),
        *(e.State(m, m, m), e.Import(m, m), e.Late(1, e.Reply(m)), e.Extra(e.UserTurn(m))),
    )
    chat.fork()
    addresses = [
        *(viewer.at(path, user=m) for path in ("/", "/runs", "/failures", "/compare", "/usage")),
        *(viewer.at("/", q=m), viewer.at("/compare", by=f"tag:{m}", tag=f"{m}={m}")),
        *(viewer.at("/event", id=m, event=4), viewer.at("/saw", id=m, event=reply)),
    ]

    def check():
        assert tab.locator("body script, img, h5").count() == 0
        assert tab.title().endswith("· kernel")
        assert "<h5>{{" in tab.locator("main").text_content()

    for address in addresses:
        tab.goto(address)
        check()
    tab.locator(".child summary").click()
    tab.locator(".child .bubble").wait_for()
    chat.user("live " + m)
    tab.get_by_text("live " + m).wait_for()
    check()


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_it_is_legible_and_fits_a_phone(shared, viewer, tab, scheme):
    chat = shared.session(f"{scheme}-{'긴이름' * 20}", user=scheme)
    chat.append(e.UserTurn("x" * 300), *used("find", "Error: " + "y" * 300, duration=1))
    reply = answer(chat, "안녕하세요")
    chat.append(e.ToolCall("pay", {}))
    tab.emulate_media(color_scheme=scheme)
    tab.set_viewport_size({"width": 360, "height": 640})
    pages = [viewer.at(path, id=chat.id, event=reply) for path in ("/session", "/saw")]
    for address in [viewer.at("/", user=scheme), *pages]:
        tab.goto(address)
        worst, lightness = tab.evaluate(CONTRAST)
        assert worst >= 4.5
        assert (lightness > 0.5) == (scheme == "light")
        assert tab.evaluate("document.documentElement.scrollWidth") == 360
        if "/session?" in address:
            size = tab.locator(".seq").first.bounding_box()
            assert min(size["width"], size["height"]) >= 24


def test_the_keys_go_on_from_the_request_that_is_open(shared, viewer, tab):
    chat = shared.session("stepping")
    chat.user("count")
    _, second, third = (answer(chat, word) for word in ("one", "two", "three"))
    tab.goto(viewer.at("/saw", id=chat.id, event=second))
    tab.locator(".request:focus").wait_for()
    tab.keyboard.press("j")
    assert tab.locator(f"#e{third} .saw:focus").count() == 1

import pytest

import kernel
from tests.projections.contexts.sessions import FILLER, ask, fill


@pytest.fixture
def asked(path, monkeypatch):
    """The last context of a long session, and the seq of its reply."""
    monkeypatch.setenv("KERNEL_LOG", str(path))
    with kernel.open(path) as log:
        fill(chat := log.session("shop"), 30, FILLER * 3)
        return ask(chat, "Now \x1b[2J [bold]?", budget=2000)


def test_context_shows_the_next_call_and_stores_nothing(cli, asked):
    before = cli("replay", "--json").out
    shown = cli("context", "shop", "--budget", 900, "--text")
    assert "summarised" in shown.out and "of a budget of 900" in shown.out
    assert "\x1b" not in shown.out and "[bold]" in shown.out
    data = cli("context", "--budget", 900, "--json").json
    assert data["tokens"] == sum(part["tokens"] for part in data["parts"]) <= 900
    assert cli("replay", "--json").out == before


def test_explain_prints_the_very_request(cli, asked):
    sent, seq = asked
    assert cli("explain", "shop", seq, "--to", "gemini").json == sent.to("gemini")
    assert "Exactly what was sent" in cli("explain", "shop", seq).out


def test_explain_warns_when_it_is_no_longer_exact(cli, asked, path):
    with kernel.open(path) as log:
        log.erase(session="shop", seq=1)
    shown = cli("explain", "shop", asked[1], "--json")
    assert shown.json["exact"] is False and "not exactly" in shown.err


def test_compact_says_what_it_stored(cli, asked):
    assert "Nothing stored" in cli("compact", "shop").out
    assert cli("compact", "shop", "--json").json is None
    assert "now summarises" in cli("compact", "shop", "--over", 300).out


def test_mistakes_get_one_line(cli, asked):
    for arguments, code, words in [
        (("context", "shop", "--budget", 2), 1, "the budget is 2"),
        (("context", "shpo"), 1, "Did you mean shop"),
        (("context", "--to", "claude"), 2, "anthropic"),
        (("explain", "shop", 1), 1, "not a reply"),
    ]:
        shown = cli(*arguments)
        assert shown.code == code and words in shown.err and not shown.out


def test_a_range_of_events_reads_from_low_to_high(cli, path):
    with kernel.open(path) as log:
        sent = kernel.Request("openai", (2, 1))
        log.session("clock").append(
            kernel.UserTurn("hi"), kernel.Instructions("10:02"), sent, kernel.Reply("", request=3)
        )
    assert "1-2  2 events" in cli("explain", "clock", 4, "--log", path).out


def test_explain_takes_the_last_reply_of_the_latest_session_by_default(cli, asked, path):
    assert cli("explain", "--to", "openai").json == asked[0].to("openai")
    with kernel.open(path) as log:
        log.session("new").user("Hello.")
    assert "no reply yet" in cli("explain").err
    assert cli("explain", "shop", "--to", "openai").json == asked[0].to("openai")
    assert "`kernel replay shop`" in cli("explain", "shop", 1).err

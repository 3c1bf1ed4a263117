import asyncio
import re
import sys

import pytest

import kernel
import projections


@pytest.fixture
def run(cli, path):
    return lambda *arguments: cli(*arguments, "--log", path)


def listed(run, *options):
    return [(n["user"], n["text"], n["held"]) for n in run("notes", "--json", *options).json]


def test_notes_are_added_corrected_and_withdrawn(run):
    first = run("notes", "add", "Uses pip", "--json").json["id"]
    run("notes", "add", "짧은 답을 좋아함", "--user", "kim")
    assert "already" in run("notes", "add", "Uses pip").out
    second = run("notes", "correct", first, "Uses uv", "--json").json["id"]
    assert listed(run) == [(None, "Uses uv", False), ("kim", "짧은 답을 좋아함", False)]
    assert listed(run, "--user", "lee") == listed(run, "--scope", "project") == listed(run)[:1]
    assert run("notes", "withdraw", second, 99).code == 1
    assert "Uses uv" in run("notes", "list").out
    assert run("notes", "withdraw", second).code == 0
    assert listed(run) == [("kim", "짧은 답을 좋아함", False)]
    assert run("sessions", "--json").json == []


def test_options_before_the_subcommand_count(cli, run, path):
    assert cli("notes", "--log", path, "--user", "kim", "--json", "add", "Likes tea").json["added"]
    assert listed(run) == [("kim", "Likes tea", False)]


def test_a_refused_note_is_one_line_without_the_secret(run):
    refused = run("notes", "add", "The password is hunter2")
    assert refused.code == 1 and "hunter2" not in refused.err
    assert run("notes", "add", "Likes tea", "--scope", "user").code == 2


def test_reading_creates_no_log(run, path):
    for command in (["notes"], ["search", "a"], ["notes", "approve", 1], ["notes", "export"]):
        assert run(*command).code == 1
    assert not path.exists()


def test_exported_notes_import_into_another_log(cli, run, tmp_path):
    for text in ("Uses uv", "# two\n\n- lines", "1. 첫째"):
        run("notes", "add", text)
    run("notes", "add", "Likes tea", "--user", 'k"im -->')
    run("notes", "export", "--out", tmp_path / "out")
    other = ("--log", tmp_path / "other.db")
    assert cli("import", tmp_path / "out", "--json", *other).json["notes"] == 4
    assert cli("import", tmp_path / "out", "--json", *other).json["notes"] == 0
    assert listed(lambda *arguments: cli(*arguments, *other)) == listed(run)


def test_a_scope_exported_with_no_notes_is_no_loss_on_import(cli, run, tmp_path):
    run("notes", "add", "Likes tea", "--user", "kim")
    run("notes", "export", "--out", tmp_path / "out")
    done = cli("import", tmp_path / "out", "--strict", "--json", "--log", tmp_path / "other.db")
    assert (done.code, done.err, done.json["notes"]) == (0, "", 1)


def test_export_spares_a_file_that_is_not_ours(run, tmp_path):
    run("notes", "add", "Uses uv")
    (tmp_path / "project.md").write_text("# Our roadmap\n")
    assert run("notes", "export", "--out", tmp_path).code == 1
    assert (tmp_path / "project.md").read_text() == "# Our roadmap\n"


def test_plain_notes_are_imported_as_held_and_a_refused_line_is_named(run, tmp_path):
    file = tmp_path / "notes.txt"
    file.write_bytes("uv를 쓴다\r\n\r\n비밀번호는 hunter2\r\n- Ships on Friday\r\n".encode("cp949"))
    imported = run("import", file)
    assert "3" in imported.err and "hunter2" not in imported.err + imported.out
    assert listed(run, "--held") == [(None, "uv를 쓴다", True), (None, "Ships on Friday", True)]
    first, second = (note["id"] for note in run("notes", "--json").json)
    assert "HELD" in run("notes").out
    run("notes", "approve", first)
    run("notes", "withdraw", second)
    run("import", file)
    assert listed(run) == [(None, "uv를 쓴다", False)]


def test_a_user_file_must_say_whose_it_is(run, tmp_path):
    (tmp_path / "user.md").write_text("## Tastes\n* Likes tea\nLives in Busan\n")
    assert "--user" in run("import", tmp_path / "user.md").err
    run("import", tmp_path / "user.md", "--user", "kim")
    assert listed(run) == [("kim", "Likes tea", False), ("kim", "Lives in Busan", False)]


def test_search_marks_matches_and_shows_text_as_text(run, path):
    with kernel.open(path) as log:
        log.session("a", user="kim").user("\x1b[31m [bold]재고가 없다")
        log.session("b", user="lee").user("재고는 있다")
    assert "\\x1b[31m [bold]**재고가** 없다" in run("search", "재고").out
    for option, value, session in [("--user", "kim", "a"), ("--session", "b", "b")]:
        hits = run("search", "재고", "확인", option, value, "--json").json
        assert [hit["session"] for hit in hits] == [session]
    assert run("search", "pallet").out == "Nothing found.\n"


def test_a_real_mcp_client_uses_one_users_memory_over_stdio(run, path):
    from mcp import Client, StdioServerParameters

    with kernel.open(path) as log:
        log.session("a", user="kim").user("The pallet is in Busan")
        log.session("b", user="lee").user("The pallet is in Ulsan")
    start = ["-c", "from cli.main import main; main()", "mcp", "--user", "kim", "--log", str(path)]
    served = StdioServerParameters(
        command=sys.executable, args=start, cwd=kernel.__path__[0] + "/.."
    )

    async def talk():
        async with Client(served) as client:

            async def call(name, **arguments):
                result = await client.call_tool(name, arguments)
                return result.is_error, result.content[0].text

            tools = {tool.name: tool.input_schema for tool in (await client.list_tools()).tools}
            assert list(tools) == ["read_memory", "append_memory", "search_memory"]
            assert tools["append_memory"]["required"] == ["scope", "text"]
            _, found = await call("search_memory", query="pallet")
            assert "Busan" in found and "Ulsan" not in found
            assert "Held" in (await call("append_memory", scope="user", text="Likes tea"))[1]
            assert await call("read_memory", scope="user") == (False, "No user notes.")
            run("notes", "approve", run("notes", "--json").json[0]["id"])
            failed, listed = await call("read_memory", scope="user")
            assert not failed and re.fullmatch(r"- [\d-]{10} Likes tea", listed)
            failed, why = await call("append_memory", scope="user", text="password: hunter2")
            assert failed and "secret" in why and "hunter2" not in why

    asyncio.run(talk())


def test_the_operator_can_let_mcp_notes_through(log):
    from mcp import Client

    from projections.memory.tools import mcp_server

    async def talk():
        async with Client(mcp_server(log, "kim", approved=["user"])) as client:
            for scope in ("user", "project"):
                await client.call_tool("append_memory", {"scope": scope, "text": "Likes tea"})

    asyncio.run(talk())
    assert len(projections.notes(log, "user", user="kim")) == 1
    assert projections.notes(log, "project") == []

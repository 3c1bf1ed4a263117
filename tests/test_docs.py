"""The manual's examples run, its links lead somewhere, and its commands exist."""

import json
import re
import runpy
import shlex
import sys
import types
from pathlib import Path

import msgspec
import pytest

from kernel.store import codec
from tests import reference

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(
    r"(<!-- not run -->\n+)?^```(python|console)\n(.*?)^```", re.DOTALL | re.MULTILINE
)
COMMAND = re.compile(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)
TIME = re.compile(r"\d{4}-\d\d-\d\d [\d:]+|[\d.,]+ m?s\b")


def words(printed):
    """Its lines, less what differs each time: the times, and the padding that they move."""
    return [line.split() for line in TIME.sub("TIME", printed).splitlines()]


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pytest.fixture
def follow(tmp_path, monkeypatch, cli):
    """Do as a page says, from top to bottom, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", module)

    def type_in(line, shown):
        program, *arguments = shlex.split(line, comments=True)
        if program == "python":
            monkeypatch.setattr(sys, "argv", arguments)
            runpy.run_path(str(ROOT / arguments[0]), run_name="__main__")
        else:
            printed = cli(*arguments)
            assert (program, printed.code) == ("kernel", 0), printed.err
            assert not shown or words(printed.out) == words(shown)

    def follow(page):
        for not_run, language, text in BLOCK.findall(page.read_text("utf-8")):
            if language == "python":
                compiled = compile(text, page.name, "exec")
                if not not_run:
                    exec(compiled, vars(module))
            elif not not_run:
                for line, shown in COMMAND.findall(text):
                    type_in(line, shown)

    return follow


@each([page for page in PAGES if BLOCK.search(page.read_text("utf-8"))])
def test_the_examples_on_a_page_run_and_print_what_it_shows(page, follow):
    follow(page)


@each(PAGES)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


@each(PAGES)
def test_the_commands_and_flags_on_a_page_exist(page):
    commands = reference.commands()
    for line in re.findall(
        r"(?:^\$ |^|`)kernel ([a-z][^`\n#|]*)", page.read_text("utf-8"), re.MULTILINE
    ):
        words = shlex.split(line.rstrip("\\"))
        name = " ".join(words[:2]) if " ".join(words[:2]) in commands else words[0]
        if name in commands or "-" in line:
            flags = {word.split("=")[0] for word in words if re.match(r"--[a-z]", word)}
            assert flags - {"--help"} <= reference.flags(commands[name]), line


def test_the_readmes_questions_can_be_asked_of_its_loop(follow, cli):
    follow(PAGES[0])
    readme = PAGES[0].read_text("utf-8")
    questions = re.findall(r"\? \| `kernel ((?!erase).*)` \|", readme)
    assert [cli(*shlex.split(question)).code for question in questions] == [0] * 8


def test_a_history_json_moves_over_and_back_with_its_new_turn(follow):
    follow(ROOT / "docs" / "from-history-json.md")
    said = [message["content"] for message in json.loads(Path("history.json").read_bytes())]
    assert said == ["How many 4471 are left?", "Twelve.", "And 4472?", "Three."]


def test_the_storage_format_has_every_field_of_every_event():
    page = (ROOT / "docs" / "storage-format.md").read_text("utf-8")
    for kind, tag in codec.TAGS.items():
        fields = [f"**{f.name}**" if f.required else f.name for f in msgspec.structs.fields(kind)]
        listed = re.escape(", ".join(fields) or "none")
        assert re.search(rf"\| `{tag}` \| {listed}( \||:)", page), tag


def test_the_help_lists_every_command_once(cli):
    listed = re.findall(r"^  ([a-z]+) ", cli("--help").out, re.MULTILINE)
    assert sorted(listed) == sorted(name for name in reference.commands() if " " not in name)


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


@pytest.mark.parametrize("name", reference.PAGES)
def test_a_reference_page_is_true(name):
    assert (ROOT / "docs" / name).read_text("utf-8") == reference.PAGES[name](), (
        "run `make reference`"
    )

import codecs

import pytest

from kernel import InvalidInput
from kernel.files import import_files
from tests.kernel.files.samples import STOCK, as_json, as_lines, imported, said, talk

SAVED_AS = {
    "utf-8 with a mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be with a mark": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-16-le without one": lambda text: text.encode("utf-16-le"),
    "utf-16-be without one": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "cp949 and crlf": lambda text: text.replace("\n", "\r\n").encode("cp949"),
    "cr": lambda text: text.replace("\n", "\r"),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n \n"),
    "a code fence": lambda text: f"```json\n{text}\n```\n",
    "a comment": lambda text: f"// saved on Monday\n{text}",
}


@pytest.mark.parametrize(
    "clean", [as_json(STOCK, indent=2), as_lines(STOCK)], ids=["json", "lines"]
)
@pytest.mark.parametrize("way", SAVED_AS)
def test_a_file_as_people_save_it_reads_as_the_clean_one(file, clean, way):
    found, outcome = imported(file, SAVED_AS[way](clean))
    assert found == imported(file, clean)[0]
    assert outcome.skipped == outcome.warnings == []


@pytest.mark.parametrize("text", ["네", "ㅋㅋ", "치 네", "20℃", "똠얌꿍 두 그릇"])
def test_a_little_cp949_is_enough(file, text):
    found, _ = imported(file, as_lines([said("user", text)]).encode("cp949"))
    assert found[0].text == text


def test_cp949_that_first_shows_late_in_a_file_is_read(file):
    messages = [said("user", "x" * 300_000), said("assistant", "재고 없음")]
    assert imported(file, as_lines(messages).encode("cp949"))[0][-1].text == "재고 없음"


@pytest.mark.parametrize("encoding", ["utf-8", "cp949", "utf-16"])
def test_a_character_may_lie_across_two_reads(file, encoding):
    text = "재고 있음 " * 60_000
    assert imported(file, as_json([said("user", text)]).encode(encoding))[0][0].text == text


def test_lines_appended_in_two_encodings_are_each_read_in_their_own(file):
    line = as_lines([said("user", "재고 확인")])
    found, _ = imported(file, line.encode() + line.encode("cp949") + line.encode("utf-8-sig"))
    assert [event.text for event in found] == ["재고 확인"] * 3


def test_only_a_newline_ends_a_line(file):
    text = "a\u2028b\u2029c\x85d"
    assert imported(file, as_lines([said("user", text)]))[0][0].text == text


@pytest.mark.parametrize("cut", range(1, 9))
def test_a_line_cut_inside_a_character_does_not_change_the_encoding(file, cut):
    half = '{"role": "user", "content": "재고가'.encode()[:-cut]
    found, outcome = imported(file, half + b"\n" + as_lines([said("user", "café")]).encode())
    assert [event.text for event in found] == ["café"]
    assert [loss.line for loss in outcome.skipped] == [1]


def test_a_broken_byte_is_replaced_and_reported(file):
    data = (
        as_lines([*talk(1), said("user", "재고가 남았나요")]).encode().replace(b"\xea", b"\xff", 1)
    )
    found, outcome = imported(file, data)
    assert found[2].text.endswith("\ufffd가 남았나요")
    assert [loss.line for loss in outcome.skipped] == [3]


def test_western_text_is_read_with_a_warning(file):
    found, outcome = imported(file, as_json([said("user", "Grüße, café")]).encode("cp1252"))
    assert found[0].text == "Grüße, café"
    assert "Windows-1252" in outcome.warnings[0]


def test_another_encoding_is_asked_for_rather_than_misread(file):
    data = as_json([said("user", "在庫はいくつありますか")]).encode("shift_jis")
    with pytest.raises(InvalidInput, match="--encoding"):
        imported(file, data)
    assert imported(file, data, encoding="shift_jis")[0][0].text == "在庫はいくつありますか"


@pytest.mark.parametrize("name", ["klingon", "hex"])
def test_an_unknown_encoding_is_refused(file, name):
    with pytest.raises(InvalidInput, match="not a text encoding"):
        imported(file, STOCK, encoding=name)


@pytest.mark.parametrize("lost", [1, 2])
def test_utf8_cut_inside_a_character_is_not_taken_for_another_encoding(memory, file, lost):
    file.write_bytes("21:35:12 시작\n21:35:13 끝".encode()[:-lost])
    imported = import_files(memory, file)
    assert imported.warnings == [] and [loss.line for loss in imported.skipped] == [2]

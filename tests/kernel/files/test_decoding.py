import codecs

import pytest

from kernel import InvalidInput, import_files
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
    assert outcome.skipped == [] and bool(outcome.warnings) == ("cp949" in way)


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp949", "치 네"),
        ("cp949", "똠얌꿍 두 그릇"),
        ("gbk", "我的订单在哪里"),
        ("big5", "請問我的訂單在哪裡"),
        ("shift_jis", "注文をキャンセルしてください。"),
        ("cp1250", "Kde je moje objednávka? Děkuji"),
        ("cp1251", "Где мой заказ?"),
        ("cp1252", "Grüße, café"),
    ],
)
def test_an_older_encoding_is_detected_and_named(file, encoding, text):
    found, outcome = imported(file, as_json([said("user", text)]).encode(encoding))
    assert found[0].text == text
    assert "If that is wrong, pass --encoding" in outcome.warnings[0]


def test_cp949_that_first_shows_late_in_a_file_is_read(file):
    messages = [said("user", "x" * 300_000), said("assistant", "재고 없음")]
    assert imported(file, as_lines(messages).encode("cp949"))[0][-1].text == "재고 없음"


@pytest.mark.parametrize("encoding", ["utf-8", "cp949", "utf-16"])
def test_a_character_may_lie_across_two_reads(file, encoding):
    text = "주문하신 상품의 재고가 있습니다. " * 20_000
    assert imported(file, as_json([said("user", text)]).encode(encoding))[0][0].text == text


def test_only_a_newline_ends_a_line(file):
    text = "a\u2028b\u2029c\x85d"
    assert imported(file, as_lines([said("user", text)]))[0][0].text == text


@pytest.mark.parametrize("cut", range(1, 9))
def test_a_line_cut_inside_a_character_costs_only_itself(file, cut):
    before = as_lines([said("user", "재고가 몇 개 남았나요?")] * 30).encode()
    half = '{"role": "user", "content": "재고가'.encode()[:-cut]
    data = before + half + b"\n" + as_lines([said("user", "café")]).encode()
    found, outcome = imported(file, data)
    assert [event.text for event in found[-2:]] == ["재고가 몇 개 남았나요?", "café"]
    assert [loss.line for loss in outcome.skipped] == [31]


def test_a_broken_byte_is_replaced_and_reported(file):
    data = as_lines([*talk(1, "\ufffd"), said("user", "재고가 남았나요")]).encode()
    found, outcome = imported(file, data.replace(b"\xea", b"\xff", 1), encoding="utf-8")
    assert found[2].text.endswith("\ufffd가 남았나요")
    assert [loss.line for loss in outcome.skipped] == [3]


def test_a_named_encoding_overrides_the_detected_one(file):
    found, outcome = imported(
        file, as_json([said("user", "ㅋㅋ")]).encode("cp949"), encoding="cp949"
    )
    assert (found[0].text, outcome.warnings) == ("ㅋㅋ", [])


@pytest.mark.parametrize("name", ["klingon", "hex"])
def test_an_unknown_encoding_is_refused(file, name):
    with pytest.raises(InvalidInput, match="not a text encoding"):
        imported(file, STOCK, encoding=name)


@pytest.mark.parametrize("lost", [1, 2])
def test_utf8_cut_inside_a_character_is_not_taken_for_another_encoding(memory, file, lost):
    file.write_bytes("21:35:12 시작\n21:35:13 끝".encode()[:-lost])
    imported = import_files(memory, file)
    assert imported.warnings == [] and [loss.line for loss in imported.skipped] == [2]

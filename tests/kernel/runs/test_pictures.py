"""What a tool returns reaches the model as media, whatever its shape."""

import base64

import pytest
from google.genai.types import Part
from mcp.types import CallToolResult, ImageContent, TextContent

import kernel
import projections
from kernel import Media, Reply, ToolCall, UserTurn
from kernel.formats import FORMATS
from kernel.values import plain
from tests.pictures import pdf, png

PNG = png()
URL = f"data:image/png;base64,{PNG.data}"
MCP = {"type": "image", "data": PNG.data, "mimeType": "image/png"}
TEXT = {"type": "text", "text": "$5 off"}
SOURCE = {"type": "base64", "media_type": "image/png", "data": PNG.data}
SHAPES = {
    "list": ["$5 off", PNG],
    "anthropic": [TEXT, {"type": "image", "source": SOURCE}],
    "chat": [TEXT, {"type": "image_url", "image_url": {"url": URL}}],
    "responses": [{**TEXT, "type": "input_text"}, {"type": "input_image", "image_url": URL}],
    "gemini": [
        Part(text="$5 off"),
        Part.from_bytes(data=base64.b64decode(PNG.data), mime_type="image/png"),
    ],
    "mcp dict": {"content": [TEXT, MCP], "isError": False},
    "mcp object": CallToolResult(content=[TextContent(**TEXT), ImageContent(**MCP)]),
    "bytes": ["$5 off", base64.b64decode(PNG.data)],
}


@pytest.fixture
def chat():
    with kernel.open(":memory:") as log:
        yield log.session("s")


def result_of(chat, value):
    chat.append(UserTurn("Go."), Reply(""), ToolCall("look", {}, "c1"))
    chat.run_tools({"look": lambda: value})
    return list(chat.events())[-1].event


def replayed(chat, value):
    for given in value, "ran twice":
        with chat.run("Go.", key="once"):
            got = chat.call(lambda given=given: given)
    return got


@pytest.mark.parametrize("slip", [("image/jpeg", PNG.data), ("image/png", PNG.data.encode())])
def test_a_wrong_type_or_base64_as_bytes_still_gives_the_picture(chat, slip):
    assert result_of(chat, Media("image", *slip)).media == (PNG,)


def test_the_bytes_of_a_webp_are_a_picture(chat):
    (media,) = result_of(chat, b"RIFF\x24\0\0\0WEBPVP8 " + bytes(24)).media
    assert (media.kind, media.mime) == ("image", "image/webp")


@pytest.mark.parametrize("shape", SHAPES)
def test_a_picture_is_stored_once_and_sent_as_media(chat, shape):
    result = result_of(chat, SHAPES[shape])
    assert (result.output, result.media) == ("$5 off", (PNG,))
    assert repr(result).count(PNG.data) == 1
    made = projections.context(chat)
    assert PNG.data not in made.transcript()
    assert all(str(made.to(format)).count(PNG.data) == 1 for format in FORMATS)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_replayed_call_gives_back_the_shape_that_was_returned(chat, shape):
    value = SHAPES[shape]
    assert replayed(chat, value) == (value if shape == "list" else plain(value))


def test_data_around_a_picture_stays_data_on_each_backend(log):
    value = {"title": "Cart", "shot": PNG, "bill": pdf(1)}
    result = result_of(log.session("a"), value)
    assert result.output == {"title": "Cart", "shot": "[image]", "bill": "[document]"}
    assert result.media == (PNG, pdf(1))
    assert replayed(log.session("b"), value) == value
    assert log.verify().ok


@pytest.mark.parametrize(
    "value",
    [
        [{"type": "image", "url": "https://a.example/hit.png"}],
        {"type": "file", "data": "readme12", "name": "a"},
        {"kind": "image", "mime": "image/png", "url": "https://a.example/hit.png"},
        {"type": "image", "data": "not base64!", "mimeType": "image/png"},
        {"type": "document", "source": {"name": "Wiki", "url": "https://a.example/b"}},
        {"type": ["image"], "content": [TEXT]},
        b"no picture at all",
    ],
)
def test_data_that_only_resembles_a_picture_is_left_alone(chat, value):
    result = result_of(chat, value)
    assert (result.output, result.media, result.wire) == (plain(value), (), None)


def test_an_mcp_error_with_a_picture_is_still_an_error(chat):
    result = result_of(chat, {"content": [TEXT, MCP], "isError": True})
    assert result.failed and result.media == (PNG,)


def test_a_person_can_settle_a_call_with_a_picture(chat):
    linked = Media("image", url="https://a.example/b.png")
    chat.append(UserTurn("Go."), Reply(""), ToolCall("look", {}))
    assert chat.settle(3, output=linked).event.media == (linked,)


def test_a_picture_too_large_to_store_is_named_and_the_text_stays():
    with kernel.open(":memory:", max_event_bytes=2000) as log:
        result = result_of(log.session(), ["The cart.", Media("image", "image/png", "A" * 4000)])
    assert result.clipped and result.text.startswith("The cart.") and "1 attachment" in result.text


def test_a_secret_beside_a_picture_is_masked():
    key = "sk-ant-api03-" + "Ab3dE9" * 8
    with kernel.open(":memory:", redact=True) as log:
        result = result_of(log.session(), [f"The key is {key}", PNG])
    assert key not in repr(result) and result.media == (PNG,)

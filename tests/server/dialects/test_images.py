import msgspec
import pytest

from ktlite.server.backend import ImagePart
from ktlite.server.dialects.chat_request import ChatBody
from ktlite.server.dialects.content import omission
from ktlite.server.dialects.messages_request import MessagesBody
from ktlite.server.dialects.responses_request import ResponsesBody

DATA = "iVBORw0KGgo="
URL = f"data:image/png;base64,{DATA}"
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": DATA}}


def read(kind, **body):
    return msgspec.convert(body, kind).job().requests[0].prompt


@pytest.mark.parametrize(
    ("part", "data", "inside"),
    [
        ({"type": "image_url", "image_url": {"url": URL, "detail": "low"}}, URL, ""),
        ({"type": "image_url", "image_url": URL}, URL, ""),
        ({"type": "input_image", "file_id": "f"}, "", ""),
        (IMAGE, DATA, ""),
        ({"type": "image", "source": {"type": "url", "url": "https://a.invalid"}}, "https://a.invalid", ""),
        ({"type": "image", "data": DATA, "mimeType": "image/png"}, DATA, ""),
        ({"type": "input_file", "file_data": URL}, URL, ""),
        ({"type": "file", "file": {"file_data": URL}}, URL, ".file"),
        ({"type": "resource", "resource": {"blob": DATA, "mimeType": "image/png"}}, DATA, ".resource"),
    ],
)
def test_an_image_is_found_in_each_kind_of_part(part, data, inside):
    (message,) = read(ChatBody, messages=[{"role": "user", "content": ["See", part]}]).messages
    note = omission(part["type"])
    assert message.parts == ("See", ImagePart(data, f"messages[0].content[1]{inside}", note))
    assert message.content == f"See\n\n{note}"


@pytest.mark.parametrize("part", [{"image_url": {"url": URL}}, {"image_url": URL, "uuid": "a"}, {"image": URL}])
def test_an_image_without_a_type_is_not_shown_as_its_base64(part):
    own_data = {"image": "debian:12"}
    (message,) = read(ChatBody, messages=[{"role": "user", "content": [part, own_data]}]).messages
    assert message.parts == (ImagePart(URL, "messages[0].content[0]", omission("image")), '{"image":"debian:12"}')


def test_ollamas_images_share_one_note():
    conversation = read(ChatBody, messages=[{"role": "user", "content": "See", "images": [DATA, URL]}])
    assert [(image.data, image.place[11:]) for image in conversation.images] == [
        (DATA, ".images[0]"),
        (URL, ".images[1]"),
    ]
    assert conversation.messages[0].content == f"See\n\n{omission('image')}"


def test_only_users_and_tools_show_images():
    turns = [{"role": role, "content": [IMAGE]} for role in ("system", "assistant", "user")]
    for conversation in (
        read(ChatBody, messages=turns),
        read(MessagesBody, messages=turns),
        read(ResponsesBody, input=turns),
    ):
        assert [image.place.partition("[")[2] for image in conversation.images] == ["2].content[0]"]
        assert {message.content for message in conversation.messages} == {omission("image")}


@pytest.mark.parametrize(("content", "first"), [(["No", IMAGE], "Error: No"), ([IMAGE], "Error: ")])
def test_a_failed_call_keeps_its_image_and_says_that_it_failed(content, first):
    result = {"type": "tool_result", "is_error": True, "content": content}
    (message,) = read(MessagesBody, messages=[{"role": "user", "content": [result]}]).messages
    assert (message.parts[0], message.parts[1].data) == (first, DATA)
    assert message.content == "Error: " + "\n\n".join([*content[:-1], omission("image")])


def test_a_computers_screenshot_is_an_image_and_not_its_base64_as_text():
    item = {"type": "computer_call_output", "call_id": "a", "output": {"type": "computer_screenshot", "image_url": URL}}
    (message,) = read(ResponsesBody, input=[item]).messages
    assert message.parts == (ImagePart(URL, "input[0].output", omission("computer_screenshot")),)

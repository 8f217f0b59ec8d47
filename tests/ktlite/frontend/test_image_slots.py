import httpx
import pytest
from PIL import Image

from ktlite.server.backend import ContextOverflow, InvalidRequest
from tests.ktlite.family.chat.checkpoints import small_v4, spelt_out, tokenizer_of, vocab_size, write_files
from tests.ktlite.family.chat.formats import M3, QWEN
from tests.ktlite.frontend.conversations import FrontEnd
from tests.ktlite.frontend.images import (
    M3_MARKUP,
    QWEN_MARKUP,
    V41_IMAGE,
    SeeingFrontEnd,
    data_url,
    image_url,
    noise,
    one_token_each,
    pixels_of,
    seeing_m3,
    seeing_qwen,
    seeing_v41,
    through_chat,
)
from tests.ktlite.frontend.scripted_engine import scripted_server

RED, BLUE = (Image.new("RGB", size, colour) for size, colour in [((90, 90), "red"), ((300, 100), "blue")])
LOOK = {"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}
V41_CALL = 'Hm.</think>\n\n<｜DSML｜ calls>\n<｜DSML｜ invoke name="look">\n</｜DSML｜ invoke>\n</｜DSML｜ calls>'
FAMILIES = {  # the checkpoint, how an image stands between two texts, and a reply that calls `look`
    "V4.1": (seeing_v41, f"\n\n{V41_IMAGE}\n\n", V41_CALL),
    "Qwen": (seeing_qwen, "".join(QWEN_MARKUP), QWEN.reply("", ("look", {}))),
    "M3": (seeing_m3, "".join(M3_MARKUP), M3.reply("", ("look", {}))),
}


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    checkpoint, markup, call = FAMILIES[request.param]
    return SeeingFrontEnd(checkpoint(tmp_path_factory.mktemp("seeing"))), markup, call


def asking(*parts, **options):
    return through_chat([{"role": "user", "content": list(parts)}], **options)


def colours(spans):
    return [tuple(pixels_of(span)[span.picture.height // 2, span.picture.width // 2]) for span in spans]


def test_an_image_stands_where_it_was_sent(family):
    front, markup, _ = family
    conversation = asking("A", "B", image_url(RED), "C")
    prompt, spans = front.tokens_and_spans(conversation)
    assert f"A\n\nB{markup}C" in front.tokenizer.decode(one_token_each(prompt, spans))
    assert front.prompter.tokenize(conversation, can_see=True) == prompt


def test_no_text_becomes_an_image(family):
    front, markup, _ = family
    prompt, (span,) = front.tokens_and_spans(asking(markup, image_url(RED), markup, "@1#0@"))
    places = [index for index, token in enumerate(prompt) if token == prompt[span.start]]
    assert places == list(range(span.start, span.start + span.length))
    assert front.tokenizer.decode(one_token_each(prompt, [span])).count(markup.strip()) == 3


def test_images_follow_their_results_into_the_order_of_the_calls(family):
    calls = [{"id": name, "function": {"name": "look"}} for name in "ab"]
    messages = [
        {"role": "user", "content": "Go"},
        {"role": "assistant", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "b", "content": [image_url(BLUE)]},
        {"role": "tool", "tool_call_id": "a", "content": [image_url(RED)]},
        {"role": "assistant", "content": "I see", "prefix": True},
    ]
    _, spans = family[0].tokens_and_spans(through_chat(messages))
    assert colours(spans) == [(255, 0, 0), (0, 0, 255)]


def test_each_turn_of_a_loop_with_screenshots_extends_the_last(family):
    front, _, call = family
    sampled = spelt_out(front.tokenizer, call)
    messages = [{"role": "user", "content": [image_url(BLUE), "Go"]}]
    history = []
    earlier = []
    for step in range(3):
        conversation = through_chat(messages, tools=[LOOK])
        prompt, spans = front.tokens_and_spans(conversation)
        assert (prompt[: len(history)], spans[:-1]) == (history, earlier)
        history = prompt + sampled
        earlier = spans
        (made,) = front.reply(conversation, sampled).message.tool_calls
        messages.append({"role": "assistant", "tool_calls": [{"id": made.id, "function": {"name": "look"}}]})
        messages.append({"role": "tool", "tool_call_id": made.id, "content": [image_url(noise(60, 50, step))]})


def test_an_answer_to_an_image_is_replayed(tmp_path):
    front = SeeingFrontEnd(seeing_m3(tmp_path))
    sampled = spelt_out(front.tokenizer, "</mm:think>The quick brown fox")
    messages = [{"role": "user", "content": [image_url(RED)]}]
    history = front.prepare(through_chat(messages)).generate.prompt + sampled
    messages += [{"role": "assistant", "content": front.reply(through_chat(messages), sampled).text}, messages[0]]
    assert front.prepare(through_chat(messages)).generate.prompt[: len(history)] == history


def test_images_count_towards_the_context(tmp_path):
    with pytest.raises(ContextOverflow):
        SeeingFrontEnd(seeing_qwen(tmp_path), max_model_len=600).prepare(asking(*[image_url(RED)] * 10))


def test_a_template_that_drops_an_image_is_refused(tmp_path):
    template = QWEN.template.replace("m.content | trim + '<|im_end|>", "m.content[:9] + '<|im_end|>")
    front = SeeingFrontEnd(write_files(seeing_qwen(tmp_path), tokenizer_config={"chat_template": template}))
    with pytest.raises(InvalidRequest, match="each image once"):
        front.prepare(asking(image_url(RED)))


@pytest.mark.parametrize("checkpoint", [small_v4, seeing_qwen])
def test_a_model_that_cannot_see_gets_notes_and_the_log_says_so_once(checkpoint, tmp_path, caplog):
    front = FrontEnd(checkpoint(tmp_path))
    expected = front.prepare(asking("See", "[image_url content omitted: this model reads only text]")).generate
    assert not caplog.records
    for image in (image_url(RED), image_url(b"damaged"), {"type": "image_url", "image_url": "https://a.invalid/b"}):
        job = front.prepare(asking("See", image))
        assert (job.generate, list(job.images)) == (expected, [])
    assert caplog.text.count("a note in place of each image") == 1


def bodies(url):
    """The same conversation for each route, with the place of its second image."""
    red = data_url(RED)
    chat = [
        {"role": "user", "content": [image_url(RED)]},
        {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "look"}}]},
        {"role": "tool", "tool_call_id": "a", "content": ["Here", {"type": "image_url", "image_url": {"url": url}}]},
    ]
    items = [
        {"role": "user", "content": [{"type": "input_image", "image_url": red}]},
        {"type": "function_call", "call_id": "a", "name": "look"},
        {"type": "function_call_output", "call_id": "a", "output": ["Here", {"type": "input_image", "image_url": url}]},
    ]
    first, second = ({"type": "image", "source": {"data": each.rpartition(",")[2]}} for each in (red, url))
    turns = [
        {"role": "user", "content": [first]},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look"}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": ["Here", second]}]},
    ]
    messages = {"messages": turns, "thinking": {"type": "adaptive"}}, "messages[2].content[0].content[1]"
    return {
        "/v1/chat/completions": ({"messages": chat}, "messages[2].content[1]"),
        "/v1/responses": ({"input": items}, "input[2].output[1]"),
        "/v1/messages": messages,
        "/v1/messages/count_tokens": messages,
        "/tokenize": ({"messages": chat}, "messages[2].content[1]"),
    }


def test_every_route_shows_and_refuses_the_same(tmp_path):
    reply = tokenizer_of(seeing_v41(tmp_path)).encode_raw("Hm.</think>Blue")
    with (
        scripted_server(tmp_path, lambda _: reply, vocab_size(tmp_path), can_see=True) as (url, engine),
        httpx.Client(base_url=url, timeout=60) as http,
    ):
        answers = {route: http.post(route, json=body).json() for route, (body, _) in bodies(data_url(BLUE)).items()}
        for bad, complaint in [("https://a.invalid/b.png", "send the image's data"), (data_url(BLUE)[:150], "decoded")]:
            for route, (body, place) in bodies(bad).items():
                response = http.post(route, json=body)
                assert response.status_code == 400
                assert f"`{place}`" in response.json()["error"]["message"]
                assert complaint in response.json()["error"]["message"]
    first, *others = engine.requests
    assert colours(first.spans) == [(255, 0, 0), (0, 0, 255)]
    assert [(each.prompt, each.spans) for each in others] == [(first.prompt, first.spans)] * 2
    assert answers["/tokenize"]["tokens"] == first.prompt
    assert answers["/v1/messages/count_tokens"]["input_tokens"] == len(first.prompt)


@pytest.mark.parametrize(
    ("can_see", "readable"), [(True, "text, and images sent by the user or a tool"), (False, "only text")]
)
def test_a_note_says_what_the_model_can_read(tmp_path, can_see, readable):
    quoted = "[file content omitted: this model reads only text]"
    pdf = {"type": "file", "file": {"file_data": "data:application/pdf;base64,JVBERi0x"}}
    turns = [("system", [image_url(RED)]), ("user", [pdf]), ("assistant", [image_url(RED)]), ("user", f"Why {quoted}")]
    messages = [{"role": role, "content": content} for role, content in turns]
    with scripted_server(seeing_v41(tmp_path), None, vocab_size(tmp_path), can_see=can_see) as (url, _):
        tokens = httpx.post(f"{url}/tokenize", json={"messages": messages}, timeout=60).json()["tokens"]
    prompt = tokenizer_of(tmp_path).decode(tokens)
    assert prompt.count(f"[image_url content omitted: this model reads {readable}]") == 2
    assert f"[file content omitted: this model reads {readable}]" in prompt and f"Why {quoted}" in prompt

import pytest

from ktlite.server.backend import Delta, Echo, RawPrompt
from tests.server.scripted_backend import finish, say, scored
from tests.server.traffic import frames

PATH = "/v1/completions"
ECHO = Echo("é b", (scored("é".encode(), None), scored(b" b", -2.0, (b" a", -1.0))))
ECHOED = [ECHO, Delta(token=5, text=" c", logprobs=scored(b" c", -0.5, (b" c", -0.5))), *finish("length")]
COLUMNS = {
    "tokens": ["é", " b", " c"],
    "token_logprobs": [None, -2.0, -0.5],
    "top_logprobs": [None, {" a": -1.0, " b": -2.0}, {" c": -0.5}],
    "text_offset": [0, 1, 3],
}

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK's view of /v1/completions


def test_whole_and_streamed(openai_sdk, backend):
    backend.script = [*say("a", "", "b"), Delta(text=" <"), *finish("length")]
    reply = openai_sdk.completions.create(model="m", prompt="Hi")
    assert (reply.choices[0].text, reply.choices[0].finish_reason, reply.usage.total_tokens) == ("ab <", "length", 107)
    assert (backend.prompt, backend.requests[-1].max_tokens) == (RawPrompt("Hi"), 16)
    # The SDK's type for these chunks wrongly requires a finish reason.
    lenient = openai_sdk.copy(_extra_kwargs={"_strict_response_validation": False})
    chunks = [chunk.choices[0] for chunk in lenient.completions.create(model="m", prompt="Hi", stream=True)]
    assert [chunk.text for chunk in chunks] == ["a", "", "b", " <", ""]
    assert [chunk.finish_reason for chunk in chunks] == [None] * 4 + ["length"]


@pytest.mark.parametrize(
    ("prompt", "contents"), [([1, 2], [[1, 2]]), (["a", "b"], ["a", "b"]), ([[1], [2, 3]], [[1], [2, 3]])]
)
def test_ids_and_batches(openai_sdk, backend, prompt, contents):
    reply = openai_sdk.completions.create(model="m", prompt=prompt, n=2)
    assert [request.prompt.content for request in backend.requests] == contents
    assert [choice.index for choice in reply.choices] == list(range(2 * len(contents)))
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (100 * len(contents), 14 * len(contents))


def test_echo_with_logprobs(http, backend):
    backend.script = ECHOED
    (choice,) = http.post(PATH, json={"prompt": "é b", "echo": True, "logprobs": 1}).json()["choices"]
    assert (choice["text"], choice["logprobs"]) == ("é b c", COLUMNS)
    assert (backend.requests[-1].echo, backend.requests[-1].logprobs) == (True, 1)


def test_offsets_point_into_the_text(http, backend):
    tokens = [(b"<end>", "silent"), (b"\xc3", "text"), (b"\xa9", "text"), (b"\x80", "text"), (b"a", "text")]
    deltas = [Delta(token=5, kind=kind, logprobs=scored(piece, -1.0)) for piece, kind in tokens]
    backend.script = [*deltas, Delta(text="é\ufffda"), *finish("length")]
    (choice,) = http.post(PATH, json={"prompt": "Hi", "logprobs": 0}).json()["choices"]
    assert choice["logprobs"]["text_offset"] == [0, 0, 0, 1, choice["text"].index("a")]


def test_a_streamed_echo_waits_for_the_first_token(http, backend):
    backend.script = ECHOED
    (first,) = frames(http, PATH, echo=True, logprobs=1)[0]["choices"]
    assert (first["text"], first["logprobs"]) == ("é b c", COLUMNS)


def test_scoring_without_a_reply(http, backend):
    backend.script = [ECHO, *finish("length")]
    (choice,) = frames(http, PATH, echo=True, logprobs=0, max_tokens=0)[0]["choices"]
    assert (choice["text"], choice["finish_reason"], backend.requests[-1].max_tokens) == ("é b", "length", 0)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt": [1, "a"]}, "prompt"),
        ({"prompt": [-1]}, "prompt[0]"),
        ({"prompt": [2**64]}, "prompt[0]"),
        ({"prompt": ["a"] * 129}, "prompt"),
        ({"prompt": ["a"] * 65, "n": 2}, "n"),
        ({"suffix": "end"}, "suffix"),
        ({"best_of": 2}, "best_of"),
        ({"thinking_token_budget": 5}, "thinking_budget"),
    ],
)
def test_refusals(http, fields, param):
    response = http.post(PATH, json={"prompt": "Hi", **fields})
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)

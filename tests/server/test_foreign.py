"""Other servers' fields, on every generating route."""

import json

import pytest

from ktlite.server.backend import Pattern, ResponseFormat
from ktlite.server.foreign import IgnoredFields
from ktlite.server.limits import MAX_INTEGER, MAX_LOGGED_FIELDS
from tests.server.scripted_backend import WEATHER
from tests.server.traffic import BODIES, HELLO

CONVERSATIONS = [path for path in BODIES if path != "/v1/completions"]


@pytest.fixture
def translate(http, backend):
    def send(path, fields):
        response = http.post(path, json=BODIES[path] | fields)
        assert response.status_code == 200, (fields, response.text)
        return backend.requests[-1]

    return send


@pytest.mark.parametrize("path", BODIES)
def test_other_names_and_wrappers(translate, path):
    for name in ("n_predict", "num_predict", "max_new_tokens", "max_tokens", "max_completion_tokens"):
        assert translate(path, {name: 7.0}).max_tokens == 7
        assert translate(path, {"options": {name: -1}}).max_tokens == MAX_INTEGER
    assert translate(path, {"max_tokens": 3, "n_predict": 7}).max_tokens == 3
    request = translate(path, {"extra_body": {"repeat_penalty": 1.2, "stop": "a"}, "stop_token_ids": [5.0]})
    assert (request.sampling.repetition_penalty, request.stop, request.stop_token_ids) == (1.2, ("a",), (5,))


@pytest.mark.parametrize("path", BODIES)
def test_json_constraints(translate, path):
    for fields in (
        {"guided_json": json.dumps(WEATHER)},
        {"json_schema": WEATHER, "response_format": {"type": "json_object"}},
        {"format": WEATHER, "grammar": ""},
        {"structured_outputs": {"json": WEATHER}},
        {"response_format": {"type": "json_object", "schema": WEATHER}},
    ):
        assert translate(path, fields).prompt.response_format == ResponseFormat(WEATHER)
    for fields in ({"format": "json"}, {"structured_outputs": {"json_object": True}}):
        assert translate(path, fields).prompt.response_format == ResponseFormat()


@pytest.mark.parametrize("path", BODIES)
def test_patterns(translate, path):
    for kind, value, names in (
        ("choices", ("a", "b"), ["guided_choice", "structured_outputs.choice"]),
        ("regex", "a+", ["guided_regex", "regex", "structured_outputs.regex"]),
        ("grammar", 'root ::= "a"', ["guided_grammar", "grammar", "ebnf", "structured_outputs.grammar"]),
    ):
        for name in names:
            outer, _, inner = name.partition(".")
            request = translate(path, {outer: {inner: value} if inner else value})
            assert request.pattern == Pattern(name, **{kind: value})


@pytest.mark.parametrize("path", CONVERSATIONS)
def test_spellings_of_no_thinking(translate, path):
    on = {"reasoning_effort": "high"}
    assert translate(path, on).prompt.thinking is True
    for fields in (
        {"enable_thinking": False},
        {"thinking": False},
        {"think": False},
        {"thinking": {"type": "between_tools"}},
        {"reasoning": {"enabled": False}},
        {"reasoning_effort": "disabled"},
        {"reasoning_budget": 0},
        {"chat_template_kwargs": {"thinking_mode": "chat"}},
        {"extra_body": {"chat_template_kwargs": {"enable_thinking": False}}},
    ):
        assert translate(path, on | fields).prompt.thinking is False, fields


@pytest.mark.parametrize("path", CONVERSATIONS)
def test_spellings_of_a_budget(translate, path):
    for fields in (
        {"thinking": {"type": "enabled", "budget_tokens": 9}},
        {"thinking_token_budget": 9},
        {"reasoning": {"max_tokens": 9}},
        {"custom_params": {"thinking_budget": 9}},
    ):
        prompt = translate(path, fields).prompt
        assert (prompt.thinking, prompt.reasoning_budget) == (True, 9)
    assert translate(path, {"reasoning_budget": -1}) == translate(path, {})


@pytest.mark.parametrize("path", CONVERSATIONS)
def test_spellings_of_continuing(translate, path):
    key = "input" if path == "/v1/responses" else "messages"
    begun = {"role": "assistant", "content": "1. The"}
    assert translate(path, {key: [*HELLO, begun | {"prefix": True}]}).prompt.continue_final_message
    assert translate(path, {key: [*HELLO, begun], "continue_final_message": True}).prompt.continue_final_message


@pytest.mark.parametrize("path", BODIES)
def test_what_would_change_the_reply_is_refused_by_name(http, path):
    for fields, param in (
        ({"mirostat": 2}, "mirostat"),
        ({"options": {"typical_p": 0.5}}, "typical_p"),
        ({"bad_words": ["a"]}, "bad_words"),
        ({"repeat_penalty": 1.1, "repeat_last_n": 64}, "repeat_last_n"),
        ({"skip_special_tokens": False}, "skip_special_tokens"),
        ({"web_search_options": {}}, "web_search_options"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structured_outputs.structural_tag"),
        ({"chat_template_kwargs": {"drop_thinking": False}}, "chat_template_kwargs.drop_thinking"),
        ({"guided_json": "not JSON"}, "guided_json"),
        ({"guided_json": WEATHER, "regex": "a"}, "regex"),
        ({"regex": "a" * 300_000}, "regex"),
    ):
        response = http.post(path, json=BODIES[path] | fields)
        assert response.status_code == 400 and f"`{param}`" in response.json()["error"]["message"]


@pytest.mark.parametrize("path", BODIES)
def test_neutral_values_are_accepted(translate, path):
    neutral = {"mirostat": 0, "mirostat_tau": 5, "typical_p": 1.0, "top_n_sigma": -1, "dry_multiplier": 0.0, "n": 1}
    neutral |= {"repeat_last_n": 64, "bad_words": [], "logit_bias": [], "skip_special_tokens": True, "lora_path": None}
    assert translate(path, neutral) == translate(path, {})


def test_unknown_fields_are_logged_once_as_text(serve, caplog):
    http = serve()
    body = {"messages": [{**HELLO[0], "mood": 1, "cache_control": {}}], "a\nb\x1b%s": 1, "absent": None}
    for _ in range(2):
        assert http.post("/v1/chat/completions", json=body).status_code == 200
    first, second = (record.getMessage() for record in caplog.records if record.name == "ktlite.server.foreign")
    assert "'messages.mood'" in first and r"'a\nb\x1b%s'" in second


def test_the_log_of_unknown_fields_is_bounded(caplog):
    ignored = IgnoredFields()
    for index in range(2 * MAX_LOGGED_FIELDS):
        ignored.log(f"{index}" + "x" * 1000)
    assert len(caplog.records) == MAX_LOGGED_FIELDS and max(map(len, caplog.messages)) < 200

"""The grammars of MiniMax's and Qwen's calls. What they allow must be read back as something that fits the schema."""

import dataclasses
import json
import random

import pytest
from msgspec.structs import replace

from ktlite.family.chat.json_text import to_json
from ktlite.server.backend import InvalidRequest, RawPrompt, ResponseFormat, Tool
from tests.ktlite.family.chat.formats import FORMATS, M3, MARK, QWEN
from tests.ktlite.frontend.conversations import GREP, READ, TOOLS, chat, schema
from tests.ktlite.frontend.sampler import Sampler

STRING = {"type": "string"}
DIGIT = {"type": "integer", "minimum": 1, "maximum": 9}
NODE = schema(["size"], size=DIGIT, next={"$ref": "#/$defs/node"}) | {"additionalProperties": False}
SHAPES = [schema(["kind", name], kind={"const": name}, **{name: DIGIT}) for name in ("dot", "line")]
# A schema, values that must be allowed, and values that must not.
MEMBERS = {
    "text": (STRING, ["", "null", "\n a </parameter> <function=f>\n<parameter=mode>\n"], []),
    "mode": ({"type": "string", "enum": ["fast", "slow <é>", ""]}, ["slow <é>", ""], ["slow"]),
    "code": ({"type": "string", "pattern": "^[A-C]{2}$"}, ["AB"], ["ABC", '"AB"']),
    "link": ({"type": "string", "pattern": "^a/", "minLength": 3, "maxLength": 5}, ["a/b\n"], ["a/", "a/bcde", "b/c"]),
    "long": ({"type": "string", "minLength": 1, "maxLength": 100_000}, ["a</parameter>b"], [""]),
    "found": ({"type": "string", "pattern": "[>}]", "maxLength": 100_000}, ["é\n</param <b>\n<"], ["a"]),
    "none": ({"type": "array", "maxItems": 0}, [[]], [[1]]),
    "day": ({"type": "string", "format": "date"}, ["2027-01-31"], ["2027-02-31"]),
    "maybe": ({"type": ["string", "null"], "maxLength": 2}, [None, "nu"], ["nul"]),
    "either": (
        {"anyOf": [STRING | {"maxLength": 100_000}, DIGIT, {"type": "array", "items": DIGIT}]},
        ["a", 7, [1]],
        [10, [10]],
    ),
    "id": ({"type": ["string", "integer"], "minLength": 3}, ["3f2a", 1], ["3f"]),
    "flag": ({"type": "boolean"}, [True], ["yes"]),
    "chain": ({"$ref": "#/$defs/node"}, [{"size": 1, "next": {"size": 2}}], [{"size": 1, "next": {}}]),
    "digits": ({"type": "array", "items": DIGIT, "minItems": 1, "maxItems": 2}, [[1, 2]], [[], [1, 2, 3]]),
    "shape": ({"oneOf": SHAPES}, [{"kind": "line", "line": 1}], [{"kind": "line", "dot": 1}]),
    "counts": ({"type": "object", "additionalProperties": DIGIT}, [{}, {"a b": 1}], [{"a": 0}]),
    "inner": ({"anyOf": [schema(["a"], a={"type": ["boolean", "null"]}), DIGIT]}, [{"a": None}], [{"a": 3}]),
    "any": ({}, ["a", {"k": [1]}], []),
}
PARAMETERS = schema([], **{name: member for name, (member, _, _) in MEMBERS.items()}) | {"$defs": {"node": NODE}}
PLAN = Tool(name="plan", strict=True, parameters=PARAMETERS | {"additionalProperties": False})
CALL = ("read_file", {"path": "a", "limit": 2})


def sampler_for(chat_format, folder):
    front = Sampler(chat_format(folder))
    front.format = chat_format
    return front


@pytest.fixture(scope="module", params=FORMATS)
def front(request, tmp_path_factory):
    return sampler_for(FORMATS[request.param], tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize("name", MEMBERS)
def test_a_value_is_allowed_as_the_model_writes_it_if_it_fits(front, name):
    conversation = chat(tools=(PLAN,))
    generate = front.prepare(conversation).generate
    _, good, bad = MEMBERS[name]
    for value in good + bad:
        text = front.format.reply("So.", ("plan", {name: value}))
        assert front.follows(generate, text) == any(value is each for each in good), text
    for value in good:
        reply = front.reply(conversation, front.format.reply("So.", ("plan", {name: value})))
        assert (reply.text, reply.repairs) == ("So.", {})
        assert reply.calls in ([("plan", {name: value})], [("plan", {})] if value is None else None)


def test_qwen_may_write_pythons_words_where_they_fit(tmp_path):
    """Qwen3.5's template writes them, so it is what the model has learnt."""
    members = {
        "flag": ({"type": "boolean"}, [True, False]),
        "off": ({"const": False}, [False]),
        "size": ({"anyOf": [DIGIT, {"type": "null"}]}, [None]),
        "mode": ({"enum": ["a", True, None]}, [True, None]),
        "bit": ({"enum": [0, 1]}, []),
    }
    parameters = schema([], **{name: member for name, (member, _) in members.items()})
    front = sampler_for(QWEN, tmp_path)
    conversation = chat(tools=(Tool(name="set", strict=True, parameters=parameters),))
    generate = front.prepare(conversation).generate
    for name, (_, fitting) in members.items():
        for value in True, False, None:
            text = QWEN.reply("", ("set", {name: repr(value)}))
            assert front.follows(generate, text) == (value in fitting), text
            if value in fitting:
                assert front.reply(conversation, text).calls == [("set", {name: value})]


def babble(front, conversation, seed):
    """Random tokens within the grammar, which now and then spell out a tag if they may."""
    rng = random.Random(seed)
    tags = [*front.tokenizer.controls, "\n</parameter>\n</", "</parameter>\n<", "<parameter=text>", "}", "]", '"', ">"]
    liked = [front.tokenizer.encode_raw(tag) for tag in tags]
    generate = front.prepare(conversation).generate
    constraint, _ = front.start(generate)
    tokens = []
    wanted = []
    while True:
        allowed = front.allowed(constraint)
        if not wanted or wanted[0] not in allowed:
            possible = [each for each in liked if each[0] in allowed]
            wanted = list(rng.choice(possible)) if possible and rng.random() < 0.5 else [rng.choice(allowed)]
        if wanted[0] in generate.stop_tokens:
            return front.checked_reply(conversation, tokens)
        tokens.append(wanted.pop(0))
        constraint.accept(tokens[-1])


def test_any_sampling_of_a_forced_call_fits_its_schema(front):
    tool = replace(PLAN, parameters=PLAN.parameters | {"required": list(MEMBERS)})
    # llguidance's own grammar for the schema is the judge.
    as_json = front.prepare(RawPrompt("a", response_format=ResponseFormat(tool.parameters))).generate
    for seed in range(6):
        conversation = chat(tools=(tool,), tool_choice="required", parallel_tool_calls=seed > 4)
        reply = babble(front, conversation, seed)
        assert (reply.text, reply.finish.reason, reply.repairs) == ("", "tool_calls", {}), reply.text
        for _, arguments in reply.calls:
            assert arguments.keys() == MEMBERS.keys()
            assert front.follows(as_json, to_json({name: arguments[name] for name in MEMBERS}).replace("\x7f", "?"))


def test_a_response_format_follows_the_reasoning(front):
    conversation = chat(response_format=ResponseFormat(schema(["size"], size=DIGIT) | {"additionalProperties": False}))
    assert front.permits(conversation, front.format.reply('{"size": 3}'))
    assert not front.permits(conversation, front.format.reply("No."))
    for seed in range(4):
        assert json.loads(babble(front, conversation, seed).text)["size"] in range(1, 10)
    # Under a grammar only the token ends the reasoning.
    thought = front.format.reply("still thinking").removeprefix(front.format.first_words)
    raw = front.tokenizer.encode_raw
    sampled = raw(front.format.first_words) + front.tokenizer.encode_plain([thought])[0]
    assert front.reply(conversation, sampled + raw(front.format.end_of_reasoning + "{}")).text == "{}"


def test_calls_may_be_required_or_single(front):
    required = chat(tools=TOOLS, tool_choice="required")
    replies = [front.format.reply("", CALL), front.format.reply("", CALL, ("grep", {})), front.format.reply("No.")]
    assert [front.permits(required, reply) for reply in replies] == [True, True, False]
    single = replace(required, parallel_tool_calls=False)
    assert [front.permits(single, reply) for reply in replies] == [True, False, False]


def test_a_strict_tool_leaves_text_and_the_other_tools_free(front):
    conversation = chat(tools=(replace(READ, strict=True), GREP))
    assert front.permits(conversation, front.format.reply("No call, as 2 < 3."))
    assert front.permits(conversation, front.format.reply("So.", CALL, ("grep", {"x": [1, {"y": 2}]})))
    assert not front.permits(conversation, front.format.reply("", ("read_file", {"limit": 1})))
    assert not front.permits(conversation, front.format.reply("", ("other", {})))


def test_no_spelling_of_a_call_gets_around_the_grammar(front):
    conversation = chat(tools=(replace(READ, strict=True),))
    generate = front.prepare(conversation).generate
    unfit = front.format.answer("", ("read_file", {"path": "a", "limit": "many"}))
    lead = front.tokenizer.encode_raw(front.format.reply("So.\n"))
    for text in (unfit, unfit.replace("call>", "call >", 1), unfit.strip().partition("\n")[2]):
        tokens = lead + front.tokenizer.encode_plain([text])[0]
        constraint, _ = front.start(generate)
        allowed = all(token in front.allowed(constraint) and not constraint.accept(token) for token in tokens)
        assert not allowed or front.reply(conversation, tokens).calls == [], text


@pytest.mark.parametrize(
    ("parameters", "cause"),
    [
        (schema(["a>b"]), "cannot hold the name"),
        (schema([], x={"type": "string", "format": "odd"}), "format"),
        (schema([], x={"type": "string", "pattern": "^(?!x)"}), "look-ahead"),
        (schema([], x={"type": "array", "uniqueItems": True}), "uniqueItems"),
        (schema([], x={"oneOf": [STRING, {"enum": ["a"]}]}), "oneOf"),
    ],
)
def test_what_cannot_be_enforced_is_refused_only_for_a_strict_tool(front, parameters, cause):
    tool = Tool(name="odd", parameters=parameters)
    with pytest.raises(InvalidRequest, match=f"'odd'.*{cause}"):
        front.prepare(chat(tools=(replace(tool, strict=True),)))
    assert front.permits(chat(tools=(tool,), tool_choice="required"), front.format.reply("", ("odd", {})))


def test_m3_may_begin_a_constrained_reply_in_any_way_that_its_mode_allows(tmp_path):
    front = sampler_for(M3, tmp_path)
    answer = M3.answer("", CALL)
    for thinking, expected in [(None, [True] * 3 + [False]), (True, [False, True, False, True])]:
        conversation = chat(tools=TOOLS, tool_choice="required", thinking=thinking)
        leads = ["<mm:think>Hm.</mm:think>", "</mm:think>", "", "Hm.</mm:think>"]
        assert [front.permits(conversation, lead + answer) for lead in leads] == expected


@pytest.mark.parametrize("chat_format", [QWEN, M3], ids=["Qwen", "M3"])
def test_a_blocks_tags_need_not_be_tokens_of_their_own(tmp_path, chat_format):
    unflagged = tuple(each for each in chat_format.unflagged if "think" in each or each == MARK)
    front = sampler_for(dataclasses.replace(chat_format, unflagged=unflagged), tmp_path)
    conversation = chat(tools=(replace(READ, strict=True),))
    text = chat_format.reply("So.", CALL, CALL)
    assert front.permits(conversation, text)
    assert front.reply(conversation, text).calls == [CALL, CALL]

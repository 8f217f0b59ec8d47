import json

import pytest
from msgspec.structs import replace

from ktlite.frontend.schemas import MAX_OPTIONAL_PROPERTIES, MAX_SUBSCHEMAS
from ktlite.server.backend import InvalidRequest, Pattern, RawPrompt, ResponseFormat, Tool
from tests.ktlite.family.chat.checkpoints import real_granite, real_v4, small_granite, small_v4
from tests.ktlite.frontend.conversations import GREP, READ, TOOLS, FrontEnd, chat, schema
from tests.ktlite.frontend.sampler import Sampler

PLAN = Tool(
    name="plan",
    strict=True,
    parameters=schema(
        ["mode", "code", "step", "note"],
        mode={"type": "string", "enum": ["fast", "slow <é>"]},
        code={"type": "string", "pattern": "^[A-C]{2}$"},
        step={"$ref": "#/$defs/step"},
        note={"type": "string"},
        urgent={"type": ["boolean", "null"]},
    )
    | {"$defs": {"step": {"type": "integer", "minimum": 1, "maximum": 9}}, "additionalProperties": False},
)
AGE = schema(["age"], age={"type": "integer", "minimum": 0, "maximum": 120}) | {"additionalProperties": False}
UNENFORCEABLE = schema([], x={"type": "array", "uniqueItems": True})


@pytest.fixture(scope="module", params=[small_v4, small_granite])
def front(request, tmp_path_factory):
    return Sampler(request.param(tmp_path_factory.mktemp("model")), max_model_len=1 << 21)


def written(front, *calls):
    """A reply with these calls, in the family's own markup."""
    if front.prompter.chat.syntax.end_of_reasoning is None:
        return "<|tool_call|>" + json.dumps([{"name": name, "arguments": arguments} for name, arguments in calls])
    text = "\n\n<｜DSML｜tool_calls>\n"
    for name, arguments in calls:
        text += f'<｜DSML｜invoke name="{name}">\n'
        for key, value in arguments.items():
            string, value = ("true", value) if isinstance(value, str) else ("false", json.dumps(value))
            text += f'<｜DSML｜parameter name="{key}" string="{string}">{value}</｜DSML｜parameter>\n'
        text += "</｜DSML｜invoke>\n"
    return text + "</｜DSML｜tool_calls>"


@pytest.mark.parametrize("seed", range(8))
def test_any_sampling_of_a_forced_call_fits_its_schema(front, seed):
    conversation = chat(tools=(READ, PLAN), tool_choice="required", forced_tool="plan", parallel_tool_calls=seed > 3)
    reply = front.babble(conversation, seed)
    assert (reply.text, reply.finish.reason, reply.repairs) == ("", "tool_calls", {})
    for name, arguments in reply.calls:
        assert name == "plan"
        assert arguments.pop("mode") in ("fast", "slow <é>")
        assert arguments.pop("code") in [a + b for a in "ABC" for b in "ABC"]
        assert arguments.pop("step") in range(1, 10)
        assert isinstance(arguments.pop("note"), str)
        assert arguments in ({}, {"urgent": True}, {"urgent": False}, {"urgent": None})


@pytest.mark.parametrize("seed", range(4))
def test_any_sampling_of_a_response_format_is_json_after_the_reasoning(front, seed):
    (age,) = json.loads(front.babble(chat(response_format=ResponseFormat(AGE)), seed).text).values()
    assert age in range(121)
    assert isinstance(json.loads(front.babble(chat(response_format=ResponseFormat()), seed).text), dict)


def test_a_strict_tool_leaves_text_and_the_other_tools_free(front):
    conversation = chat(tools=(replace(READ, strict=True), GREP), thinking=False)
    assert front.permits(conversation, "No call, as 2 < 3.")
    assert front.permits(conversation, "So." + written(front, ("read_file", {"path": "a</b"}), ("grep", {"x": [1]})))
    assert not front.permits(conversation, written(front, ("read_file", {"limit": 1})))
    assert not front.permits(conversation, written(front, ("other", {})))


def test_calls_may_be_required_single_or_an_alternative_to_json(front):
    one, two = written(front, ("grep", {})), written(front, ("grep", {}), ("read_file", {"path": "a", "limit": 2}))
    required = chat(tools=TOOLS, tool_choice="required", thinking=False)
    single = replace(required, parallel_tool_calls=False)
    either = chat(tools=TOOLS, response_format=ResponseFormat(AGE), thinking=False)
    replies = (one, two, '{"age": 3}', "No.")
    assert [front.permits(required, reply) for reply in replies] == [True, True, False, False]
    assert [front.permits(single, reply) for reply in replies] == [True, False, False, False]
    assert [front.permits(either, reply) for reply in replies] == [True, True, True, False]


def test_a_tools_schema_may_be_a_reference_and_carry_extensions(front):
    node = schema(["size"], size={"type": "integer"}, next={"$ref": "#/$defs/node"}) | {"x-order": 1}
    tool = Tool(name="chain", strict=True, parameters={"$defs": {"node": node}, "$ref": "#/$defs/node"})
    conversation = chat(tools=(tool,), tool_choice="required", thinking=False)
    tried = [{"size": 1, "next": {"size": 2}}, {"size": 1, "next": {}}, {}]
    assert [front.permits(conversation, written(front, ("chain", each))) for each in tried] == [True, False, False]


def test_v4_promises_no_call_that_it_could_not_read_back(tmp_path):
    tool = Tool(name="odd", strict=True, parameters=schema(['a"b']))
    with pytest.raises(InvalidRequest, match="cannot hold the name"):
        FrontEnd(small_v4(tmp_path)).prepare(chat(tools=(tool,)))


def test_granites_tag_opens_a_call_just_as_its_token_does(tmp_path):
    front = Sampler(small_granite(tmp_path))
    strict = chat(tools=(replace(READ, strict=True),))
    good, bad = ("<tool_call>" + json.dumps([{"name": "read_file", "arguments": {key: "a"}}]) for key in ("path", "x"))
    for conversation, text in [(strict, ""), (strict, "So <tool "), (replace(strict, tool_choice="required"), "")]:
        assert front.permits(conversation, text + good)
        assert not front.permits(conversation, text + bad)
        assert front.reply(conversation, text + good).calls == [("read_file", {"path": "a"})]
    assert front.reply(strict, bad.removeprefix("<tool_call>").replace('"x"', '"path"')).calls == []


def test_free_replies_have_no_grammar(front):
    assert front.prepare(chat(tools=TOOLS)).generate.grammar is None
    assert front.prepare(chat(tools=(PLAN,), tool_choice="none")).generate.grammar is None


def test_a_schema_that_cannot_be_enforced_is_refused_only_where_it_was_promised(front, caplog):
    tool = Tool(name="odd", parameters=UNENFORCEABLE)
    with pytest.raises(InvalidRequest, match=r"response_format.*uniqueItems"):
        front.prepare(chat(response_format=ResponseFormat(UNENFORCEABLE)))
    with pytest.raises(InvalidRequest, match=r"'odd'.*uniqueItems"):
        front.prepare(chat(tools=(READ, replace(tool, strict=True))))
    forced = chat(tools=(tool,), tool_choice="required", thinking=False)
    assert [front.permits(forced, written(front, ("odd", {"x": x}))) for x in ([1, 1], 1)] == [True, False]
    assert "may miss its schema" in caplog.text


def optional(count):
    return schema([], **{f"p{index}": {"type": "integer"} for index in range(count)})


def chain(length, link="#/$defs/d{}"):
    links = {f"d{n}": {"$anchor": f"d{n}"} | schema([], a={"$ref": link.format(n + 1)}) for n in range(length)}
    return schema([], a={"$ref": link.format(0)}) | {"$defs": links | {f"d{length}": {"$anchor": f"d{length}"}}}


PAST_THE_BOUNDS = {
    "chain of more than": chain(600),
    "more than 128": chain(600, link="#d{}"),
    "back to itself with": schema([], x={"$id": "urn:x", "anyOf": [{"$ref": "urn:x"}]}),
    "optional properties": optional(6000),
    "with its alternatives": schema([], x={"anyOf": [optional(300), optional(300)]}),
    "leads back to itself": schema([], x={"$ref": "#/$defs/x"}) | {"$defs": {"x": {"allOf": [{"$ref": "#/$defs/x"}]}}},
}


@pytest.mark.parametrize("cause", PAST_THE_BOUNDS)
def test_a_schema_past_the_bounds_is_refused_unless_it_is_a_tools_that_is_not_strict(front, cause):
    tool = Tool(name="odd", parameters=PAST_THE_BOUNDS[cause])
    for asked in ({"response_format": ResponseFormat(tool.parameters)}, {"tools": (replace(tool, strict=True),)}):
        with pytest.raises(InvalidRequest, match=cause):
            front.prepare(chat(**asked))
    assert front.permits(chat(tools=(tool,), tool_choice="required", thinking=False), written(front, ("odd", {"x": 1})))


def test_schemas_at_the_bounds_hold_to_the_replys_end(front):
    last = f"p{MAX_OPTIONAL_PROPERTIES - 1}"
    wide = optional(MAX_OPTIONAL_PROPERTIES)
    assert front.permits(chat(response_format=ResponseFormat(wide), thinking=False), f'{{"p0": 1, "{last}": 2}}')
    tools = Tool(name="wide", parameters=wide, strict=True), Tool(name="deep", parameters=chain(127), strict=True)
    calls = written(front, ("wide", {"p0": 1, last: 2}), ("deep", {"a": {"a": {}}}))
    assert front.permits(chat(tools=tools, thinking=False), calls)


@pytest.mark.parametrize("impossible", [False, {"type": "string", "minLength": 2, "maxLength": 1}, {"enum": []}])
def test_an_optional_property_that_nothing_fits_is_no_dead_end(front, impossible):
    parameters = schema([], x={"$ref": "#/$defs/x"}) | {"$defs": {"x": impossible}, "additionalProperties": False}
    for strict in (True, False):
        try:
            generate = front.prepare(chat(response_format=ResponseFormat(parameters, strict), thinking=False)).generate
        except InvalidRequest as refusal:
            assert "nsatisfiable" in str(refusal)
        else:
            assert front.follows(generate, "{}") and not front.follows(generate, '{"x": 1}')


def test_all_tools_share_one_bound_and_the_strict_ones_come_first(front):
    tools = tuple(Tool(name=f"t{index}", parameters=optional(500)) for index in range(41))
    with pytest.raises(InvalidRequest, match="parts in all"):
        front.prepare(chat(tools=tuple(replace(tool, strict=True) for tool in tools)))
    huge = Tool(name="huge", parameters={"anyOf": [{} for _ in range(MAX_SUBSCHEMAS - 1)]})
    conversation = chat(tools=(huge, replace(READ, strict=True)), tool_choice="required", thinking=False)
    assert front.permits(conversation, written(front, ("huge", {"x": 1})))
    assert not front.permits(conversation, written(front, ("read_file", {"x": 1})))


def test_a_grammar_that_overflows_the_stack_is_refused_and_the_next_is_served(tmp_path):
    front = Sampler(small_v4(tmp_path))
    rules = "".join(f'T{index}: "a" T{index + 1}\n' for index in range(9000))
    with pytest.raises(InvalidRequest, match="too deep"):
        front.prepare(RawPrompt("a"), pattern=Pattern("grammar", grammar=f'start: T0\n{rules}T9000: "b"'))
    assert front.permits(RawPrompt("a", response_format=ResponseFormat(AGE)), '{"age": 3}')


def test_a_schema_that_is_not_strict_loses_only_what_cannot_be_enforced(front):
    parameters = schema(
        ["mail", "code"],
        mail={"type": "string", "pattern": "^(?!x).*$"},
        code={"type": "string", "pattern": "^[0-9]$"},
        either={"oneOf": [optional(1), optional(2)]},
    )
    conversation = chat(response_format=ResponseFormat(parameters, strict=False), thinking=False)
    replies = '{"mail": "x", "code": "1"}', '{"mail": "x", "code": "a"}', '{"mail": 1, "code": "1"}'
    assert [front.permits(conversation, reply) for reply in replies] == [True, False, False]
    with pytest.raises(InvalidRequest, match=r"properties\.mail\.pattern.*look-ahead"):
        front.prepare(chat(response_format=ResponseFormat(parameters)))


@pytest.mark.parametrize(
    "source",
    [
        {"choices": ("no", 'a/"7"')},
        {"regex": r'^(no|a/"\d")$'},
        {"grammar": 'root ::= "no" | "a/" digit\ndigit ::= ["] [0-9] ["]'},
        {"grammar": 'start: "no" | "a/" DIGIT\nDIGIT: /"[0-9]"/'},
    ],
)
def test_a_pattern_rules_the_answer_after_any_reasoning(front, source):
    pattern = Pattern("field", **source)
    thought = "" if front.prompter.chat.syntax.end_of_reasoning is None else "Hm.</think>"
    for prompt, lead in ((chat(), thought), (RawPrompt("a"), "")):
        permitted = [front.permits(prompt, lead + text, pattern=pattern) for text in ("no", 'a/"7"', "n", "no.", "")]
        assert permitted == [True, True, False, False, False]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ({"regex": "(?=a)b"}, "look-ahead"),
        ({"regex": "a\\"}, "half an escape"),
        ({"grammar": "hello"}, "neither GBNF nor Lark"),
        ({"grammar": 'start: "abc" x\nx: x'}, "no text can go on"),
    ],
)
def test_a_bad_pattern_is_refused_by_its_fields_name(front, source, cause):
    with pytest.raises(InvalidRequest, match=f"`field`.*{cause}"):
        front.prepare(RawPrompt("a"), pattern=Pattern("field", **source))


def test_only_allowed_tools_are_called_though_all_are_shown(front):
    conversation = chat(tools=TOOLS, allowed_tools=("grep",), thinking=False)
    replies = "No.", written(front, ("grep", {"x": 1})), written(front, ("read_file", {"path": "a"}))
    assert [front.permits(conversation, reply) for reply in replies] == [True, True, False]
    assert front.prompt_text(conversation) == front.prompt_text(replace(conversation, allowed_tools=None))


@pytest.mark.parametrize("option", [{"ignore_eos": True}, {"min_tokens": 5}, {"stop_token_ids": (100,)}])
def test_a_grammar_decides_where_the_reply_ends(front, option):
    with pytest.raises(InvalidRequest, match=next(iter(option))):
        front.prepare(chat(response_format=ResponseFormat()), **option)


def test_v4s_own_tokens_for_a_call_pass_its_grammar(tmp_path, shared_data):
    front = Sampler(real_v4(tmp_path, shared_data))
    cases = json.loads((shared_data / "deepseek-v4/encoding/completions.json").read_text())
    for case in cases:
        strict = chat(tools=tuple(replace(tool, strict=True) for tool in TOOLS), thinking=case["thinking"])
        assert front.permits(strict, front.tokenizer.decode(case["completion_ids"][:-1])), case["name"]
    assert front.permits(replace(strict, tool_choice="required"), written(front, ("read_file", {"path": "a."})))


@pytest.mark.default_model
def test_granites_own_tokens_for_a_call_pass_its_grammar():
    front = Sampler(real_granite())
    assert front.permits(chat(tools=TOOLS, tool_choice="required"), written(front, ("read_file", {"path": "a.py"})))

import json
import random

import numpy as np
import pytest
from msgspec.structs import replace

from ktlite.checkpoint import open_checkpoint
from ktlite.family.chat.constraint import Constraints
from ktlite.frontend.grammar import reply_grammar
from ktlite.server.backend import InvalidRequest, ResponseFormat, Tool
from tests.ktlite.family.chat.checkpoints import real_granite, real_v4, small_granite, small_v4
from tests.ktlite.frontend.conversations import GREP, READ, TOOLS, FrontEnd, chat, schema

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


class Sampler(FrontEnd):
    def __init__(self, folder):
        super().__init__(folder)
        self.constraints = Constraints(open_checkpoint(folder), self.engine.vocab_size)

    def start(self, conversation):
        generate = self.prepare(conversation).generate
        return self.constraints.start(generate.grammar, generate.stop_tokens), generate.stop_tokens[0]

    def allowed(self, constraint):
        mask = np.zeros(-(-self.engine.vocab_size // 32), np.int32)
        constraint.fill_mask(mask)
        return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()

    def permits(self, conversation, text):
        constraint, stop = self.start(conversation)
        for token in [*self.tokenizer.encode_raw(text), stop]:
            if token not in self.allowed(constraint):
                return False
            constraint.accept(token)
        return True

    def babble(self, conversation, seed):
        """Random tokens within the grammar, with a liking for those that close things."""
        rng, tokens = random.Random(seed), []
        constraint, stop = self.start(conversation)
        closers = {*self.tokenizer.controls.values(), *(self.tokenizer.encode_raw(c)[0] for c in '"}]<')}
        closers |= set(self.tokenizer.encode_raw("</"))
        while True:
            allowed = self.allowed(constraint)
            liked = [token for token in allowed if token in closers]
            token = rng.choice(liked if liked and rng.random() < 0.7 else allowed)
            if token == stop:
                return self.reply(conversation, tokens)
            constraint.accept(token)
            tokens.append(token)


@pytest.fixture(scope="module", params=[small_v4, small_granite])
def front(request, tmp_path_factory):
    return Sampler(request.param(tmp_path_factory.mktemp("model")))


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
    assert front.permits(chat(tools=(tool,), tool_choice="required", thinking=False), written(front, ("odd", {"x": 1})))
    assert "may miss its schema" in caplog.text


def test_a_huge_grammar_is_refused(front):
    wide = schema([], **{f"p{index}": {"$ref": "#/properties/p0"} for index in range(1, 5000)}, p0={"type": "null"})
    tools = tuple(Tool(name=f"t{index}", parameters=wide, strict=True) for index in range(40))
    with pytest.raises(InvalidRequest, match="grammar of over"):
        reply_grammar(front.prompter.chat, chat(tools=tools), in_reasoning=False)


@pytest.mark.parametrize("option", [{"ignore_eos": True}, {"min_tokens": 5}])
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

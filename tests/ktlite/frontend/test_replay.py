import json

import pytest
from msgspec.structs import replace

from ktlite.frontend.replay import Replays
from ktlite.server.backend import Message, Tool, ToolCall
from tests.ktlite.family.chat.checkpoints import small_v4, spelt_out
from tests.ktlite.frontend.conversations import TOOLS, FrontEnd, chat, user

# It lacks its wrapper, so that it is repaired.
SAMPLED = """Hm.\n</think> Looking.\n\n<｜DSML｜invoke name="grep">
<｜DSML｜parameter name="pattern" string="true">a  \nb </｜DSML｜parameter>
<｜DSML｜parameter name="globs" string="false">["x","y"]</｜DSML｜parameter>
</｜DSML｜invoke>"""


def with_arguments(**arguments):
    return lambda m: replace(m, tool_calls=(replace(m.tool_calls[0], arguments=json.dumps(arguments)),))


def extends(folder, sampled, change, **options):
    front = FrontEnd(small_v4(folder))
    first, tokens = chat(user("Go"), tools=TOOLS, **options), spelt_out(front.tokenizer, sampled)
    returned = change(front.reply(first, tokens).message)
    cached = [*front.prompter.tokenize(first), *tokens, 1]
    second = replace(first, messages=(*first.messages, returned, Message(role="tool", content="none")))
    return front.prompter.tokenize(second)[: len(cached)] == cached


@pytest.mark.parametrize(
    "change",
    [
        lambda message: message,
        lambda message: replace(message, reasoning=None, content="Looking."),
        with_arguments(globs=["x", "y"], pattern="a  \nb "),
    ],
)
def test_a_call_is_replayed_despite_a_clients_tidying(tmp_path, change):
    assert extends(tmp_path, SAMPLED, change)


@pytest.mark.parametrize(
    "change",
    [
        lambda message: replace(message, content="Something else."),
        lambda message: replace(message, reasoning="Other thoughts."),
        lambda message: replace(message, tool_calls=(replace(message.tool_calls[0], name="read_file"),)),
        lambda message: replace(message, tool_calls=(replace(message.tool_calls[0], id="unknown"),)),
        with_arguments(pattern="a  \nb ", globs=["x"]),
        with_arguments(pattern="a  \nb "),
        with_arguments(pattern="a  \nb ", globs=["x", "y"], ignore_case=True),
    ],
)
def test_an_edited_call_is_rendered_afresh(tmp_path, change):
    assert not extends(tmp_path, SAMPLED, change)


def test_a_reply_without_calls_is_replayed_by_its_words(tmp_path):
    assert extends(tmp_path, "The fox.</think>The file.\n", lambda message: replace(message, content="The file."))
    assert not extends(tmp_path, "The fox.</think>The file.\n", lambda message: replace(message, reasoning=None))


def test_calls_that_the_client_never_saw_are_not_replayed(tmp_path):
    second = '\n<｜DSML｜invoke name="grep"/>'
    assert not extends(tmp_path, SAMPLED + second, lambda message: message, parallel_tool_calls=False)


def test_old_replies_are_forgotten():
    replays, replies = Replays(max_bytes=50_000), [Message(role="assistant", content=str(n)) for n in range(100)]
    for reply in replies:
        replays.remember(user("Go"), reply, range(1000), opening=())
    held = [n for n, reply in enumerate(replies) if replays.find([user("Go"), reply])]
    assert held == list(range(89, 100))


OPTIONS = {"type": "object", "properties": {"depth": {"type": "integer", "default": 1}, "all": {"type": "boolean"}}}
DEPLOY = Tool(
    name="deploy",
    parameters={
        "properties": {"dry_run": {"default": False}, "steps": {"items": {"$ref": "#/$defs/Options"}}},
        "$defs": {"Options": OPTIONS},
    },
)
SENT = {"steps": [{"all": True}], "note": "a \n", "count": 1}


@pytest.mark.parametrize(
    ("change", "replayed"),
    [
        ({"dry_run": False}, True),
        ({"steps": [{"depth": 1, "all": True}]}, True),
        ({"count": 1.0}, True),
        ({"dry_run": True}, False),
        ({"dry_run": 0}, False),
        ({"dry_run": None}, False),
        ({"other": False}, False),
        ({"steps": [{"depth": 2, "all": True}]}, False),
        ({"steps": [{"all": 1}]}, False),
        ({"count": True}, False),
        ({"note": "a "}, False),
        ({"note": "a\n"}, False),
        ({"note": "a \r\n"}, False),
    ],
)
def test_only_the_schemas_defaults_count_as_no_change(change, replayed):
    sent = Message(role="assistant", tool_calls=(ToolCall(id="a", name="deploy", arguments=json.dumps(SENT)),))
    replays = Replays()
    replays.remember(user("Go"), sent, [5], opening=(), tools=[DEPLOY])
    assert bool(replays.find([user("Go"), with_arguments(**SENT | change)(sent)])) == replayed

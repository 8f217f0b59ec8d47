import pytest

from ktlite.family.chat.results import in_call_order
from ktlite.server.backend import Message, ToolCall
from tests.ktlite.family.chat.checkpoints import small_granite, small_v4, spelt_out
from tests.ktlite.frontend.conversations import TOOLS, FrontEnd, chat, user

NONE = "[no result was returned for this call]"
UNKNOWN = "[the result of an unknown call]\n"


def calling(*ids):
    return Message(role="assistant", tool_calls=tuple(ToolCall(id=id, name="grep", arguments="{}") for id in ids))


def results(*ids):
    return [Message(role="tool", content=f"{id}{place}", tool_call_id=id) for place, id in enumerate(ids)]


@pytest.mark.parametrize(
    ("calls", "answered", "shown"),
    [
        ("abc", "cab", ["a1", "b2", "c0"]),
        ("abc", "b", [NONE, "b0"]),
        ("abc", "ca", ["a1", NONE, "c0"]),
        ("ab", "aab", ["a0\n\na1", "b2"]),
        ("ab", "aa", ["a0\n\na1"]),
        ("aba", "aab", ["a0", "b2", "a1"]),
        ("ab", "xba", ["a2", "b1", UNKNOWN + "x0"]),
        ("ab", "ax", ["a0", NONE, UNKNOWN + "x1"]),
        ("a", "ea", ["a1", "[the result of the earlier call grep({})]\ne0"]),
        (["", ""], ["", ""], ["0", "1"]),
        ("ab", ["", ""], ["0", "1"]),
        ("ab", ["", "a"], ["a1", "0"]),
        ("ab", [""], [NONE, NONE, UNKNOWN + "0"]),
        ("", "x", ["x0"]),
    ],
)
def test_a_result_is_in_its_calls_place_or_says_that_it_is_not(calls, answered, shown):
    messages, _ = in_call_order([calling("e"), user("Wait"), calling(*calls), *results(*answered), user("Go on")], {})
    assert [message.content for message in messages[3:]] == [*shown, "Go on"]


@pytest.mark.parametrize(("checkpoint", "opening"), [(small_v4, "</think>"), (small_granite, "")])
def test_each_family_fills_a_missing_place_and_still_replays_later_turns(tmp_path, checkpoint, opening):
    front = FrontEnd(checkpoint(tmp_path))
    history = (user("Go"), calling("a", "b"), *results("b"))
    text = front.prompt_text(chat(*history, tools=TOOLS))
    assert text.index(NONE) < text.index("b0")
    tokens = spelt_out(front.tokenizer, f"{opening}The file.")
    reply = front.reply(chat(*history, tools=TOOLS), tokens).message
    cached = front.prompter.tokenize(chat(*history, tools=TOOLS)) + tokens
    assert front.prompter.tokenize(chat(*history, reply, user("And?"), tools=TOOLS))[: len(cached)] == cached

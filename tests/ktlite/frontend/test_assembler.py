import pytest

from ktlite.server.backend import Delta, RawPrompt
from tests.ktlite.family.chat.checkpoints import small_v4, spelt_out
from tests.ktlite.family.chat.formats import FORMATS
from tests.ktlite.frontend.conversations import TOOLS, FrontEnd, chat

CALL = """<｜DSML｜invoke name="grep">
<｜DSML｜parameter name="pattern" string="true">END</｜DSML｜parameter>
</｜DSML｜invoke>"""


@pytest.fixture(scope="module")
def front(tmp_path_factory):
    return FrontEnd(small_v4(tmp_path_factory.mktemp("v4")))


def test_each_token_gives_one_delta_and_reasoning_is_counted(front):
    tokens = spelt_out(front.tokenizer, "abc</think>d</think>")
    reply = front.reply(chat(), tokens)
    assert [event.token for event in reply.events[:-1]] == [*tokens, 1]
    assert (reply.reasoning, reply.text) == ("abc", "d</think>")
    assert (reply.finish.usage.completion_tokens, reply.finish.usage.reasoning_tokens) == (7, 4)


def test_a_tokens_kind_does_not_depend_on_the_text_that_it_releases(front):
    reply = front.reply(chat(), [*spelt_out(front.tokenizer, "a</think>E"), 0], stop=("END",))
    assert [event.kind for event in reply.events[:5]] == ["reasoning", "reasoning", "text", "silent", "silent"]


@pytest.mark.parametrize("chat_format", FORMATS.values(), ids=FORMATS)
@pytest.mark.parametrize("answer", ["Yes\n", "\nNo"])
def test_the_text_tokens_spell_the_answer_without_the_gap_after_the_reasoning(tmp_path, chat_format, answer):
    front = FrontEnd(chat_format(tmp_path))
    reply = front.stream(chat(), chat_format.reply(answer))
    tokens = [event.token for event in reply.events[:-1] if event.kind == "text"]
    assert front.tokenizer.decode(tokens) == reply.text == answer


def test_a_raw_prompts_reply_is_not_parsed(front):
    assert front.reply(RawPrompt("Hi"), f"a</think>{CALL}").text == f"a</think>{CALL}"


def test_a_stop_string_ends_the_reply_and_none_of_it_leaks(front):
    reply = front.reply(RawPrompt("Hi"), spelt_out(front.tokenizer, "EN ENDless"), stop=("END", "less"))
    assert (reply.text, reply.finish.reason, reply.finish.stop_string) == ("EN ", "stop", "END")
    assert reply.finish.usage.completion_tokens == 6


def test_held_text_and_half_a_character_come_out_at_the_end(front):
    assert front.reply(RawPrompt("Hi"), "to the EN", stop=("END",)).events[-2] == Delta(text="EN")
    assert front.reply(chat(), front.tokenizer.encode_raw("a𝄞")[:-1], cut_off=True).reasoning == "a\ufffd"


def test_stop_strings_are_ignored_before_min_tokens(front):
    assert (
        front.reply(RawPrompt("Hi"), spelt_out(front.tokenizer, "a.b.c.d"), stop=(".",), min_tokens=4).text == "a.b.c"
    )


def test_stop_strings_spare_reasoning_and_calls(front):
    reply = front.reply(chat(tools=TOOLS), f"END</think>E\n\n{CALL}", stop=("END", "\n"))
    assert (reply.reasoning, reply.text, reply.calls) == ("END", "E", [("grep", {"pattern": "END"})])


def test_calls_get_unique_ids_and_only_the_first_is_kept_if_so_asked(front):
    calls = front.reply(chat(tools=TOOLS, thinking=False), CALL * 3).message.tool_calls
    assert len({call.id for call in calls}) == 3
    assert len(front.reply(chat(tools=TOOLS, thinking=False, parallel_tool_calls=False), CALL * 3).calls) == 1


@pytest.mark.parametrize(("options", "stop"), [({"parallel_tool_calls": False}, ()), ({}, ("Done",))])
def test_a_stream_holds_no_call_that_the_whole_reply_drops(front, options, stop):
    text = f"<｜DSML｜tool_calls>{CALL * 3}</｜DSML｜tool_calls>\nDone."
    conversation = chat(tools=TOOLS, thinking=False, **options)
    assert front.stream(conversation, text, stop=stop).calls == front.reply(conversation, text, stop=stop).calls


def test_tool_choice_none_hides_the_tools_and_reads_no_call(front):
    conversation = chat(tools=TOOLS, tool_choice="none", thinking=False)
    assert "grep" not in front.prompt_text(conversation)
    assert front.reply(conversation, CALL).text == CALL

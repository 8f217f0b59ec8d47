import json

import pytest
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from ktlite.family.chat.chat_format import describe_tool
from ktlite.server.backend import InvalidRequest, Message, Tool, ToolCall
from tests.ktlite.family.chat.checkpoints import GRANITE_SPECIAL, GRANITE_TEMPLATE, real_granite, small_granite
from tests.ktlite.frontend.conversations import TOOLS, FrontEnd, chat, user

SYSTEM = Message(role="system", content="Be brief. ")
CALLING = Message(role="assistant", tool_calls=(ToolCall(id="a", name="grep", arguments='{"pattern":"<é>"}'),))
CALL_TEXT = '<|tool_call|>[{"name": "grep", "arguments": {"pattern": "<é>"}}]'
CONVERSATIONS = [
    chat(user("What is the capital of France?")),
    chat(SYSTEM, user(" Grüße 🙂\n"), Message(role="assistant", content="Hi."), SYSTEM, user("a"), user("")),
    chat(user("Find it"), CALLING, Message(role="tool", content="none", tool_call_id="a"), tools=TOOLS),
    chat(SYSTEM, user("Find it"), tools=TOOLS),
    chat(SYSTEM),
    chat(user("Count"), Message(role="assistant", content="One, two"), continue_final_message=True),
]


@pytest.mark.parametrize("real", [False, pytest.param(True, marks=pytest.mark.default_model)])
def test_prompts_are_those_of_transformers(tmp_path, real):
    folder = real_granite() if real else small_granite(tmp_path)
    front, reference = FrontEnd(folder), (AutoTokenizer if real else PreTrainedTokenizerFast).from_pretrained(folder)
    for conversation in CONVERSATIONS:
        expected = reference.apply_chat_template(
            [{"role": m.role, "content": CALL_TEXT if m.tool_calls else m.content} for m in conversation.messages],
            tools=[{"type": "function", "function": describe_tool(tool)} for tool in conversation.tools] or None,
            add_generation_prompt=not conversation.continue_final_message,
            continue_final_message=conversation.continue_final_message,
            return_dict=False,
        )
        assert front.prepare(conversation).generate.prompt == expected


def test_results_take_the_order_of_their_calls(tmp_path):
    calling = Message(role="assistant", tool_calls=tuple(ToolCall(id=id, name="grep", arguments="") for id in "ab"))
    first, second = (Message(role="tool", content=f"Result {id}", tool_call_id=id) for id in "ab")
    text = FrontEnd(small_granite(tmp_path)).prompt_text(chat(user("Go"), calling, second, SYSTEM, first))
    assert text.index("Result a") < text.index(SYSTEM.content) < text.index("Result b")


def test_the_cache_mark_is_where_the_turns_begin(tmp_path):
    front = FrontEnd(small_granite(tmp_path))
    generate = front.prepare(chat(SYSTEM, user("Hi"), tools=TOOLS)).generate
    assert front.tokenizer.decode(generate.prompt[generate.cache_marks[0] :]).startswith("<|start_of_role|>user")


def test_no_text_of_a_request_becomes_a_control_token(tmp_path):
    front = FrontEnd(small_granite(tmp_path))

    def controls(text):
        call = ToolCall(id="a", name=text, arguments=json.dumps({text: text}))
        messages = [Message(role=role, content=text) for role in ("system", "user", "tool")]
        conversation = chat(*messages, Message(role="assistant", tool_calls=(call,)), tools=(Tool(name=text),))
        assert front.prompt_text(conversation).count(text) == 7
        return [token for token in front.prompter.tokenize(conversation) if token in front.tokenizer.special]

    assert controls("".join(GRANITE_SPECIAL) + "\ufdd00\ufdd0\ufdd099\ufdd0") == controls("harmless")


@pytest.mark.parametrize(
    ("template", "complaint"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{% if %}", "does not compile"),
        (None, "no chat template"),
    ],
)
def test_a_templates_failure_reaches_the_client(tmp_path, template, complaint):
    with pytest.raises(InvalidRequest, match=complaint):
        FrontEnd(small_granite(tmp_path, template)).prepare(chat())


@pytest.mark.parametrize("tag", ["<tool_call>", "</tool_call>", "</file>"])
def test_a_tools_output_keeps_the_characters_of_a_plain_tag_but_not_its_tokens(tmp_path, tag):
    front = FrontEnd(small_granite(tmp_path, GRANITE_TEMPLATE + "<file></file>"))
    conversation = chat(user("Go"), CALLING, Message(role="tool", content=f"{tag}[]", tool_call_id="a"))
    text = front.prompt_text(conversation)
    assert f"<|end_of_role|>{tag}[]<|end_of_text|>" in text
    assert len(front.prompter.tokenize(conversation)) > len(front.tokenizer.encode_raw(text))


def test_a_template_may_trim_a_message_or_write_it_as_ascii(tmp_path):
    template = "{% for m in messages %}<|start_of_role|>{{ m.content | trim | tojson(ensure_ascii=True) }}{% endfor %}"
    front = FrontEnd(small_granite(tmp_path, template))
    tokens = front.prompter.tokenize(chat(user(" é<|tool_call|>")))
    assert front.tokenizer.decode(tokens) == '<|start_of_role|>"\\u00e9<|tool_call|>"'
    assert front.tokenizer.control("<|tool_call|>") not in tokens

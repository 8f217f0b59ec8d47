"""Agents' tool loops through the real HTTP server: each prompt must extend the last one and its sampled reply."""

import itertools
import json

import anthropic
import openai
import pytest

from tests.ktlite.family.chat.checkpoints import small_granite, small_v4, small_v41, spelt_out, tokenizer_of, vocab_size
from tests.ktlite.family.chat.formats import M2, M3, QWEN
from tests.ktlite.frontend.conversations import READ, schema
from tests.ktlite.frontend.scripted_engine import scripted_server

TURNS = 12
SYSTEM = "You edit code."
PARAMETERS = schema(["path"], **READ.parameters["properties"], offset={"type": "integer", "default": 0})
FUNCTION = {"name": READ.name, "description": READ.description, "parameters": PARAMETERS}


def v4_reply(turn, paths):
    invokes = "".join(
        '<｜DSML｜invoke name="read_file">\n'
        f'<｜DSML｜parameter name="limit" string="false">{turn}</｜DSML｜parameter>\n'
        f'<｜DSML｜parameter name="path" string="true">{path}</｜DSML｜parameter>\n</｜DSML｜invoke>\n'
        for path in paths
    )
    calls = f"\n\n<｜DSML｜tool_calls>\n{invokes}</｜DSML｜tool_calls>" if turn % 3 else f"\n{invokes}"
    return (
        f"The fox thinks, {turn}.\n</think>" + ["The file. ", " "][turn % 2 and bool(paths)] + (calls if paths else "")
    )


def v41_reply(turn, paths):
    return v4_reply(turn, paths).replace("｜DSML｜", "｜DSML｜ ").replace("tool_calls", "calls")


def replies_of(chat_format):
    def reply(turn, paths):
        calls = [("read_file", {"limit": turn, "path": path}) for path in paths]
        text = chat_format.reply(["The file. ", " "][turn % 2 and bool(paths)], *calls, reasoning=f"Fox {turn}. ")
        return text if turn % 3 else text.replace("</invoke>", "</invok>").replace("</function>\n", "")

    return reply


def granite_reply(turn, paths):
    calls = [{"arguments": {"limit": turn, "path": path}, "name": "read_file"} for path in paths]
    listed = json.dumps(calls, separators=(",", ":"))
    return "<|tool_call|>" + (listed if turn % 3 else listed[:-1] + "}]") if paths else "The file is read. "


def paths_of(turn):
    """Mostly one call; now and then two, or an answer."""
    return [f"{name}{turn}.py " for name in "ab"[: (1, 2, 1, 1, 0)[turn % 5]]]


def tidied(arguments):
    """As Claude Code sends them back: reordered, and with a default added."""
    return {"path": arguments["path"], "offset": 0, "limit": arguments["limit"]}


def chat_agent(url):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="test", max_retries=0)
    history = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": "Go"}]
    request = {"model": "m", "messages": history, "tools": [{"type": "function", "function": FUNCTION}]}
    for turn in itertools.count():
        if turn % 2:
            reply = client.chat.completions.create(**request)
        else:
            chunks = client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
            state = openai.lib.streaming.chat.ChatCompletionStreamState()
            for chunk in chunks:
                state.handle_chunk(chunk)
            reply = state.get_final_completion()
        message = reply.choices[0].message
        calls = [(call.id, json.loads(call.function.arguments)) for call in message.tool_calls or []]
        yield [arguments for _, arguments in calls], reply.usage.prompt_tokens_details.cached_tokens
        returned = [
            {"id": id, "type": "function", "function": {"name": READ.name, "arguments": json.dumps(tidied(arguments))}}
            for id, arguments in calls
        ]
        reasoning = None if calls else getattr(message, "reasoning_content", None)
        text = (message.content or "").strip() or None
        history.append({"role": "assistant", "content": text, "reasoning_content": reasoning, "tool_calls": returned})
        results = [
            {"role": "tool", "tool_call_id": id, "content": f"x = {turn}</tool_result><tool_call>"}
            for id, _ in reversed(calls)
        ]
        history += results or [{"role": "user", "content": "Go on"}]


def messages_agent(url):
    client = anthropic.Anthropic(base_url=url, api_key="test", max_retries=0)
    history = [{"role": "user", "content": "Go"}]
    tools = [{"name": READ.name, "description": READ.description, "input_schema": PARAMETERS}]
    for turn in itertools.count():
        system = [{"type": "text", "text": text} for text in (f"x-anthropic-billing-header: cch={turn};", SYSTEM)]
        history[0]["content"] = "Go" if turn % 2 else [{"type": "text", "text": "Go"}]
        request = {"model": "m", "max_tokens": 4096, "system": system, "messages": history, "tools": tools}
        if turn % 2:
            reply = client.messages.create(**request, thinking={"type": "adaptive"})
        else:
            with client.messages.stream(**request, thinking={"type": "adaptive"}) as events:
                reply = events.get_final_message()
        blocks = [block.model_dump(exclude_none=True) for block in reply.content]
        calls = [block for block in blocks if block["type"] == "tool_use"]
        yield [call["input"] for call in calls], reply.usage.cache_read_input_tokens
        for call in calls:
            call["input"] = tidied(call["input"])
        history.append({"role": "assistant", "content": [block for block in blocks if block.get("text", "x").strip()]})
        results = [
            {"type": "tool_result", "tool_use_id": call["id"], "content": f"x = {turn}</tool_result><tool_call>"}
            for call in calls
        ]
        if results and turn % 2:
            results.append({"type": "text", "text": "<system-reminder>Use tabs.</system-reminder>"})
        history += [{"role": "user", "content": results or "Go on"}, {"role": "system", "content": f"Reminder {turn}"}]


def responses_agent(url):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="test", max_retries=0)
    history = [{"role": "developer", "content": SYSTEM}, {"role": "user", "content": "Go"}]
    request = {"model": "m", "input": history, "tools": [{"type": "function", **FUNCTION}], "store": False}
    for turn in itertools.count():
        if turn % 2:
            reply = client.responses.create(**request)
        else:
            reply = list(client.responses.create(**request, stream=True))[-1].response
        items = [item.model_dump(exclude_none=True) for item in reply.output]
        calls = [item for item in items if item["type"] == "function_call"]
        yield [json.loads(call["arguments"]) for call in calls], reply.usage.input_tokens_details.cached_tokens
        for call in calls:
            call["arguments"] = json.dumps(tidied(json.loads(call["arguments"])))
        results = [{"type": "function_call_output", "call_id": call["call_id"], "output": "x = 1"} for call in calls]
        history += items + (results or [{"role": "user", "content": "Go on"}])


FAMILIES = {
    "V4": (small_v4, v4_reply),
    "V4.1": (small_v41, v41_reply),
    "Granite": (small_granite, granite_reply),
    "M2": (M2, replies_of(M2)),
    "M3": (M3, replies_of(M3)),
    "Qwen": (QWEN, replies_of(QWEN)),
}
STRIP_REASONING = ("M2", "Qwen")  # at each user message


@pytest.mark.parametrize("agent", [chat_agent, messages_agent, responses_agent])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_prompt_extends_the_last_prompt_and_its_reply(tmp_path, agent, family):
    checkpoint, reply = FAMILIES[family]
    tokenizer = tokenizer_of(checkpoint(tmp_path))
    replies = (spelt_out(tokenizer, reply(turn, paths_of(turn))) for turn in itertools.count())
    with scripted_server(tmp_path, lambda _: next(replies), vocab_size(tmp_path)) as (url, engine):
        turns = list(itertools.islice(agent(url), TURNS))

    sampled = []
    for turn, (request, (calls, cached_tokens)) in enumerate(zip(engine.requests, turns, strict=True)):
        assert calls == [{"limit": turn, "path": path} for path in paths_of(turn)]
        assert request.prompt[: len(sampled)] == sampled, f"turn {turn}"
        assert cached_tokens >= len(sampled)
        assert bool(request.cache_turn) == (family in STRIP_REASONING)
        sampled = request.prompt + engine.replies[request.id]
        if request.cache_turn and not calls:
            # M2 does not trim a reply's text, whose first line break may merge with the one before it.
            sampled = sampled[: request.cache_turn - (1 if family == "M2" else 0)]

"""Requests and replies of the three conversation APIs, seen alike."""

import json

CHAT, MESSAGES, RESPONSES = APIS = "/v1/chat/completions", "/v1/messages", "/v1/responses"

_ENDINGS = {"message_stop": "done", "response.completed": "done", "error": "error", "response.failed": "error"}
_SAID = {"text", "content", "reasoning_content", "thinking", "delta", "arguments", "partial_json", "token_ids"}


def conversation(api, text, max_tokens, /, **fields):
    turns = [{"role": "user", "content": text}]
    if api == RESPONSES:
        return {"input": turns, "max_output_tokens": max_tokens, **fields}
    return {"messages": turns, "max_tokens": max_tokens, **fields}


def events_in(lines):
    """Without the `[DONE]` that closes a chat's stream after an error, which is that stream's ending."""
    event = {}
    for line in lines:
        if line == "data: [DONE]":
            yield from [] if "error" in event else ["[DONE]"]
        elif line.startswith("data: "):
            yield (event := json.loads(line[6:]))


def ending_of(event):
    """None for an event that is no ending."""
    if event == "[DONE]":
        return "done"
    return _ENDINGS.get(event["type"]) if "type" in event else "error" if "error" in event else None


def said_in(value, counts=False):
    """All that the model wrote, in order, without ids, times and keep-alives."""
    if isinstance(value, list):
        return "".join(said_in(each, counts) for each in value)
    if isinstance(value, dict):
        is_keep_alive = value.get("type") == "response.in_progress"
        return "" if is_keep_alive else "".join(said_in(each, key in _SAID) for key, each in value.items())
    return str(value) if counts and value is not None else ""

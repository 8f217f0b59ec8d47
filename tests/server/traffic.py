"""The smallest body of each generating route, and a strict reader of server-sent events."""

import json

HELLO = [{"role": "user", "content": "Hi"}]
BODIES = {
    "/v1/chat/completions": {"messages": HELLO},
    "/v1/completions": {"prompt": "Hi"},
    "/v1/messages": {"messages": HELLO},
    "/v1/responses": {"input": "Hi"},
}


def frames(http, path, **fields):
    """Each frame's data, after checking its form."""
    response = http.post(path, json={**BODIES[path], "stream": True, **fields})
    assert response.status_code == 200
    assert response.headers["content-type"].startswith("text/event-stream")
    *blocks, rest = response.text.split("\n\n")
    assert rest == "" and "\r" not in response.text
    return [_data(block) for block in blocks if not block.startswith(":")]


def _data(block):
    *head, line = block.split("\n")
    assert line.startswith("data: ")
    data = "[DONE]" if line == "data: [DONE]" else json.loads(line[6:])
    assert head == ([f"event: {data['type']}"] if isinstance(data, dict) and "type" in data else [])
    return data

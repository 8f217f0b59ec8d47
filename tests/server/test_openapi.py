import random

import pytest

from tests.server.traffic import BODIES

POSTS = [*BODIES, "/v1/messages/count_tokens", "/tokenize", "/detokenize"]
WORDS = "text tool_use tool_result tool_reference tool_addition thinking search_result function custom namespace"
WORDS += " tool_search client message reasoning function_call custom_tool_call tool_search_output additional_tools"
STRAYS = [None, True, -1, 2**70, 0.5, "", "é", [], [[]], {}, {"type": {}}]


@pytest.fixture(scope="module")
def description(shared_server):
    return shared_server[1].get("/openapi.json").json()


def body_schema(description, path):
    return description["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]


def resolve(description, schema):
    return description["components"]["schemas"][schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema


def example(description, schema, rng, depth=0):
    """Mostly what the schema asks for, with a stray value now and then."""
    schema = resolve(description, schema)
    if depth > 8 or rng.random() < 0.01:
        return rng.choice(STRAYS)
    if "anyOf" in schema:
        return example(description, rng.choice(schema["anyOf"]), rng, depth)
    if "enum" in schema:
        return rng.choice(schema["enum"])
    match schema.get("type"):
        case "object":
            likely = {*schema.get("required", ()), "type", "name", "role", "content", "tools"}
            chosen = [item for item in schema.get("properties", {}).items() if item[0] in likely or rng.random() < 0.1]
            return {name: example(description, inner, rng, depth + 1) for name, inner in chosen}
        case "array":
            return [example(description, schema.get("items", {}), rng, depth + 1) for _ in range(rng.randint(1, 2))]
        case "integer" | "number":
            return rng.choice([schema.get("minimum", 0), 1])
        case "string":
            return rng.choice(WORDS.split())
        case "boolean":
            return rng.random() < 0.5
    return None if schema else rng.choice(STRAYS)


def test_bodies_are_described(description):
    posts = {path: each["post"] for path, each in description["paths"].items() if "post" in each}
    assert sorted(posts) == sorted([*POSTS, "/sleep", "/wake_up"])
    assert sorted(path for path, post in posts.items() if "requestBody" in post) == sorted(POSTS)
    chat = resolve(description, body_schema(description, "/v1/chat/completions"))
    assert chat["required"] == ["messages"]
    assert {"type": "number", "minimum": 0, "maximum": 1} in chat["properties"]["top_p"]["anyOf"]
    assert "assistant" in resolve(description, chat["properties"]["messages"]["items"])["properties"]["role"]["enum"]


@pytest.mark.parametrize("path", POSTS)
def test_no_body_causes_a_server_error(description, http, path):
    rng, statuses = random.Random(0), set()
    for _ in range(150):
        body = example(description, body_schema(description, path), rng)
        response = http.post(path, json=body or {})
        assert "internal error" not in response.text, body
        statuses.add(response.status_code)
    assert statuses == {200, 400}

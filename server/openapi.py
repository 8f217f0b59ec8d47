"""FastAPI cannot see bodies that msgspec decodes, so their schemas are added to its description here."""

from typing import Any

import msgspec
from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi

ERROR = {
    "type": "object",
    "required": ["error"],
    "properties": {
        "error": {
            "type": "object",
            "required": ["type", "message"],
            "properties": {"type": {"type": "string"}, "message": {"type": "string"}},
        }
    },
}
REFUSALS = {
    "400": "The body is invalid, or the prompt does not fit the context",
    "401": "The API key is missing or wrong",
    "403": "The Host or Origin is not allowed",
    "413": "The body is too large",
    "415": "The content type is not JSON",
    "429": "The queue is full",
    "503": "The engine is loading or has stopped",
}
SCHEMAS = "x-schemas"  # carries a body's definitions to the place where references look for them


def takes(body_type: type, streams: bool = False) -> dict[str, Any]:
    """A route's `openapi_extra`, which `describe` completes."""
    content = {"application/json": {"schema": {"type": "object"}}}
    if streams:
        content["text/event-stream"] = {"schema": {"type": "string"}}
    refusals = {
        status: {"description": meaning, "content": {"application/json": {"schema": ERROR}}}
        for status, meaning in REFUSALS.items()
    }
    schema = msgspec.json.schema_components([body_type], ref_template="#/components/schemas/{name}")
    (reference,), components = schema
    return {
        "requestBody": {"required": True, "content": {"application/json": {"schema": reference}}},
        "responses": {"200": {"content": content}, **refusals},
        SCHEMAS: components,
    }


def describe(app: FastAPI) -> dict[str, Any]:
    description = get_openapi(title=app.title, version=app.version, routes=app.routes)
    schemas = description.setdefault("components", {}).setdefault("schemas", {})
    for operations in description["paths"].values():
        for operation in operations.values():
            schemas.update(operation.pop(SCHEMAS, {}))
    return description

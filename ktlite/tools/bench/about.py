"""What a server tells of its version, settings and hardware."""

from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct

from ktlite.errors import KtliteError
from ktlite.llm.remote import Remote

_ROUTES = {"ktlite": "/about", "vllm": "/version", "llamacpp": "/props", "sglang": "/get_server_info"}
# Any other text in another server's settings could be a key or a path, and results are for sharing.
_HARMLESS_TEXTS = ("dtype", "quantization", "kv_cache_dtype", "attention_backend")


class About(Struct, frozen=True, kw_only=True):
    software: str | None = None
    version: str | None = None
    settings: dict[str, Any] = {}
    chosen: dict[str, Any] = {}  # at start-up, for the settings that were left to it
    hardware: dict[str, Any] = {}
    libraries: dict[str, Any] = {}


class _Model(Struct):
    id: str
    owned_by: str | None = None  # these servers give their own name
    max_model_len: int | None = None


class _Models(Struct):
    data: list[_Model]


def ask_about(server: Remote, model: str) -> About:
    """As much as it gives."""
    listed = _get(server, "/v1/models", _Models) or _Models([])
    entry = next((each for each in listed.data if each.id == model), next(iter(listed.data), _Model(model)))
    settings: dict[str, Any] = {"max_model_len": entry.max_model_len} if entry.max_model_len else {}
    if entry.owned_by not in _ROUTES:
        return About(settings=settings)
    route = _ROUTES[entry.owned_by]
    if entry.owned_by == "ktlite":
        return _get(server, route, About) or About(software="ktlite", settings=settings)
    told = _get(server, route, dict[str, Any]) or {}
    settings |= {key: value for key, value in told.items() if isinstance(value, int | float) or key in _HARMLESS_TEXTS}
    version = told.get("version") or told.get("build_info")
    return About(software=entry.owned_by, version=str(version) if version else None, settings=settings)


def _get(server: Remote, route: str, kind: Any) -> Any:
    with suppress(KtliteError, msgspec.DecodeError):
        return msgspec.json.decode(server.get(route), type=kind)
    return None

"""A folder's chat template and special tokens, found where transformers looks for them, and in the same order."""

import os
from pathlib import Path
from typing import Any

import msgspec

from ktlite.checkpoint.checkpoint import Template
from ktlite.checkpoint.files import damaged, opened, read_optional_json

NAMED_TEMPLATES = "additional_chat_templates"  # a folder of NAME.jinja

_SETTINGS = "tokenizer_config.json"


class _Named(msgspec.Struct):
    name: str
    template: str


def read_template(folder: Path) -> Template | None:
    settings = read_optional_json(folder / _SETTINGS)
    sources = _sources_in_files(folder) or _sources_in_settings(settings, folder / _SETTINGS)
    if "default" not in sources:
        return None
    if "added_tokens_decoder" not in settings:  # an old layout, in which this file has the last word
        settings |= read_optional_json(folder / "special_tokens_map.json")
    return Template(sources["default"], _named_tokens(settings), sources.get("tool_use"))


def _sources_in_files(folder: Path) -> dict[str, str]:
    files = {"default": folder / "chat_template.jinja"}
    files |= {file.stem: file for file in folder.glob(f"{NAMED_TEMPLATES}/*.jinja")}
    sources = {}
    for name, file in files.items():
        if os.path.lexists(file):
            with opened(file) as stream:
                sources[name] = stream.read().decode("utf-8", "replace")
    return sources


def _sources_in_settings(settings: dict[str, Any], file: Path) -> dict[str, str]:
    try:
        stored = msgspec.convert(settings.get("chat_template"), str | list[_Named] | dict[str, str] | None)
    except msgspec.ValidationError as error:
        raise damaged(file, f"has a bad setting in chat_template ({error})") from error
    if isinstance(stored, str):
        return {"default": stored}
    if isinstance(stored, list):
        return {named.name: named.template for named in stored}
    return stored or {}


def _named_tokens(settings: dict[str, Any]) -> dict[str, str]:
    tokens = {name: token for name, token in settings.items() if name.endswith("_token")}
    for key in ("model_specific_special_tokens", "extra_special_tokens"):
        if isinstance(settings.get(key), dict):  # as a list, they have no names
            tokens |= settings[key]
    spellings = {name: token.get("content") if isinstance(token, dict) else token for name, token in tokens.items()}
    # Settings such as `add_bos_token` only look like tokens.
    return {name: spelling for name, spelling in spellings.items() if isinstance(spelling, str)}

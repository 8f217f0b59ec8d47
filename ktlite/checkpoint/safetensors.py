"""A checkpoint as transformers saves it: a folder of safetensors files, with JSON files beside them."""

import os
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from ktlite.checkpoint.checkpoint import Checkpoint, Stored, Template
from ktlite.checkpoint.files import CONFIG, damaged, opened, read_config, read_json
from ktlite.checkpoint.headers import find_tensors


class SafetensorsCheckpoint(Checkpoint):
    def __init__(self, folder: Path) -> None:
        self.path = folder
        self.config = read_config(folder)
        self.config_origin = folder / CONFIG
        self.generation_origin = folder / "generation_config.json"

    @cached_property
    def tensors(self) -> Mapping[str, Stored]:
        return find_tensors(self.path)

    def generation_config(self) -> dict[str, Any]:
        return _optional_json(self.generation_origin)

    def tokenizer(self) -> tokenizers.Tokenizer | None:
        if not os.path.lexists(file := self.path / "tokenizer.json"):
            return None
        try:
            return tokenizers.Tokenizer.from_file(str(file))
        except Exception as error:  # the library raises nothing narrower
            raise damaged(file, f"is not a readable tokenizer ({error})") from None

    def chat_template(self) -> Template | None:
        settings = _optional_json(self.path / "tokenizer_config.json")
        source = settings.get("chat_template")
        if os.path.lexists(own_file := self.path / "chat_template.jinja"):
            with opened(own_file) as stream:
                source = stream.read().decode("utf-8", "replace")
        if not isinstance(source, str):
            return None
        tokens = {
            name: token["content"] if isinstance(token, dict) else token
            for name in ("bos_token", "eos_token")
            if (token := settings.get(name))
        }
        return Template(source, tokens)


def _optional_json(file: Path) -> dict[str, Any]:
    return read_json(file) if os.path.lexists(file) else {}

"""The `Checkpoint` of a folder."""

import os
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from ktlite.checkpoint.checkpoint import Checkpoint, Stored, Template
from ktlite.checkpoint.files import damaged, read_optional_json
from ktlite.checkpoint.safetensors.folder import CONFIG, read_config
from ktlite.checkpoint.safetensors.headers import find_tensors
from ktlite.checkpoint.safetensors.template import read_template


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
        return read_optional_json(self.generation_origin)

    def tokenizer(self) -> tokenizers.Tokenizer | None:
        if not os.path.lexists(file := self.path / "tokenizer.json"):
            return None
        try:
            return tokenizers.Tokenizer.from_file(str(file))
        except Exception as error:  # the library raises nothing narrower
            raise damaged(file, f"is not a readable tokenizer ({error})") from None

    def chat_template(self) -> Template | None:
        return read_template(self.path)

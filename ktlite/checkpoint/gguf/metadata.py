"""A GGUF file's keys, with none of the architecture's left unaccounted for: an unread one may change the arithmetic."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from ktlite.errors import CheckpointError

USE_USUAL_FILE = "Use a file that llama.cpp's own converter made of the publisher's release."

_REQUIRED: Any = object()


class Metadata:
    def __init__(self, values: Mapping[str, Any], file: Path, prefix: str = "") -> None:
        self._values = values
        self._file = file
        self._prefix = prefix
        self._unread = {key for key in values if key.startswith(prefix)}

    def under(self, prefix: str) -> "Metadata":
        """The keys that start with this prefix and a dot, to be asked for without them."""
        return Metadata(self._values, self._file, f"{prefix}.")

    def get(self, key: str, kind: Any, default: Any = _REQUIRED) -> Any:
        """`kind` is a type as msgspec takes it."""
        name = self._prefix + key
        if name not in self._values:
            if default is _REQUIRED:
                raise self.refusal(key, "is missing")
            return default
        self._unread.discard(name)
        try:
            value = msgspec.convert(self._values[name], kind)
        except msgspec.ValidationError as error:
            raise self.refusal(key, f"has a bad value ({error})") from None
        if isinstance(value, float) and not math.isfinite(value):
            raise self.refusal(key, f"is {value}")
        return value

    def fix(self, assumed: Mapping[str, object]) -> None:
        """Each of these keys must be absent, or have the one value that the family's code assumes."""
        for key, only in assumed.items():
            if (value := self.get(key, Any, only)) != only:
                raise self.refusal(key, f"is {value!r:.100}, and only {only!r} is supported")

    def refuse_unread(self, *harmless: str) -> None:
        if unknown := sorted(self._unread - {self._prefix + key for key in harmless}):
            raise CheckpointError(
                f"{self._file} sets {', '.join(unknown)}, which ktlite does not follow, so replies could be wrong. "
                f"{USE_USUAL_FILE}"
            )

    def refusal(self, key: str, fault: str) -> CheckpointError:
        return CheckpointError(
            f"{self._file} does not describe a model that ktlite runs: {self._prefix}{key} {fault}. {USE_USUAL_FILE}"
        )

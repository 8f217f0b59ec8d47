"""A folder of safetensors files, checked against what a model expects."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec
import numpy as np

from ktlite.checkpoint.headers import find_tensors, read_json
from ktlite.errors import CheckpointError

FLOATS = ("BF16", "F16", "F32")

Settings = TypeVar("Settings", bound=msgspec.Struct)


class Expected(NamedTuple):
    shape: tuple[int, ...]
    dtypes: tuple[str, ...] = FLOATS


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config = read_json(folder / "config.json")
        self.tensors = find_tensors(folder)

    def settings(self, kind: type[Settings]) -> Settings:
        """The config, as a family's typed view of it."""
        try:
            return msgspec.convert(self.config, kind)
        except msgspec.ValidationError as error:
            raise CheckpointError(
                f"{self.folder / 'config.json'} does not describe a model that ktlite runs: {error}. "
                "Use the publisher's own config.json."
            ) from error

    def verify(self, expected: Mapping[str, Expected], skipped: tuple[str, ...] = ()) -> None:
        """Every tensor must be accounted for: expected, or under one of the `skipped` prefixes."""
        remedy = "Use the publisher's own files, with the config.json that came with them."
        for name, want in expected.items():
            stored = self.tensors.get(name)
            if stored is None:
                raise CheckpointError(f"{self.folder} lacks the tensor {name}. {remedy}")
            if stored.shape != want.shape or stored.dtype not in want.dtypes:
                raise CheckpointError(
                    f"{name} in {stored.file} is {stored.dtype} {list(stored.shape)}, "
                    f"not {' or '.join(want.dtypes)} {list(want.shape)}. {remedy}"
                )
        for name, stored in self.tensors.items():
            if name not in expected and not name.startswith(skipped):
                raise CheckpointError(f"{stored.file} holds {name}, for which the model has no use. {remedy}")

    def read(self, name: str, index: int | None = None) -> np.ndarray:
        """A tensor's bytes in its shape, the last axis counted in bytes; or those of one `index` of its first axis.

        Reading, where mapping would do, keeps the files out of the process's memory and gives aligned data.
        """
        stored = self.tensors[name]
        shape, offset, size = stored.shape, stored.offset, stored.size
        if index is not None:
            shape, size = shape[1:], size // shape[0]
            offset += index * size
        data = np.fromfile(stored.file, np.uint8, size, offset=offset)
        if len(data) != size:
            raise CheckpointError(f"{stored.file} ends inside {name}. Download it again.")
        return data.reshape(*shape[:-1], -1)

    def identity(self) -> str:
        """Changes when the config or a weight file does."""
        files = sorted({stored.file for stored in self.tensors.values()})
        stamps = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
        return hashlib.sha256(msgspec.json.encode([self.config, stamps], order="sorted")).hexdigest()

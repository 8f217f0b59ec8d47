"""Clearing a folder for a synthetic checkpoint. Only the files of an earlier one, as it was written, may go."""

import os
import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import msgspec

from ktlite.checkpoint.files import CONFIG, INDEX
from ktlite.checkpoint.gguf.names import split_names
from ktlite.errors import ConfigError
from ktlite.plan.machine import GB
from ktlite.tools.synthetic.description import MARK, documents, families

GGUF_STEM = "synthetic"

_BLOCK_BYTES = 512  # the unit of st_blocks
_FIRST_KEYS_BYTES = 256


def make_room(folder: Path, names: Collection[str], size: int) -> None:
    """For files of these names, which take `size` bytes of disk."""
    folder.mkdir(parents=True, exist_ok=True)
    ours = _earlier_files(folder) + _earlier_splits(folder)
    if not ours and any(folder.iterdir()):
        raise ConfigError(f"{folder} holds something other than a synthetic checkpoint. Name an empty folder.")
    for name in names:
        if os.path.lexists(folder / name) and name not in ours:
            raise ConfigError(
                f"{folder / name} is not as this command wrote it. Move it away, or name an empty folder."
            )
    room = shutil.disk_usage(folder).free + sum((folder / name).lstat().st_blocks * _BLOCK_BYTES for name in ours)
    if size > room:
        raise ConfigError(
            f"The checkpoint takes {size / GB:.1f} GB, and {folder} has room for {room / GB:.1f}. "
            "Ask for fewer layers or experts, or for --sparse."
        )
    for name in reversed(ours):  # the config goes last, so that an interrupted run leaves a folder that is known
        (folder / name).unlink()


def _earlier_files(folder: Path) -> list[str]:
    """The JSON files that are byte for byte what the folder's config gives, and the shards that its index lists."""
    try:
        config = msgspec.json.decode((folder / CONFIG).read_bytes(), type=dict)
        expected = documents(families()[config["model_type"]], config) if MARK in config else {}
        if (folder / INDEX).exists():
            expected[INDEX] = msgspec.json.decode((folder / INDEX).read_bytes(), type=dict)
    except (FileNotFoundError, KeyError, TypeError, msgspec.DecodeError):
        return []
    ours = [name for name, document in expected.items() if _holds(folder / name, msgspec.json.encode(document))]
    if CONFIG not in ours:
        return []
    listed = set(expected[INDEX].get("weight_map", {}).values()) if INDEX in ours else set()
    return ours + [file.name for file in folder.glob("model-*.safetensors") if file.name in listed]


def _earlier_splits(folder: Path) -> list[str]:
    """Of each GGUF model whose first keys have the mark."""
    ours = []
    for first in sorted({split_names(file.name)[0] for file in folder.glob(f"{GGUF_STEM}*.gguf")}):
        with suppress(OSError), (folder / first).open("rb") as stream:
            if MARK.encode() in stream.read(_FIRST_KEYS_BYTES):
                ours += [name for name in split_names(first) if (folder / name).exists()]
    return ours


def _holds(file: Path, data: bytes) -> bool:
    return file.is_file() and file.read_bytes() == data

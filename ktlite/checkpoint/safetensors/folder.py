"""Which files of a folder make up the checkpoint."""

import os
import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath
from typing import Any

import msgspec

from ktlite.checkpoint.files import CONFIG, INDEX, damaged, names_in, read_json
from ktlite.errors import CheckpointError

SINGLE_FILE = "model.safetensors"

_USE_RELEASE = "Use the publisher's safetensors release."
_SHARD = re.compile(r"(?P<stem>.*-)(?P<number>\d+)-of-(?P<count>\d{1,6})\.safetensors")


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def read_config(folder: Path) -> dict[str, Any]:
    if CONFIG not in (names := names_in(folder)):
        refuse_pickles(folder, names)
        below = sorted([*folder.glob(f"*/{CONFIG}"), *folder.glob(f"snapshots/*/{CONFIG}")])
        remedy = f"Did you mean {below[0].parent}?" if below else "Download it, or name the folder that holds it."
        raise CheckpointError(f"{folder / CONFIG} is missing. {remedy}")
    return read_json(folder / CONFIG)


def read_index(folder: Path) -> dict[str, str]:
    """The file of each tensor. Empty if there is no index."""
    index = folder / INDEX
    if not os.path.lexists(index):
        return {}
    try:
        places = msgspec.convert(read_json(index), _Index).weight_map
    except msgspec.ValidationError as error:
        raise damaged(index, f"is not an index of tensors ({error})") from error
    for name in set(places.values()):
        # Judged by the name alone, because a snapshot's links rightly lead out of it.
        if (path := PurePosixPath(name)).is_absolute() or ".." in path.parts:
            raise CheckpointError(f"{index} points outside its folder, to {name!r}. Use the publisher's own index.")
    return places


def weight_files(place: Path, names: Collection[str], index: dict[str, str]) -> list[str]:
    """The files that must be there, given the `names` of those that are."""
    if index:
        return sorted(set(index.values()))
    if SINGLE_FILE in names:
        return [SINGLE_FILE]
    chosen = set(_with_suffix(names, ".safetensors"))
    for shard in filter(None, map(_SHARD.fullmatch, sorted(chosen))):
        stem, number, count = shard.groups()
        # Some writers count from 0, and then the last number is one less.
        first = 0 if f"{stem}{0:0{len(number)}}-of-{count}.safetensors" in names else 1
        chosen |= {f"{stem}{each:0{len(number)}}-of-{count}.safetensors" for each in range(first, first + int(count))}
    if not chosen:
        refuse_pickles(place, names)
        raise CheckpointError(f"{place} has no {SINGLE_FILE} and no other safetensors file. Download the weights.")
    return sorted(chosen)


def refuse_pickles(place: Path, names: Collection[str]) -> None:
    if found := _with_suffix(names, ".bin", ".pt", ".pth", ".ckpt", ".pkl"):
        raise CheckpointError(
            f"{place / found[0]} looks like a pickle, which could run code, so ktlite never opens it. {_USE_RELEASE}"
        )


def _with_suffix(names: Collection[str], *suffixes: str) -> list[str]:
    """Without hidden files, such as the `._` twins that macOS leaves."""
    return sorted(name for name in names if name.lower().endswith(suffixes) and not name.startswith("."))

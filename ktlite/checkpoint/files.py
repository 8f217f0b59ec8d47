"""Which files make up a checkpoint, and what is wrong with one that cannot be read."""

import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path, PurePosixPath
from typing import Any

import msgspec

from ktlite.errors import CheckpointError

CONFIG, INDEX, SINGLE_FILE = "config.json", "model.safetensors.index.json", "model.safetensors"
_USE_RELEASE = "Use the publisher's safetensors release."

_SHARD = re.compile(r"(?P<stem>.*-)(?P<number>\d+)-of-(?P<count>\d{1,6})\.safetensors")
_LFS_POINTER, _GGUF = b"version https://git-lfs", b"GGUF"


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def damaged(file: Path, fault: str) -> CheckpointError:
    """Hugging Face's client trusts what is in its cache, so the file behind a link has to go first."""
    remedy = f"Delete {file.resolve()} and download it again." if file.is_symlink() else "Download it again."
    return CheckpointError(f"{file} {fault}. {remedy}")


def unreadable(path: Path, error: OSError) -> CheckpointError:
    return CheckpointError(f"Cannot read {path}: {error.strerror}. Check its permissions and its disk.")


@contextmanager
def opened(file: Path) -> Iterator[BufferedReader]:
    """Refuses whatever only stands in for the real file."""
    try:
        if file.is_symlink() and not file.exists():
            raise CheckpointError(
                f"{file} is a link to {file.readlink()}, which does not exist. Download it again. "
                "To copy or mount a Hugging Face snapshot, take the `blobs` folder along, or use `cp -rL`."
            )
        if not file.is_file():
            raise CheckpointError(f"{file} is missing. Download it.")
        with file.open("rb") as stream:
            start = stream.peek(len(_LFS_POINTER))
            if start.startswith(_LFS_POINTER):
                raise CheckpointError(f"{file} is only a Git LFS pointer. Run `git lfs pull` in {file.parent}.")
            if start.startswith(_GGUF):
                raise _gguf(file)
            yield stream
    except OSError as error:
        raise unreadable(file, error) from error


def read_json(file: Path) -> dict[str, Any]:
    with opened(file) as stream:
        try:
            return msgspec.json.decode(stream.read(), type=dict[str, Any])
        except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
            raise damaged(file, f"is not a JSON object ({error})") from error


def read_config(folder: Path) -> dict[str, Any]:
    if CONFIG not in (names := names_in(folder)):
        refuse_other_formats(folder, names)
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
        refuse_other_formats(place, names)
        raise CheckpointError(f"{place} has no {SINGLE_FILE} and no other safetensors file. Download the weights.")
    return sorted(chosen)


def refuse_other_formats(place: Path, names: Collection[str]) -> None:
    if found := _with_suffix(names, ".gguf"):
        raise _gguf(place / found[0])
    if found := _with_suffix(names, ".bin", ".pt", ".pth", ".ckpt", ".pkl"):
        raise CheckpointError(
            f"{place / found[0]} looks like a pickle, which could run code, so ktlite never opens it. {_USE_RELEASE}"
        )


def _gguf(file: Path) -> CheckpointError:
    return CheckpointError(f"{file} is a GGUF file, which ktlite does not read. {_USE_RELEASE}")


def _with_suffix(names: Collection[str], *suffixes: str) -> list[str]:
    """Without hidden files, such as the `._` twins that macOS leaves."""
    return sorted(name for name in names if name.lower().endswith(suffixes) and not name.startswith("."))


def names_in(folder: Path) -> list[str]:
    try:
        return [entry.name for entry in folder.iterdir()]
    except OSError as error:
        raise unreadable(folder, error) from error

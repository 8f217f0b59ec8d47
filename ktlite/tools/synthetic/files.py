"""Lays a synthetic checkpoint out in files, as DeepSeek does."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec

from ktlite.checkpoint.checkpoint import Expected
from ktlite.checkpoint.files import INDEX
from ktlite.checkpoint.progress import progress
from ktlite.checkpoint.safetensors.headers import ELEMENT_BYTES
from ktlite.errors import ConfigError
from ktlite.models.deepseek_v4.config import Config, DraftKind
from ktlite.models.deepseek_v4.tensors import draft_tensors, expected_tensors
from ktlite.tools.synthetic.description import Pattern, Width, documents, model_config, with_draft_blocks
from ktlite.tools.synthetic.folder import make_room
from ktlite.tools.synthetic.weights import Weights, stored_type

Shard = dict[str, tuple[tuple[int, ...], str]]  # each tensor's shape and type

_EXPERT_CODES = re.compile(r"\.experts\.\d+\.w\d\.weight$")


def write_checkpoint(
    folder: Path,
    width: Width = "tiny",
    *,
    layers: int | None = None,
    experts: int | None = None,
    pattern: Pattern | None = None,
    trace: Path | None = None,
    draft: DraftKind | None = None,
    draft_accuracy: float = 0.8,
    sparse: bool = False,
    seed: int = 0,
) -> Path:
    """`layers` and `experts` default to the whole model's.

    The "official" pattern begins with the real model's hash and ratio-0 layers, and is the default at full depth.
    The "repeating" one has only the two kinds of layer that make up the rest.
    `draft_accuracy` is the chance that a draft is right, if those before it are.
    With `sparse`, the routed experts' codes are zeros that take no disk. Their scales are written as usual.
    """
    description = model_config(width, layers, experts, pattern)
    if draft:
        description = with_draft_blocks(description, draft)
    if not 0 <= draft_accuracy <= 1:
        raise ConfigError(f"The drafts' accuracy is a share from 0 to 1, not {draft_accuracy}.")
    config = msgspec.convert(description, Config)
    weights = Weights(config, trace, draft_accuracy, seed)
    shards = _shards(expected_tensors(config) | (draft_tensors(config, draft) if draft else {}))
    sizes = {name: _bytes(*tensor) for shard in shards.values() for name, tensor in shard.items()}
    holes = {name for name in sizes if sparse and _EXPERT_CODES.search(name)}
    size = sum(sizes[name] for name in sizes.keys() - holes)
    index = {
        "metadata": {"total_size": sum(sizes.values())},
        "weight_map": {name: file for file in shards for name in shards[file]},
    }
    json_files = documents(description) | {INDEX: index}
    try:
        make_room(folder, [*json_files, *shards], size)
        for name, document in json_files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(msgspec.json.encode(document))
        with progress("Writing", size) as advance, ThreadPoolExecutor(len(os.sched_getaffinity(0))) as writers:
            list(writers.map(lambda file: _write_shard(folder / file, shards[file], weights, holes, advance), shards))
    except OSError as error:
        raise ConfigError(f"Cannot write a checkpoint to {folder}: {error}.") from None
    return folder


def _shards(tensors: Mapping[str, Expected]) -> dict[str, Shard]:
    """A file for the embedding, one for each layer, one for the head, and one for each draft block."""
    parts: dict[tuple[int, int], Shard] = defaultdict(dict)
    for name, expected in tensors.items():
        match name.split("."):
            case ["embed", "weight"]:
                place = 0, 0
            case ["layers", number, *_]:
                place = 1, int(number)
            case ["mtp", number, *_]:
                place = 3, int(number)
            case _:
                place = 2, 0
        parts[place][name] = expected.shape, stored_type(name, expected)
    return {f"model-{n:05}-of-{len(parts):05}.safetensors": parts[place] for n, place in enumerate(sorted(parts), 1)}


def _write_shard(path: Path, shard: Shard, weights: Weights, holes: set[str], advance: Callable[[int], None]) -> None:
    names = sorted(shard, key=lambda name: (-ELEMENT_BYTES[shard[name][1]], name))  # widest first keeps all aligned
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name in names:
        shape, dtype = shard[name]
        end = offset + _bytes(shape, dtype)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": (offset, end)}
        offset = end
    text = msgspec.json.encode(header)
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            if name in holes:
                file.seek(_bytes(*shard[name]), os.SEEK_CUR)
            else:
                advance(sum(file.write(piece.data) for piece in weights.pieces(name, *shard[name])))
        file.truncate()  # to its full length, should it end in a hole


def _bytes(shape: tuple[int, ...], dtype: str) -> int:
    return math.prod(shape) * ELEMENT_BYTES[dtype]

"""Lays a synthetic checkpoint out in GGUF files. It has several splits, so that they can be written at once."""

import math
import os
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFValueType, GGUFWriter, TokenType

from cpu_experts.formats import GGUF_FORMATS
from ktlite.checkpoint.progress import progress
from ktlite.errors import ConfigError
from ktlite.family.synthetic import GgufContents, Part
from ktlite.tools.synthetic.description import END_TOKEN, MARK
from ktlite.tools.synthetic.folder import GGUF_STEM, make_room
from ktlite.tools.synthetic.weights import Weights

DS4_EXPERT_TYPES = "IQ2_XXS,Q2_K"

_SPLIT_BYTES = 2 << 30


def read_expert_types(text: str) -> tuple[str, str]:
    """That of gate and up, and that of down."""
    types = [word.strip().upper() for word in text.split(",")]
    if len(types) > 2 or not set(types) <= set(GGUF_FORMATS):
        raise ConfigError(f"--expert-types takes one or two of {', '.join(GGUF_FORMATS)}, not {text!r}.")
    return types[0], types[-1]


def write_gguf(
    folder: Path,
    contents: GgufContents,
    parts: Mapping[str, Part],
    controls: Mapping[int, str],
    vocabulary: int,
    weights: Weights,
) -> None:
    stacks = {
        name: {official: parts[official]._replace(storage=kind) for official in stacked}
        for name, (kind, stacked) in contents.tensors.items()
    }
    sizes = {name: sum(_bytes(name, part) for part in stack.values()) for name, stack in stacks.items()}
    total = sum(sizes.values())
    path = folder / f"{GGUF_STEM}.gguf"
    writer = GGUFWriter(path, contents.architecture, split_max_size=_SPLIT_BYTES if total > _SPLIT_BYTES else 0)
    writer.add_uint32(f"general.{MARK}", 1)
    for key, value in contents.keys.items():
        kind = GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value)
        writer.add_key_value(f"{contents.architecture}.{key}", value, kind)
    _add_tokenizer(writer, controls, vocabulary)
    for name, (type_name, stacked) in contents.tensors.items():
        shape = parts[stacked[0]].shape if len(stacked) == 1 else (len(stacked), *parts[stacked[0]].shape)
        writer.add_tensor_info(name, shape, np.dtype(np.float32), sizes[name], GGMLQuantizationType[type_name])

    files = writer.format_shard_names(path)
    make_room(folder, [file.name for file in files], total)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    splits = {file: [stacks[name] for name in names] for file, names in zip(files, writer.tensors, strict=True)}
    with progress("Writing", total) as advance, ThreadPoolExecutor(len(os.sched_getaffinity(0))) as writers:
        list(writers.map(lambda file: _append(file, splits[file], writer.data_alignment, weights, advance), files))


def _bytes(name: str, part: Part) -> int:
    block, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType[str(part.storage)]]
    if part.shape[-1] % block:
        raise ConfigError(
            f"{name} has rows of {part.shape[-1]} values, and {part.storage} needs whole blocks of {block}. "
            "Choose another --width, or other --expert-types."
        )
    return math.prod(part.shape) // block * block_bytes


def _add_tokenizer(writer: GGUFWriter, controls: Mapping[int, str], vocabulary: int) -> None:
    """GGUF's pre-tokenizers would cut "w500" in two, so each word is an added token, with the space before it."""
    tokens = range(vocabulary)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([controls.get(token, f" w{token}") for token in tokens])
    writer.add_token_types([TokenType.CONTROL if token <= END_TOKEN else TokenType.USER_DEFINED for token in tokens])
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(END_TOKEN)


def _append(
    path: Path, stacks: list[dict[str, Part]], alignment: int, weights: Weights, advance: Callable[[int], None]
) -> None:
    with path.open("ab") as file:
        for stack in stacks:
            file.write(bytes(-file.tell() % alignment))
            for name, part in stack.items():
                advance(sum(file.write(piece.data) for piece in weights.values(name, part)))
        file.write(bytes(-file.tell() % alignment))

"""Telling a hole in a file from zeros that belong to the model.

Download managers give a file its full length before they fill it, and a crash can leave zeros in a copy. Either ignores
the shapes of the tensors, whereas a model's own zeros follow them. These are taken as the model's:

- a tensor that is zero from end to end, if it is an expert's matrix, a router, or no weight at all, such as a bias;
- whole rows of a table over the tokens or the experts;
- whole rows of another matrix, if they are few or scattered, as dead channels are;
- in a quantised matrix, a few whole blocks at either end, which a quantiser makes of very small weights;
- blocks of FP4 or FP8 whose own scale is the least there is, which says that they are dead;
- short runs all over a matrix, or a matrix with hardly anything else, as synthetic checkpoints have.

So a hole goes unseen if it fits one of these, or is under 1 KB and inside one tensor.
"""

import os
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from cpu_experts.formats import FORMATS
from ktlite.checkpoint.files import damaged, unchanged
from ktlite.checkpoint.stored import Stored, is_expert, read_bytes
from ktlite.errors import CheckpointError

_EXPERT = re.compile(r".*\.experts\.\d+\.")
_ROUTER = re.compile(r"router|\.gate\.weight")
_TOKEN_TABLE = re.compile(r"embed|head\.")
_CODES = (".weight", ".weight_packed")

_WORD = 8  # bytes are compared this many at a time, so a run's ends are known only this well
_SHORTEST_RUN = 64  # shorter ones come about by chance
_SHORTEST_HOLE = 1024
_SHORTEST_AT_EDGE = 16  # the rest of such a hole lies in the next tensor, which it may make look dead
_FEW_ROWS = 4
_MOST_HOLES = 16  # in one matrix. More runs than that are its pattern
_BAND_BYTES = 1 << 24  # of rows judged at once. For more, numpy would ask for huge pages while RAM is full


def holds_hole(tensors: Mapping[str, Stored], name: str, index: int | None, data: np.ndarray) -> bool:
    """`data` has just been read, by this name and index."""
    stored = tensors[name]
    may_be_zero = _may_be_zero(name, stored)
    block_bytes = sum(FORMATS[stored.dtype].planes) if stored.dtype in FORMATS else 0
    if has_hole(name, data, may_be_zero, block_bytes):
        return True
    codes = name.removesuffix("scale") + "weight"
    has_zero_scale = stored.dtype == "F8_E8M0" and codes in tensors and data.min() == 0
    return has_zero_scale and _lacks_scales(data, read_bytes(codes, tensors[codes], index))


def _may_be_zero(name: str, stored: Stored) -> bool:
    return is_expert(name, stored) or bool(_ROUTER.search(name))


def codes_have_hole(name: str, stored: Stored, codes: np.ndarray, scales: np.ndarray) -> bool:
    """Of a quantised safetensors matrix. `scales` are [rows, blocks], as floats or as bytes."""
    may_be_zero = _may_be_zero(name, stored)
    block_bytes = codes.shape[1] // scales.shape[1]
    if not has_hole(name, codes, may_be_zero, block_bytes):
        return False
    if scales.dtype != np.uint8 or not codes.any():
        return True
    without_dead_blocks = codes | (scales <= 1).repeat(block_bytes, 1)
    return has_hole(name, without_dead_blocks, may_be_zero, block_bytes)


def scales_have_hole(dtype: str, scales: np.ndarray, codes: np.ndarray) -> bool:
    """Whether `scales` [rows, blocks] are zero where the codes are not. A small E4M3 may have been rounded to that."""
    if scales.all():
        return False
    are_lacking = (scales == 0) & codes.reshape(*scales.shape, -1).any(-1)
    if scales.dtype != np.uint8:
        return bool(are_lacking.any())
    if dtype != "F8_E4M3" and _lacks_scales(scales, codes):
        return True
    return has_hole(".weight", (~are_lacking).view(np.uint8), may_be_zero=False)


def refuse_unfilled_ends(tensors: Mapping[str, Stored]) -> None:
    """Each matrix at a file's end could be dead, but not several that begin in the middle of an expert."""
    last_first: dict[Path, list[str]] = defaultdict(list)
    for name in sorted(tensors, key=lambda name: -tensors[name].offset):
        last_first[tensors[name].file].append(name)
    for file, names in last_first.items():
        zeros = next((place for place, name in enumerate(names) if not ends_in_zeros(tensors[name])), 0)
        expert = _EXPERT.match(names[zeros])  # of the last tensor that has its bytes
        if zeros > 1 and expert and names[zeros - 1].startswith(expert[0]) and names[zeros].endswith(_CODES):
            raise hole_refusal(file, names[zeros - 1])


def has_hole(name: str, data: np.ndarray, may_be_zero: bool, block_bytes: int = 0) -> bool:
    """`data` is as it lies in the file. Sound weights cost a look at one word in 512 bytes."""
    is_weight = name.endswith(_CODES)
    words = data.ravel()[: data.size - data.size % _WORD].view(np.uint64)
    if not words.size or (words[-1] and words[:: _SHORTEST_HOLE // 2 // _WORD].all()):
        return False
    if data.ndim > 2:
        return any(has_hole(name, matrix, may_be_zero, block_bytes) for matrix in data)
    if not words.max():
        return is_weight and not may_be_zero
    if data.ndim == 1 and not is_weight:
        return False
    is_table = bool(_TOKEN_TABLE.search(name) or _ROUTER.search(name))
    if data.ndim == 2 and data.size > _BAND_BYTES and len(data) > 1:
        bands = np.array_split(data, data.size // _BAND_BYTES + 1)
        return any(has_hole(name, band, is_table, block_bytes) for band in bands)
    return _has_unexplained_run(words, data.shape[-1], is_table, block_bytes)


def hole_refusal(file: Path, name: str) -> CheckpointError:
    return damaged(file, f"is damaged or not fully downloaded: it has a hole of zeros in {name}")


def ends_in_zeros(stored: Stored) -> bool:
    size = min(stored.size, _SHORTEST_HOLE)
    with unchanged(stored.file, stored.stamp) as stream:
        return os.pread(stream.fileno(), size, stored.offset + stored.size - size) == bytes(size)


def _lacks_scales(scales: np.ndarray, codes: np.ndarray) -> bool:
    """Whether a row of E8M0 scales is zero although its codes are not. No quantiser writes that."""
    zero_rows = ~scales.reshape(len(scales), -1).any(axis=1)
    return bool(codes.reshape(len(scales), -1).max(axis=1)[zero_rows].any())


def _has_unexplained_run(words: np.ndarray, row_bytes: int, is_table: bool, block_bytes: int) -> bool:
    # In bytes: where each run of zeros starts, and where it ends.
    runs = np.flatnonzero(np.diff(words == 0, prepend=False, append=False)).reshape(-1, 2) * _WORD
    stretches_between = np.diff(runs.ravel(), prepend=0, append=words.nbytes)[::2]
    if stretches_between.max() <= 2 * _WORD:  # lone values, as in a matrix that only selects
        return False

    lengths = runs[:, 1] - runs[:, 0]
    at_edge = (runs[:, 0] == 0) | (runs[:, 1] == words.nbytes)
    is_long = lengths > _FEW_ROWS * row_bytes
    if block_bytes:
        at_edge &= (lengths > block_bytes) & ~_is_near_multiple(lengths, block_bytes)
    suspect = lengths >= np.where(at_edge, _SHORTEST_AT_EDGE, _SHORTEST_HOLE - _WORD)
    count = np.count_nonzero(lengths >= _SHORTEST_RUN)
    if count > _MOST_HOLES:
        suspect &= is_long

    if not _is_near_multiple(runs[suspect], row_bytes).all():  # it starts or ends inside a row
        return True
    is_scattered = count > 2
    return not (is_table or is_scattered) and bool(is_long[suspect].any())


def _is_near_multiple(sizes: np.ndarray, unit: int) -> np.ndarray:
    return np.minimum(sizes % unit, -sizes % unit) <= _WORD

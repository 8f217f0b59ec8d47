"""What the threads share while they take a batch of tokens through one slice of the experts, and how it is set up."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cpu_experts.compiling.simd import CACHE_LINE
from cpu_experts.formats.format import SUB_BLOCK
from cpu_experts.kernels import activations, amx
from cpu_experts.kernels.matrix import Matrix
from cpu_experts.kernels.routines import build_contract, build_expand, compile_routines
from cpu_experts.layout import ExpertLayout, matrix_shapes
from cpu_experts.tiers import Tier

WORD_PITCH = 32  # int32 words that threads contend for lie this far apart
MOST_GUESSES = 4  # of the next batch's experts
PIECES_READ = MOST_GUESSES  # the word that follows them in a row of `PoolJob.warming`

# As numpy integers, constants do not make numba compile a function again for each value.
GATE, UP, DOWN = np.arange(3)
NEXT_PACK, PACKED, NEXT_EXPAND, NEXT_CONTRACT = np.arange(4) * WORD_PITCH  # words of `PoolJob.progress`
EXPANDED = 4 * WORD_PITCH  # and on: the finished blocks of each group


def _record(*fields: str) -> np.dtype:
    return np.dtype([(name, np.int64) for name in fields])


_SIZES = _record("hidden", "width", "threads", "has_tiles", "x_pitch", "h_pitch", "block_bytes")
_CLASS = _record("first", "end", "base", "pitch")  # its experts' numbers, and their slices' addresses
_ROUTINES = ("pack", "activate", "multiply", "gather", "multiply_tiles")  # addresses; 0 where a matrix has no such
_MATRIX = _record(
    "start",  # in a slice
    "pitch",  # of a row's codes
    "form",  # which of `PoolJob.x` and of a thread's panels gate or up reads
    "large_group",  # the fewest tokens for which AMX's tiles pay
    *_ROUTINES,
)
_PLANE = _record("start", "pitch")  # in a slice, and of a row
_BATCH = _record(
    "x",  # the address of the float32 tokens
    "tokens",
    "active",  # tokens
    "size_class",
    "groups",
    "guessed",  # groups, which come first in `PoolJob.order`
    "large_group",  # the size from which a group goes to AMX's tiles
)


class Slices(NamedTuple):
    """One slice of each expert in a size class."""

    layout: ExpertLayout
    memory: np.ndarray  # uint8 [experts, slice bytes] with any row stride. The caller keeps it alive


class PoolJob(NamedTuple):
    """Reused for each batch. A *choice* is a token's pick of an expert, and a *group* is one expert's choices."""

    sizes: np.ndarray  # one record
    classes: np.ndarray  # a record for each size class
    matrices: np.ndarray  # records [size classes, gate or up or down]
    planes: np.ndarray  # records [size classes, the planes of gate and up]. Empty ones fill a row
    warming: np.ndarray  # for each thread, the guesses that it last saw, and how far it has read them
    batch: np.ndarray  # one record, of the batch in hand
    progress: np.ndarray  # atomic words
    shares_taken: np.ndarray  # an atomic word for each thread's share of the guessed groups
    order: np.ndarray  # the groups, as they are expanded
    chosen: np.ndarray  # a copy of the batch's experts, which their sender cannot change under us
    ranks: np.ndarray  # of each expert. The groups are sorted by them
    cursors: np.ndarray  # for sorting
    active: np.ndarray  # the tokens that chose any expert
    experts: np.ndarray  # of each group
    slices: np.ndarray  # the address of each group's slice
    starts: np.ndarray  # each group's first choice, and the end of the last
    tokens: np.ndarray  # of each sorted choice
    weights: np.ndarray  # of each sorted choice
    identity: np.ndarray  # 0, 1, 2, ...
    x: np.ndarray  # [forms, a packed row for each token]. Up needs a second form if its format is not gate's
    h: np.ndarray  # a packed row for each sorted choice
    sums: np.ndarray  # [threads, gate or up, choices of one group, 32]
    panels: np.ndarray  # [threads, forms, bytes] for AMX


def create_job(
    classes: Sequence[Slices], ranks: np.ndarray, part: int, tier: Tier, threads: int, tokens: int, top_k: int
) -> PoolJob:
    """Experts are numbered through the classes, whose layouts share their hidden size and widths.

    `ranks` is int32, with one for each expert. It may change between batches.
    """
    hidden = classes[0].layout.hidden
    width = classes[0].layout.widths[part]
    choices = tokens * top_k
    x_pitch = activations.row_bytes(tier, hidden)
    h_pitch = activations.row_bytes(tier, width)
    has_tiles = tier is Tier.AMX
    panel_bytes = amx.panel_bytes(max(hidden, width)) if has_tiles else 0
    matrices = np.stack([_describe_matrices(slices, part, tier) for slices in classes])
    forms = matrices["form"].max() + 1
    warming = aligned_zeros((threads, WORD_PITCH), np.int32)
    warming[:, :MOST_GUESSES] = -1
    return PoolJob(
        sizes=np.array([(hidden, width, threads, has_tiles, x_pitch, h_pitch, activations.block_bytes(tier))], _SIZES),
        classes=_describe_classes(classes),
        matrices=matrices,
        planes=_describe_planes(classes, part, matrices),
        warming=warming,
        batch=np.zeros(1, _BATCH),
        progress=aligned_zeros(EXPANDED + choices, np.int32),
        shares_taken=aligned_zeros(threads, np.int32),
        order=np.zeros(choices, np.int64),
        chosen=np.zeros(choices, np.int32),
        ranks=ranks,
        cursors=np.zeros(sum(len(slices.memory) for slices in classes), np.int32),
        active=np.zeros(tokens, np.int32),
        experts=np.zeros(choices, np.int32),
        slices=np.zeros(choices, np.int64),
        starts=np.zeros(choices + 1, np.int32),
        tokens=np.zeros(choices, np.int32),
        weights=np.zeros(choices, np.float32),
        identity=np.arange(choices, dtype=np.int32),
        x=aligned_zeros((forms, tokens * x_pitch), np.uint8),
        h=aligned_zeros(choices * h_pitch, np.uint8),
        sums=aligned_zeros((threads, 2, choices, SUB_BLOCK), np.float32),
        panels=aligned_zeros((threads, forms, panel_bytes), np.uint8),
    )


def aligned_zeros(shape: int | tuple[int, ...], dtype: type) -> np.ndarray:
    size = np.prod(shape) * np.dtype(dtype).itemsize
    room = np.zeros(size + 2 * CACHE_LINE, np.uint8)
    return room[-room.ctypes.data % (2 * CACHE_LINE) :][:size].view(dtype).reshape(shape)


def _describe_classes(classes: Sequence[Slices]) -> np.ndarray:
    records = []
    first = 0
    for _, memory in classes:
        records.append((first, first + len(memory), memory.ctypes.data, memory.strides[0]))
        first += len(memory)
    return np.array(records, _CLASS)


def _describe_planes(classes: Sequence[Slices], part: int, matrices: np.ndarray) -> np.ndarray:
    most = max(len(layout.formats.gate.planes) + len(layout.formats.up.planes) for layout, _ in classes)
    records = np.zeros((len(classes), most), _PLANE)
    for size_class, (layout, _) in enumerate(classes):
        planes = []
        for index in GATE, UP:
            matrix = Matrix(layout.formats[index], layout.widths[part], layout.hidden)
            start = matrices[size_class, index]["start"]
            for pitch in map(matrix.pitch, range(len(matrix.format.planes))):
                planes.append((start, pitch))
                start += matrix.rows * pitch
        records[size_class, : len(planes)] = planes
    return records


def _describe_matrices(slices: Slices, part: int, tier: Tier) -> np.ndarray:
    layout = slices.layout
    shapes = matrix_shapes(layout.hidden, layout.widths[part])
    gate, up, down = matrices = [Matrix(each, *shape) for each, shape in zip(layout.formats, shapes, strict=True)]
    records = np.zeros(3, _MATRIX)
    records["start"][1:] = np.cumsum([each.format.matrix_bytes(each.rows, each.columns) for each in (gate, up)])
    records["pitch"] = [each.pitch(0) for each in matrices]
    records["large_group"] = [amx.large_group(each.format) for each in matrices]
    if up.format is not gate.format:
        records["form"][UP] = 1
    if len(slices.memory):  # no batch can name an expert of an empty class
        engines = (
            compile_routines(build_expand, tier, gate, up),
            compile_routines(build_expand, tier, up, gate),
            compile_routines(build_contract, tier, down, layout.activation),
        )
        for name in _ROUTINES:
            records[name] = [engine.get_function_address(name) for engine in engines]
    return records

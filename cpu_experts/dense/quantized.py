"""Products with a dense matrix in any weight format, on the routines that the experts use.

Threads first pack the tokens, and then claim a few rows at a time. A claim's sums go to the thread's own scratch, from
which those of real rows are copied. So neither a matrix nor a group has to be a multiple of the products' rows.
"""

from collections.abc import Sequence

import numpy as np
from llvmlite import ir

from cpu_experts.compiling.intrinsics import address_of, call
from cpu_experts.compiling.native import entry, inner
from cpu_experts.crew import Crew, claim, together
from cpu_experts.formats import Quantized, WeightFormat
from cpu_experts.kernels import activations, amx
from cpu_experts.kernels.job import aligned_zeros
from cpu_experts.kernels.matrix import Matrix
from cpu_experts.kernels.products import MAX_TOKENS, ROW_UNIT
from cpu_experts.kernels.routines import compile_routines, define_products
from cpu_experts.tiers import Tier

_CLAIM_BYTES = 32 << 10  # of weights, for each token that meets them
_MOST_CLAIMED_ROWS = 128
_LEAST_CLAIMS = 4  # for each thread, so that all finish at about the same time
_PANEL = amx.PANEL_TOKENS  # tokens that are packed and multiplied together, on any tier
_ROUTINES = ("pack", "multiply", "gather", "multiply_tiles")  # addresses; 0 where the tier has no such
_FIELDS = ("start", "rows", "columns", "row_bytes", "x_pitch", "panel_bytes", "large_group", *_ROUTINES)
_RECORD = np.dtype([(name, np.int64) for name in _FIELDS])


def memory_bytes(weight_format: WeightFormat, rows: int, columns: int) -> int:
    """The planes end to end, and room for a product that reads on past the last row."""
    return weight_format.matrix_bytes(rows + ROW_UNIT, columns)


def join_planes(parts: Sequence[Quantized], memory: np.ndarray) -> None:
    """Write the rows of all parts, which share a format and a width, into `memory` as one matrix."""
    planes = [plane.reshape(-1) for alike in zip(*(part.planes for part in parts), strict=True) for plane in alike]
    end = sum(map(len, planes))
    np.concatenate(planes, out=memory[:end])
    memory[end:] = 0


class QuantizedProducts:
    """Compiles a matrix's routines when it is first described. For one thread at a time."""

    def __init__(self, tier: Tier, crew: Crew) -> None:
        self._tier = tier
        self._crew = crew
        self._sums = aligned_zeros((crew.size, _PANEL, _MOST_CLAIMED_ROWS), np.float32)
        self._identity = np.arange(_PANEL, dtype=np.int32)
        self._scratch = aligned_zeros(0, np.uint8)

    def describe(self, weight_format: WeightFormat, rows: int, columns: int, memory: np.ndarray) -> np.ndarray:
        """What `multiply` takes for the matrix in `memory`, which the caller keeps alive."""
        if columns % weight_format.block or memory.shape != (memory_bytes(weight_format, rows, columns),):
            raise ValueError(f"{memory.shape} bytes are not a {weight_format} matrix of {rows} rows of {columns}")
        engine = compile_routines(_build, self._tier, Matrix(weight_format, rows, columns))
        row_bytes = weight_format.matrix_bytes(1, columns)
        x_pitch = activations.row_bytes(self._tier, columns)
        panel_bytes = amx.panel_bytes(columns) if self._tier is Tier.AMX else 0
        routines = map(engine.get_function_address, _ROUTINES)
        sizes = rows, columns, row_bytes, x_pitch, panel_bytes, amx.large_group(weight_format)
        return np.array([(memory.ctypes.data, *sizes, *routines)], _RECORD)

    def multiply(self, x: np.ndarray, matrix: np.ndarray, groups: int = 1) -> np.ndarray:
        """x [T, groups × in] to float32 [T, out]. Each group of inputs meets its own share of the rows."""
        _, rows, columns, _, x_pitch, panel_bytes, *_ = matrix.item()
        if x.shape[1] != groups * columns or rows % groups:
            raise ValueError(f"cannot multiply {x.shape} with {(rows, columns)} in {groups} group(s)")
        size = groups * -(-len(x) // _PANEL) * (_PANEL * x_pitch + panel_bytes)
        if size > len(self._scratch):
            self._scratch = aligned_zeros(size, np.uint8)
        y = np.empty((len(x), rows), np.float32)
        x = self._crew.plain(x, np.float32)
        self._crew.run(_multiply, self._crew.signals, matrix, x, self._scratch, self._identity, self._sums, y)
        return y


def _build(tier: Tier, matrix: Matrix) -> ir.Module:
    module = ir.Module("dense")
    packing = define_products(module, tier, matrix, matrix, _MOST_CLAIMED_ROWS, adds=False)
    activations.define_pack(module, packing, matrix.columns)
    return module


@inner
def _locate_panel(matrix: np.ndarray, scratch: np.ndarray, number: int) -> tuple[int, int]:
    """The addresses of a panel's packed rows, and of its tiles for AMX. Panels are numbered through the groups."""
    packed_bytes = _PANEL * matrix[0].x_pitch
    packed = address_of(scratch, number * (packed_bytes + matrix[0].panel_bytes))
    return packed, packed + packed_bytes


@inner
def _takes_tiles(matrix: np.ndarray, count: int) -> bool:
    return matrix[0].multiply_tiles != 0 and count >= matrix[0].large_group


@inner
def _pack_panel(matrix: np.ndarray, x: np.ndarray, scratch: np.ndarray, identity: np.ndarray, number: int) -> None:
    own = matrix[0]
    group, panel = divmod(number, -(-len(x) // _PANEL))
    count = min(len(x) - panel * _PANEL, _PANEL)
    packed, tiles = _locate_panel(matrix, scratch, number)
    for token in range(count):
        call(own.pack, (address_of(x[panel * _PANEL + token], group * own.columns), packed + token * own.x_pitch))
    if _takes_tiles(matrix, count):
        call(own.gather, (packed, address_of(identity, 0), count, tiles))


@inner
def _pack(
    thread: int, signals: np.ndarray, matrix: np.ndarray, x: np.ndarray, scratch: np.ndarray, identity: np.ndarray,
    panels: int,
) -> None:  # fmt: skip
    number = claim(signals)
    while number < panels:
        _pack_panel(matrix, x, scratch, identity, number)
        number = claim(signals)


@inner
def _multiply_panel(
    matrix: np.ndarray, weights: tuple, panel: tuple[int, int], identity: np.ndarray, sums: np.ndarray, count: int
) -> None:
    packed, tiles = panel
    if _takes_tiles(matrix, count):
        call(matrix[0].multiply_tiles, (*weights, tiles, address_of(sums, 0), address_of(identity, 0), count))
        return
    for first in range(0, count, MAX_TOKENS):
        listed = address_of(identity, first)
        call(
            matrix[0].multiply, (*weights, packed, listed, address_of(sums, 0), listed, min(count - first, MAX_TOKENS))
        )


@inner
def _work(
    thread: int, signals: np.ndarray, matrix: np.ndarray, groups: int, scratch: np.ndarray, identity: np.ndarray,
    sums: np.ndarray, y: np.ndarray,
) -> None:  # fmt: skip
    own = matrix[0]
    group_rows = own.rows // groups
    span = min(_CLAIM_BYTES * len(y) // own.row_bytes, own.rows // (_LEAST_CLAIMS * len(sums)), _MOST_CLAIMED_ROWS)
    span = max(span // ROW_UNIT, 1) * ROW_UNIT  # rows in a claim
    spans = -(-group_rows // span)
    panels = -(-len(y) // _PANEL)
    unit = claim(signals)
    while unit < groups * spans:
        group = unit // spans
        first = group * group_rows + unit % spans * span
        rows = min(span, (group + 1) * group_rows - first)
        # The next unit is claimed before this one ends, so that its first rows can be prefetched.
        unit = claim(signals)
        following = unit // spans * group_rows + unit % spans * span if unit < groups * spans else first
        weights = own.start, first, own.start, following, -(-rows // ROW_UNIT) * ROW_UNIT
        for panel in range(panels):
            count = min(len(y) - panel * _PANEL, _PANEL)
            inputs = _locate_panel(matrix, scratch, group * panels + panel)
            _multiply_panel(matrix, weights, inputs, identity, sums[thread], count)
            for token in range(count):
                source = sums[thread, token]
                target = y[panel * _PANEL + token][first : first + rows]
                for row in range(len(target)):
                    target[row] = source[row]


_share_packing = together(_pack)
_share = together(_work)


@entry
def _multiply(
    signals: np.ndarray, matrix: np.ndarray, x: np.ndarray, scratch: np.ndarray, identity: np.ndarray,
    sums: np.ndarray, y: np.ndarray,
) -> None:  # fmt: skip
    groups = x.shape[1] // matrix[0].columns
    panels = groups * -(-len(x) // _PANEL)
    if panels == 1:
        _pack_panel(matrix, x, scratch, identity, panels - 1)
    else:
        _share_packing(signals, (signals, matrix, x, scratch, identity, panels))
    _share(signals, (signals, matrix, groups, scratch, identity, sums, y))

"""The inner loop of a product, which each kind of format has its own way through."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from llvmlite import ir

from cpu_experts.compiling.simd import F32, Emitter, Value
from cpu_experts.kernels import activations
from cpu_experts.kernels.activations import Packing
from cpu_experts.kernels.arithmetic import Arithmetic
from cpu_experts.kernels.matrix import Matrix


class Tile(NamedTuple):
    """As many rows as a vector has lanes, and the tokens that they meet. All but `count` are addresses."""

    planes: list[Value]
    later_planes: list[Value]  # to prefetch
    sources: Value  # int64 [count]: each token's packed row
    sums: Value  # float32 [count, lanes]
    count: Value


class Rows(ABC):
    def __init__(self, matrix: Matrix, arithmetic: Arithmetic, packing: Packing) -> None:
        self._matrix = matrix
        self._format = matrix.format
        self._arithmetic = arithmetic
        self._packing = packing
        self._lanes = arithmetic.lanes
        self._vector = ir.VectorType(F32, self._lanes)
        self._vector_bytes = 4 * self._lanes

    @abstractmethod
    def add_tile(self, e: Emitter, tile: Tile) -> None:
        """Add the products of the tile's rows with each token to its sums, and prefetch the later tile."""

    def _packed_block(self, e: Emitter, source: Value, position: Value) -> Value:
        return e.at(source, position, activations.block_bytes(self._packing.tier))

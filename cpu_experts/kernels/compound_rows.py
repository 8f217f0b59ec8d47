"""A tile of rows in a compound format, times the tokens.

A block is transposed and unpacked once. For many tokens it waits on the stack, and a lone token meets each sub-block
while that is still in registers. Both add the same numbers in the same order.
"""

from cpu_experts.compiling.simd import F32, I64, Emitter, Value
from cpu_experts.kernels.activations import SCALE
from cpu_experts.kernels.arithmetic import ByteArithmetic, ScaledDot
from cpu_experts.kernels.matrix import prefetch_share
from cpu_experts.kernels.rows import Rows, Tile
from cpu_experts.kernels.unpacking import SubBlock, UnpackedBlock, VectorBlock, to_integers


class CompoundRows(Rows):
    def add_tile(self, e: Emitter, tile: Tile) -> None:
        if not isinstance(self._arithmetic, ByteArithmetic):  # in float32, a second way would only take long to compile
            self._add_for_all(e, tile)
            return
        with e.if_else(e.icmp_signed("==", tile.count, I64(1))) as (alone, together):
            with alone:
                self._add_for_one(e, tile)
            with together:
                self._add_for_all(e, tile)

    def _add_for_all(self, e: Emitter, tile: Tile) -> None:
        unpacked = UnpackedBlock(e, self._matrix, self._lanes)
        with e.repeat(self._matrix.blocks) as block:
            self._prefetch(e, tile, block)
            unpacked.fill(self._matrix.skip(e, tile.planes, block))
            with e.repeat(self._matrix.sub_blocks) as sub_block:
                dot = self._prepare(e, unpacked.read(sub_block))
                position = e.at(sub_block, block, self._matrix.sub_blocks)
                with e.repeat(tile.count) as i:
                    packed = self._packed_block(e, e.read(e.at(tile.sources, i, 8), I64), position)
                    self._add(e, dot, packed, e.at(tile.sums, i, self._vector_bytes))

    def _add_for_one(self, e: Emitter, tile: Tile) -> None:
        source = e.read(tile.sources, I64)
        with e.repeat(self._matrix.blocks) as block:
            self._prefetch(e, tile, block)
            stored = VectorBlock(e, self._matrix, self._matrix.skip(e, tile.planes, block), self._lanes)
            for sub_block in range(self._matrix.sub_blocks):
                packed = self._packed_block(e, source, e.at(I64(sub_block), block, self._matrix.sub_blocks))
                self._add(e, self._prepare(e, stored.unpack(sub_block)), packed, tile.sums)

    def _prefetch(self, e: Emitter, tile: Tile, block: Value) -> None:
        for plane, size in zip(tile.later_planes, self._format.planes, strict=True):
            prefetch_share(e, plane, self._lanes * size, block, self._matrix.blocks)

    def _prepare(self, e: Emitter, sub_block: SubBlock) -> ScaledDot:
        integers = to_integers(e, self._matrix, sub_block.codes, self._packing.offset)
        return self._arithmetic.prepare_scaled(e, self._packing, integers, sub_block.scales, sub_block.minimums)

    def _add(self, e: Emitter, dot: ScaledDot, packed: Value, total: Value) -> None:
        scale = e.splat(e.read(e.at(packed, SCALE), F32), self._lanes)
        e.write(total, e.multiply_add(dot(packed), scale, e.read(total, self._vector)))

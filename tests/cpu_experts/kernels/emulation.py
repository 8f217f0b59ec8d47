"""The few instructions of AVX-512 and AMX that the kernels name, for a CPU that has only AVX2."""

from contextlib import contextmanager
from functools import reduce

import pytest
from llvmlite import ir

from cpu_experts.compiling.simd import F32, I8, I32, I64, like
from cpu_experts.kernels import amx, routines
from cpu_experts.kernels.arithmetic import Avx512
from cpu_experts.tiers import Tier, supported_tiers

ROW = ir.VectorType(I32, 16)


class Emulator(amx.TileEmitter):
    def claim_tiles(self):
        self.registers = self.stack(8 * 1024)

    def release_tiles(self):
        pass

    def row(self, tile, row):
        return self.at(self.at(self.registers, tile, 1024), row, 64)

    def zero_tile(self, tile):
        with self.repeat(16) as row:
            self.write(self.row(tile, row), ir.Constant(ROW, None))

    def load_tile(self, tile, address):
        with self.repeat(16) as row:
            self.write(self.row(tile, row), self.read(self.at(address, row, 64), ROW))

    def store_tile(self, tile, address):
        with self.repeat(16) as row:
            self.write(self.at(address, row, 64), self.read(self.row(tile, row), ROW))

    def add_product(self, sums, left, right):
        with self.repeat(16) as row, self.repeat(16) as pair:
            ours = self.splat(self.read(self.at(self.row(left, row), pair, 4), I32), 16)
            theirs = self.read(self.row(right, pair), ROW)
            total = self.read(self.row(sums, row), ir.VectorType(F32, 16))
            for widen, by in ((self.shl, 16), (self.and_, -1 << 16)):
                total = self.multiply_add(*(self.view(widen(v, like(v, by)), F32) for v in (ours, theirs)), total)
            self.write(self.row(sums, row), total)

    def intrinsic(self, name, result, *args):
        emulated = {
            "x86.avx512.vpdpbusd.512": Emulator.add_byte_products,
            "x86.avx512.pshuf.b.512": Emulator.shuffle_bytes,
            "x86.avx512.permvar.hi.512": Emulator.permute_shorts,
            "x86.avx512.permvar.qi.512": Emulator.permute_bytes,
            "x86.avx512.vpermi2var.qi.512": Emulator.permute_bytes_of_two,
            "x86.avx512.pmultishift.qb.512": Emulator.shift_bytes_out,
            "x86.avx512.mask.gather.dpi.512": Emulator.gather_words,
            "x86.avx512.pmaddw.d.512": Emulator.add_short_products,
        }
        if name not in emulated:
            return super().intrinsic(name, result, *args)
        if name not in self.module.globals:  # as a function, because inlined it would take long to compile
            function = ir.Function(self.module, ir.FunctionType(result, [arg.type for arg in args]), name)
            e = Emulator(function.append_basic_block())
            e.ret(emulated[name](e, *function.args))
        return self.call(self.module.globals[name], args)

    def add_byte_products(self, total, unsigned, signed):
        wide = ir.VectorType(I32, 64)
        products = self.mul(self.zext(self.view(unsigned, I8), wide), self.sext(self.view(signed, I8), wide))
        return reduce(self.add, (self.pick(products, products, range(byte, 64, 4)) for byte in range(4)), total)

    def add_short_products(self, *sides):
        products = self.mul(*(self.sext(side, ir.VectorType(I32, 32)) for side in sides))
        return self.add(*(self.pick(products, products, range(short, 32, 2)) for short in range(2)))

    def shuffle_bytes(self, tables, indexes):
        halves = ([self.pick(v, v, range(first, first + 32)) for v in (tables, indexes)] for first in (0, 32))
        return self.join([self.intrinsic("x86.avx2.pshuf.b", half[0].type, *half) for half in halves])

    def gather_words(self, others, table, indexes, mask, scale):
        halves = (self.pick(indexes, indexes, range(first, first + 8)) for first in (0, 8))
        start = self.ptrtoint(table, I64)
        found = [self.gather(start, self.udiv(self.mul(half, self.splat(scale, 8)), like(half, 4))) for half in halves]
        return self.select(mask, self.join(found), others)

    def permute_bytes(self, table, indexes):
        stored, places = self.stack(128), self.stack(64)
        self.write(stored, table)
        self.write(places, self.and_(indexes, like(indexes, table.type.count - 1)))
        with self.repeat(64) as lane:
            place = self.at(places, lane)
            self.write(place, self.read(self.at(stored, self.zext(self.read(place, I8), I64)), I8))
        return self.read(places, indexes.type)

    def permute_bytes_of_two(self, first, indexes, second):
        return self.permute_bytes(self.join([first, second]), indexes)

    def shift_bytes_out(self, controls, data):
        longs = self.view(data, I64)
        longs = self.pick(longs, longs, [lane // 8 for lane in range(64)])
        return self.trunc(self.lshr(longs, self.zext(controls, longs.type)), data.type)

    def permute_shorts(self, table, indexes):
        found = table
        indexes = self.and_(indexes, like(indexes, 31))
        for lane in map(I32, range(32)):
            found = self.insert_element(found, self.extract_element(table, self.extract_element(indexes, lane)), lane)
        return found


@contextmanager
def every_tier():
    """Within it, the tiers that this CPU lacks are emulated."""
    if Tier.AVX2 not in supported_tiers():
        pytest.skip("this CPU lacks avx2")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(routines, "require_tier", lambda tier: None)
        if Tier.AMX not in supported_tiers():
            patch.setattr(amx, "TileEmitter", Emulator)
        if Tier.AVX512 not in supported_tiers():
            patch.setattr(Avx512, "emitter", Emulator)
        yield

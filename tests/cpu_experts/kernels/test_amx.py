"""On the real tiles where the CPU has them, and elsewhere on an emulation of the few instructions involved."""

import numpy as np
import pytest
from llvmlite import ir

from cpu_experts import tiers
from cpu_experts.compiling.simd import F32, I32, like
from cpu_experts.kernels import amx, routines
from cpu_experts.kernels.arithmetic import ARITHMETIC
from cpu_experts.layout import ExpertLayout
from cpu_experts.local import LocalExperts
from cpu_experts.tiers import Tier, supported_tiers
from tests.cpu_experts.reference import TOLERANCE, Bank, relative_error

pytestmark = pytest.mark.skipif(Tier.AVX2 not in supported_tiers(), reason="this CPU lacks avx2")

LAYOUT = ExpertLayout(256, (192, 96), 10.0)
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

    def look_up(self, table, indexes):
        if "look_up" not in self.module.globals:
            function = ir.Function(self.module, ir.FunctionType(table.type, [table.type] * 2), "look_up")
            e, (entries, places) = ir.IRBuilder(function.append_basic_block()), function.args
            found, places = entries, e.and_(places, like(places, 31))
            for lane in map(I32, range(32)):
                found = e.insert_element(found, e.extract_element(entries, e.extract_element(places, lane)), lane)
            e.ret(found)
        return self.call(self.module.globals["look_up"], [table, indexes])


@pytest.fixture(scope="module", autouse=True)
def tiles():
    with pytest.MonkeyPatch.context() as patch:
        if Tier.AMX not in supported_tiers():
            patch.setattr(amx, "TileEmitter", Emulator)
            patch.setattr(routines, "require_tier", lambda tier: None)
            patch.setitem(ARITHMETIC, Tier.AMX, ARITHMETIC[Tier.AVX2])
        yield


@pytest.fixture(scope="module")
def bank():
    return Bank(LAYOUT, 4)


@pytest.mark.parametrize("layout", [LAYOUT, ExpertLayout(32, (32,), 1.5), ExpertLayout(1024, (544,), np.inf)], ids=str)
def test_matches_float64_and_the_vectors(layout):
    bank = Bank(layout, 3)
    experts, vectors = (LocalExperts(bank.slots(), layout, tier, threads=3) for tier in (Tier.AMX, Tier.AVX2))
    for tokens in (6, 16, 35, 150):  # about as many choose each expert
        batch = bank.batch(tokens, 4)
        got = experts.compute(*batch)
        assert relative_error(got, bank.expected(*batch)) < TOLERANCE[Tier.AMX]
        assert 0 < max(map(relative_error, got + 1e-9, vectors.compute(*batch) + 1e-9)) < 0.03


@pytest.mark.parametrize("counts", [[amx.CROWD - 1], [amx.CROWD, 2, 2, 2]])
def test_a_batch_of_mostly_small_groups_stays_on_the_vectors(bank, counts):
    batch = bank.batch(sum(counts), 1)
    batch[1][:, 0] = np.repeat(range(len(counts)), counts)
    got, want = (LocalExperts(bank.slots(), LAYOUT, tier).compute(*batch) for tier in (Tier.AMX, Tier.AVX2))
    np.testing.assert_array_equal(got, want)


def test_a_small_group_stays_on_the_vectors_beside_a_large_one(bank):
    batch = bank.batch(20, 1)
    batch[1][:, 0] = [0] * 18 + [1] * 2
    got, want = (LocalExperts(bank.slots(), LAYOUT, tier).compute(*batch) for tier in (Tier.AMX, Tier.AVX2))
    assert (got == want).all(1).tolist() == [False] * 18 + [True] * 2


def test_the_result_does_not_depend_on_the_threads(bank):
    batch = bank.batch(100, 3)
    np.testing.assert_array_equal(*(LocalExperts(bank.slots(), LAYOUT, Tier.AMX, n).compute(*batch) for n in (1, 3)))


@pytest.mark.parametrize("poison", [np.nan, np.inf, np.int32(0x7FFFFFFF).view(np.float32)])
def test_a_value_that_is_not_finite_spoils_its_own_token_only(bank, poison):
    experts, (x, slots, weights) = LocalExperts(bank.slots(), LAYOUT, Tier.AMX), bank.batch(21, 1)
    slots[:] = 1
    want = experts.compute(x, slots, weights)
    x[20, 77], weights[2, 0], want[[2, 20]] = poison, poison, np.nan
    np.testing.assert_array_equal(experts.compute(x, slots, weights), want)


@pytest.mark.parametrize("permitted", [False, True])
def test_the_tier_needs_the_kernels_permission(monkeypatch, permitted):
    monkeypatch.setattr(tiers.binding, "get_host_cpu_features", lambda: dict.fromkeys(tiers._NEEDS[Tier.AMX], True))
    monkeypatch.setattr(tiers, "permit_amx", lambda: permitted)
    assert (Tier.AMX in supported_tiers()) == permitted

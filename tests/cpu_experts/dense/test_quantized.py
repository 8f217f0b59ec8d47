"""Dense products in every format, against float64 products with the gguf library's weights."""

import numpy as np
import pytest

from cpu_experts.crew import Crew
from cpu_experts.dense.quantized import QuantizedProducts, join_planes, memory_bytes
from cpu_experts.formats import FORMATS
from cpu_experts.tiers import Tier, best_tier
from tests.cpu_experts.kernels.emulation import every_tier
from tests.cpu_experts.reference import dequantize, random_matrix

ROWS, COLUMNS = 3 * 211, 512  # neither the rows nor a third of them are whole tiles


class Case:
    def __init__(self, name, tier, rows=ROWS, threads=3):
        self.rng = np.random.default_rng(0)
        parts = [random_matrix(self.rng, FORMATS[name], height, COLUMNS) for height in (2, rows - 2)]
        self.weights = np.vstack([dequantize(part) for part in parts])
        self.memory = np.empty(memory_bytes(FORMATS[name], rows, COLUMNS), np.uint8)
        join_planes(parts, self.memory)
        self.products = QuantizedProducts(tier, Crew(threads))
        self.matrix = self.products.describe(FORMATS[name], rows, COLUMNS, self.memory)
        self.tolerance = 1e-6 if tier is Tier.PORTABLE else 0.01

    def inputs(self, tokens, groups=1):
        return self.rng.standard_normal((tokens, groups * COLUMNS), np.float32)

    def check(self, tokens, groups=1):
        x = self.inputs(tokens, groups)
        shares = zip(np.split(x, groups, 1), np.split(self.weights, groups), strict=True)
        want = np.hstack([inputs @ weights.T for inputs, weights in shares])
        errors = self.products.multiply(x, self.matrix, groups) - want
        assert np.abs(errors).max() < self.tolerance * np.abs(want).max()


@pytest.mark.parametrize("tier", sorted({Tier.PORTABLE, best_tier()}))
@pytest.mark.parametrize("name", FORMATS)
def test_every_format(name, tier):
    case = Case(name, tier)
    for tokens, groups in [(1, 1), (1, 3), (4, 1), (33, 1), (131, 3)]:
        case.check(tokens, groups)


def test_fewer_rows_than_a_tile():
    Case("Q8_0", Tier.PORTABLE, rows=3).check(5)


def test_long_prompts_take_amx_tiles():
    with every_tier():
        tiles, vectors = (Case("Q8_0", tier) for tier in (Tier.AMX, Tier.AVX2))
        tiles.check(90, groups=3)
        x = tiles.inputs(66)
        got, want = (case.products.multiply(x, case.matrix) for case in (tiles, vectors))
    assert (got == want).all(1).tolist() == [False] * 64 + [True] * 2


def test_a_token_depends_neither_on_its_batch_nor_on_the_threads():
    alone, crew = (Case("Q8_0", Tier.PORTABLE, threads=threads) for threads in (1, 3))
    x = crew.inputs(70)
    x[3, 100] = np.inf
    together = crew.products.multiply(x, crew.matrix)
    assert np.isnan(together[3]).all()
    np.testing.assert_array_equal(together, np.vstack([alone.products.multiply(row[None], alone.matrix) for row in x]))


def test_what_does_not_fit_is_refused():
    case = Case("Q8_0", Tier.PORTABLE)
    for x, groups in [(case.inputs(1, 2), 1), (case.inputs(1, 2), 2)]:
        with pytest.raises(ValueError, match="cannot multiply"):
            case.products.multiply(x, case.matrix, groups)
    with pytest.raises(ValueError, match="not a Q8_0 matrix"):
        case.products.describe(FORMATS["Q8_0"], ROWS + 1, COLUMNS, case.memory)

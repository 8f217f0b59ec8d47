"""On the real tiles where the CPU has them, and elsewhere on an emulation."""

import numpy as np
import pytest

from cpu_experts import tiers
from cpu_experts.activation import Activation
from cpu_experts.kernels import amx
from cpu_experts.layout import ExpertFormats, ExpertLayout
from cpu_experts.tiers import Tier, supported_tiers
from tests.cpu_experts.kernels.emulation import every_tier
from tests.cpu_experts.reference import ALL_MXFP4, MIXED, MXFP4, Q2_K, Q8_0, TOLERANCE, Bank, relative_error

LAYOUT = ExpertLayout(256, (160,), Activation(10.0), MIXED)
LARGE_GROUP = max(map(amx.large_group, MIXED))


@pytest.fixture(scope="module", autouse=True)
def tiles():
    with every_tier():
        yield


@pytest.fixture(scope="module")
def bank():
    return Bank([LAYOUT], [4])


@pytest.mark.parametrize(
    "layout",
    [
        LAYOUT,
        ExpertLayout(32, (32, 64), Activation(1.5, alpha=1.702, up_offset=1.0), ALL_MXFP4),
        ExpertLayout(256, (256,), Activation(), ExpertFormats(Q8_0, Q2_K, MXFP4)),
    ],
    ids=str,
)
def test_matches_float64_and_the_vectors(layout):
    bank = Bank([layout], [3])
    experts, vectors = (bank.local(tier, threads=3) for tier in (Tier.AMX, Tier.AVX2))
    largest = max(map(amx.large_group, layout.formats))
    for tokens in (largest + 2, largest + 11, 35, 150):  # about as many choose each expert
        batch = bank.batch(tokens, 4)
        got = experts.compute(*batch)
        assert relative_error(got, bank.expected(*batch)) < TOLERANCE[Tier.AMX]
        assert 0 < max(map(relative_error, got + 1e-9, vectors.compute(*batch) + 1e-9)) < 0.03


@pytest.mark.parametrize("counts", [[LARGE_GROUP - 1], [LARGE_GROUP, *[LARGE_GROUP // 2] * 3]])
def test_a_batch_of_mostly_small_groups_stays_on_the_vectors(bank, counts):
    batch = bank.batch(sum(counts), 1)
    batch[1][:, 0] = np.repeat(range(len(counts)), counts)
    got, want = (bank.local(tier).compute(*batch) for tier in (Tier.AMX, Tier.AVX2))
    np.testing.assert_array_equal(got, want)


def test_a_small_group_stays_on_the_vectors_beside_a_large_one(bank):
    batch = bank.batch(20, 1)
    batch[1][:, 0] = [0] * 18 + [1] * 2
    got, want = (bank.local(tier).compute(*batch) for tier in (Tier.AMX, Tier.AVX2))
    assert (got == want).all(1).tolist() == [False] * 18 + [True] * 2


def test_the_result_does_not_depend_on_the_threads(bank):
    batch = bank.batch(100, 3)
    np.testing.assert_array_equal(*(bank.local(Tier.AMX, n).compute(*batch) for n in (1, 3)))


@pytest.mark.parametrize("poison", [np.nan, np.inf, np.int32(0x7FFFFFFF).view(np.float32)])
def test_a_value_that_is_not_finite_spoils_its_own_token_only(bank, poison):
    experts = bank.local(Tier.AMX)
    x, slots, weights = bank.batch(21, 1)
    slots[:] = 1
    want = experts.compute(x, slots, weights)
    x[20, 77], weights[2, 0], want[[2, 20]] = poison, poison, np.nan
    np.testing.assert_array_equal(experts.compute(x, slots, weights), want)


@pytest.mark.parametrize("permitted", [False, True])
def test_the_tier_needs_the_kernels_permission(monkeypatch, permitted):
    monkeypatch.setattr(tiers.binding, "get_host_cpu_features", lambda: dict.fromkeys(tiers._NEEDS[Tier.AMX], True))
    monkeypatch.setattr(tiers, "permit_amx", lambda: permitted)
    assert (Tier.AMX in supported_tiers()) == permitted

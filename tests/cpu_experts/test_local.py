import numpy as np
import pytest

import cpu_experts.local
from cpu_experts.activation import Activation
from cpu_experts.crew import Crew
from cpu_experts.formats import FORMATS
from cpu_experts.layout import ExpertFormats, ExpertLayout
from cpu_experts.local import LocalExperts
from cpu_experts.tiers import Tier, supported_tiers
from tests.cpu_experts.kernels.emulation import every_tier
from tests.cpu_experts.reference import (
    ALL_MXFP4,
    ALL_Q8_0,
    IQ2_XXS,
    MIXED,
    MXFP4,
    OTHERWISE_MIXED,
    Q2_K,
    TOLERANCE,
    Bank,
    relative_error,
)

LAYOUT = ExpertLayout(256, (160, 128, 96), Activation(10.0), MIXED)


def formats_named(*names):
    return ExpertFormats(*(FORMATS[name] for name in names))


@pytest.fixture(params=list(Tier))
def tier(request):
    if request.param not in supported_tiers():
        pytest.skip(f"this CPU lacks {request.param}")
    return request.param


@pytest.fixture(scope="module")
def bank():
    return Bank([LAYOUT], [4])


@pytest.fixture
def experts(bank, tier):
    return bank.local(tier)


@pytest.mark.parametrize(
    "layout",
    [
        LAYOUT,
        ExpertLayout(32, (32,), Activation(1.5, alpha=1.702, up_offset=1.0), OTHERWISE_MIXED),
        ExpertLayout(1024, (512,), Activation(), ALL_Q8_0),
        ExpertLayout(4096, (256,), Activation(10.0), ExpertFormats(MXFP4, MXFP4, Q2_K)),
        ExpertLayout(256, (256, 256), Activation(10.0), ExpertFormats(IQ2_XXS, IQ2_XXS, Q2_K)),
        ExpertLayout(96, (32, 32), Activation(7.0, 1.702, 1.0), formats_named("NVFP4", "NVFP4_CT", "NVFP4")),
        ExpertLayout(128, (128, 256), Activation(), formats_named("FP8_ROW", "MXFP8", "FP8_BLOCK")),
        ExpertLayout(160, (64,), Activation(), formats_named("FP8_BLOCK32", "FP8_BLOCK32", "FP8_ROW")),
        ExpertLayout(544, (1120,), Activation(10.0), ALL_MXFP4),
    ],
    ids=str,
)
def test_matches_float64(layout, tier):
    bank = Bank([layout], [3])
    experts = bank.local(tier)
    for tokens in (1, 70):  # 70 is more than one pass over an expert takes
        batch = bank.batch(tokens, 4)
        assert relative_error(experts.compute(*batch), bank.expected(*batch)) < TOLERANCE[tier]


def test_a_token_does_not_depend_on_its_batch(bank, experts, tier):
    if tier is Tier.AMX:
        pytest.skip("tiles round differently from the vectors that serve a lone token")
    batch = bank.batch(90, 3)
    alone = [experts.compute(*(array[t : t + 1] for array in batch))[0] for t in range(90)]
    np.testing.assert_array_equal(experts.compute(*batch), alone)


def test_integer_tiers_agree_bit_for_bit(bank):
    with every_tier():
        wide, narrow = (bank.local(tier) for tier in (Tier.AVX512, Tier.AVX2))
        for tokens in (1, 40):
            np.testing.assert_array_equal(wide.compute(*bank.batch(tokens, 3)), narrow.compute(*bank.batch(tokens, 3)))


@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_spoils_its_own_token_only(bank, experts, poison):
    x, slots, weights = bank.batch(4, 2)
    slots[:, 0] = 1
    clean = experts.compute(x, slots, weights)
    x[1, 77] = weights[2, 0] = poison
    got = experts.compute(x, slots, weights)
    assert np.isnan(got[1:3]).all()
    np.testing.assert_array_equal(got[[0, 3]], clean[[0, 3]])


@pytest.mark.parametrize("size", [1e-12, 1e4, 1e30])
def test_tiny_and_huge_activations(bank, experts, tier, size):
    x, slots, weights = bank.batch(8, 3)
    # One channel for each token: beside the clamp, any rounding of a huge sum would be huge too.
    x = np.eye(*x.shape, dtype=np.float32) * x * np.float32(size)
    assert relative_error(experts.compute(x, slots, weights), bank.expected(x, slots, weights)) < TOLERANCE[tier]


def test_zeros_and_empty_batches(bank, experts):
    x, slots, weights = bank.batch(3, 2)
    x[0], slots[1], weights[2] = 0, -1, 0
    x[1], weights[1] = np.nan, np.nan  # of a token that chose nothing here
    assert (experts.compute(x, slots, weights) == 0).all()
    assert experts.compute(x[:0], slots[:0], weights[:0]).shape == (0, LAYOUT.hidden)


def test_size_classes_share_a_crew(tier):
    bank = Bank([LAYOUT, ExpertLayout(256, LAYOUT.widths, Activation(10.0), ALL_Q8_0)], [2, 2])
    crew = Crew(3)
    for size_class, layout in enumerate(bank.store.layouts):
        batch = bank.batch(9, 2)
        shared = LocalExperts(bank.slots(size_class), layout, tier, crew)
        np.testing.assert_array_equal(shared.compute(*batch), bank.local(tier, 1, size_class).compute(*batch))


def test_no_slots(bank, tier):
    x, slots, weights = bank.batch(3, 2)
    empty = LocalExperts(bank.slots()[:0], LAYOUT, tier, Crew(1))
    assert (empty.compute(x, np.full_like(slots, -1), weights) == 0).all()
    with pytest.raises(ValueError, match="below 0"):
        empty.compute(x, np.zeros_like(slots), weights)


def test_any_kind_of_array_runs_without_compiling(bank, experts):
    x, slots, weights = bank.batch(5, 2)
    want = experts.compute(x, slots, weights)
    x.flags.writeable = False
    np.testing.assert_array_equal(experts.compute(x, slots.astype(np.int64), np.asfortranarray(weights)), want)
    assert len(cpu_experts.local._compute.signatures) == 1


def test_bad_input_is_refused(bank, experts, tier):
    x, slots, weights = bank.batch(2, 2)
    with pytest.raises(ValueError, match="do not fit together"):
        experts.compute(x[:, :32], slots, weights)
    slots[1, 1] = 4
    with pytest.raises(ValueError, match="below 4"):
        experts.compute(x, slots, weights)
    with pytest.raises(ValueError, match="slots must be contiguous"):
        LocalExperts(bank.slots()[:, 1:], LAYOUT, tier, Crew(1))

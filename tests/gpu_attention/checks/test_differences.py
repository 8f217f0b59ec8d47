import torch

from gpu_attention.checks.differences import relative_difference, share_of_other_choices, share_of_other_codes
from gpu_attention.formats.numbers import pack_fp4, unpack_fp4


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def test_rounding_is_a_small_difference_even_beside_rows_of_almost_nothing():
    want = normal(4, 1000) * torch.tensor([1e20, 1e19, 1e-30, 0])[:, None]
    got = want.bfloat16()
    got[2] = 0
    assert relative_difference(got, want) < 0.003


def test_a_few_wrong_values_are_not_lost_among_many_or_behind_a_huge_token():
    want = normal(24, 100_000)
    want[0] *= 1000
    got = want.clone()
    got[5, -32:] = 0
    assert relative_difference(got, want) > 0.05


def test_integers_must_be_equal():
    want = torch.arange(1000)
    assert relative_difference(want.clone(), want) == 0
    assert relative_difference(want.clamp(max=998), want) == 1


def test_a_block_whose_scale_went_the_other_way_is_let_off():
    x = normal(1, 128)
    x[0, 0] = 3  # the most that a scale of 1/2 holds
    want = unpack_fp4(*pack_fp4(x))
    x[0, 0] = 3.000001
    got = unpack_fp4(*pack_fp4(x))
    assert (got != want).sum() > 5
    assert share_of_other_codes(got, want) == 0
    assert share_of_other_codes(unpack_fp4(*pack_fp4(1.2 * x)), want) > 0.05


def test_choices_may_differ_by_near_ties_but_not_in_order_or_number():
    want = torch.tensor([[1, 3, 5, 7, 9, 11, 13, -1]])

    def difference(*got):
        return share_of_other_choices(torch.tensor([got]), want)

    assert difference(0, 1, 5, 7, 9, 11, 14, -1) == 0
    assert difference(0, 1, 2, 7, 9, 11, 14, -1) > 0
    assert difference(3, 1, 5, 7, 9, 11, 13, -1) == 1
    assert difference(1, 3, 5, 7, 9, 11, 13, 14) == 1

import pytest

from cpu_experts.activation import Activation
from cpu_experts.formats import MXFP4, Q8_0
from cpu_experts.formats.nvfp4 import NVFP4
from cpu_experts.layout import ExpertFormats, ExpertLayout, split_width
from tests.cpu_experts.reference import ALL_MXFP4, ALL_Q8_0, Q2_K


def test_sizes_are_the_checkpoints():
    layout = ExpertLayout(4096, (1536, 512), Activation(10.0), ALL_MXFP4)
    assert (layout.inter, layout.expert_bytes) == (2048, 13_369_344)
    assert layout.slice_bytes == (10_027_008, 3_342_336)
    assert ALL_Q8_0.expert_bytes(4096, 2048) == 26_738_688
    assert ExpertFormats(MXFP4, MXFP4, Q8_0).expert_bytes(4096, 2048) == 17_825_792


@pytest.mark.parametrize("arguments", [(48, (32,), 1), (32, (), 1), (32, (0,), 1), (32, (40,), 1), (32, (32,), 0)])
def test_impossible_layouts_are_refused(arguments):
    hidden, widths, limit = arguments
    with pytest.raises(ValueError, match=r"must be positive|not whole blocks"):
        ExpertLayout(hidden, widths, Activation(limit), ALL_MXFP4)


def test_a_slice_is_whole_blocks_of_its_down():
    with pytest.raises(ValueError, match="multiples of 256 wide"):
        ExpertLayout(64, (256, 128), Activation(1), ExpertFormats(Q8_0, Q8_0, Q2_K))


@pytest.mark.parametrize(
    ("inter", "shares", "widths"),
    [
        (2048, [1], (2048,)),
        (2048, [14, 14, 14, 14], (512,) * 4),
        (2048, [3, 1], (1536, 512)),
        (2048, [1, 1, 1], (704, 672, 672)),
        (96, [1000, 0.1], (64, 32)),
    ],
)
def test_split_width(inter, shares, widths):
    assert split_width(inter, shares, 32) == widths


@pytest.mark.parametrize(
    ("inter", "shares"), [(64, [1, 1, 1]), (48, [1]), (64, []), (64, [1, 0]), (64, [float("nan")])]
)
def test_impossible_splits_are_refused(inter, shares):
    with pytest.raises(ValueError, match=r"cannot be cut|positive share"):
        split_width(inter, shares, 32)


@pytest.mark.parametrize("widths", [(512,), (256, 128, 128)])
def test_each_slice_of_down_has_its_own_row_scales(widths):
    formats = ExpertFormats(NVFP4, NVFP4, NVFP4)
    size = 1_769_472 + 4 * (2 * 512 + len(widths) * 2048)
    assert ExpertLayout(2048, widths, Activation(), formats).expert_bytes == size
    assert formats.expert_bytes(2048, 512, len(widths)) == size

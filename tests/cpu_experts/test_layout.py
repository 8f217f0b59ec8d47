import pytest

from cpu_experts.layout import ExpertLayout, split_width


def test_sizes_are_the_checkpoints():
    layout = ExpertLayout(4096, (1536, 512), 10.0)
    assert (layout.inter, layout.expert_bytes) == (2048, 13_369_344)
    assert layout.slice_bytes == (10_027_008, 3_342_336)


@pytest.mark.parametrize("arguments", [(48, (32,), 1), (32, (), 1), (32, (0,), 1), (32, (40,), 1), (32, (32,), 0)])
def test_impossible_layouts_are_refused(arguments):
    with pytest.raises(ValueError, match="must be positive"):
        ExpertLayout(*arguments)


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
    assert split_width(inter, shares) == widths


@pytest.mark.parametrize(
    ("inter", "shares"), [(64, [1, 1, 1]), (48, [1]), (64, []), (64, [1, 0]), (64, [float("nan")])]
)
def test_impossible_splits_are_refused(inter, shares):
    with pytest.raises(ValueError, match=r"cannot be cut|positive share"):
        split_width(inter, shares)

"""How far a kernel's result is from its twin's. Each measure is a share, and NaN if the kernel gave NaN."""

import torch
from torch import Tensor

from gpu_attention.formats.numbers import FP4_BLOCK

_WORST_VALUE_FACTOR = 4  # a single value may be this many times further off than the whole
_NEAR_TIES = 2  # for each token


def relative_difference(got: Tensor, want: Tensor) -> float:
    """For results that only rounding may set apart. Integers must be equal.

    Each row counts alike, so that a token with huge activations hides no other. The worst value counts too, so that one
    wrong head or tile is not lost among many right ones.
    """
    if not want.is_floating_point():
        return 0.0 if torch.equal(got, want) else 1.0
    errors, want = _scaled_by_row(got, want)
    whole = errors.norm() / want.norm().clamp_min(1e-30)
    return float(torch.maximum(whole, errors.max() / _WORST_VALUE_FACTOR))


def share_of_other_codes(got: Tensor, want: Tensor) -> float:
    """For rows that were stored as FP8 or FP4: the share of values that are off by more than 1% of their row's largest.

    A value on the edge between two codes may go either way, and so may a block's scale. So one block is let off.
    """
    errors, _ = _scaled_by_row(got, want)
    if not errors.isfinite().all():
        return torch.nan
    return max(int((errors > 0.01).sum()) - FP4_BLOCK, 0) / errors.numel()


def share_of_other_choices(got: Tensor, want: Tensor) -> float:
    """For choices [T, k], which rise and then end in -1: the share of the twin's that the worst token lacks.

    The order of a sum decides between scores that almost tie, so a few are let off.
    """
    rising = (got[:, 1:] > got[:, :-1]) | (got[:, 1:] < 0)
    if not rising.all() or not torch.equal(got < 0, want < 0):
        return 1.0
    lacking = max(int((~torch.isin(theirs, ours)).sum()) for ours, theirs in zip(got, want, strict=True))
    return max(lacking - _NEAR_TIES, 0) / want.shape[1]


def _scaled_by_row(got: Tensor, want: Tensor) -> tuple[Tensor, Tensor]:
    """The errors' sizes and `want`, each [rows, values], as shares of the largest value in that row of `want`."""
    rows = len(want) if want.dim() > 1 else 1
    got = got.reshape(rows, -1).float()
    want = want.reshape(rows, -1).float()
    largest = want.abs().amax(1, keepdim=True)
    # A row that is almost zero may be nothing but rounding.
    scale = largest.clamp_min(0.01 * largest.mean()).clamp_min(1e-30)
    return (got - want).abs_().div_(scale), want / scale

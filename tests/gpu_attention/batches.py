"""Batches, rings and pages for the attention kernels' tests. Memory that a kernel should not read holds NaN."""

import pytest
import torch

from gpu_attention.checks.inputs import RandomInputs, page_count
from gpu_attention.tokens import PAGE_TOKENS
from tests.conftest import HAS_GPU
from tests.gpu_attention.interpreter import mend_narrow_floats

DEVICE = "cuda" if HAS_GPU else "cpu"
F32, BF16, PACKED = torch.float32, torch.bfloat16, torch.uint8

if not HAS_GPU:
    mend_narrow_floats()


def on_gpu(*values):
    """A case that is too large for the interpreter."""
    return pytest.param(*values, marks=pytest.mark.gpu)


def make_tokens(runs, longest=None):
    """For runs (start, end), each in a lane of its own from 1 on, with shuffled pages. It seeds what follows."""
    torch.manual_seed(0)
    return RandomInputs(torch.device(DEVICE)).tokens(runs, longest or max(end for _, end in runs))


def normal(*shape, dtype=F32):
    """A range of wider rows, as the projections give."""
    width = torch.Size(shape[1:]).numel()
    wider = torch.full((shape[0], -(-width // 16) * 16 + 32), torch.nan, dtype=dtype, device=DEVICE)
    return wider[:, 16 : 16 + width].normal_().unflatten(1, shape[1:])


def gains(width):
    return 0.5 + torch.rand(width, device=DEVICE)


def frequencies_for(rotary):
    return 10000 ** -torch.arange(0, 1, 2 / rotary, device=DEVICE)


def unused(count, rows, row):
    """[count, rows, length] for a row's type and length, as a view into something larger."""
    dtype, length = row
    size = -(-rows * length // 16) * 16
    memory = torch.full((count, size + 32), 255 if dtype == PACKED else torch.nan, dtype=dtype, device=DEVICE)
    return memory[:, 16 : 16 + rows * length].unflatten(1, (rows, length))


def ring_of(tokens, length, row, kept, make_rows):
    """A ring that holds the `kept` positions before each run, from make_rows(count)."""
    ring = unused(len(tokens.page_table), length, row)
    for run in tokens.runs:
        earlier = torch.arange(max(run.start - kept, 0), run.start, device=DEVICE)
        ring[run.lane, earlier % length] = make_rows(kept)[: len(earlier)]
    return ring


def pages_of(tokens, ratio, row, make_rows=None, until="end"):
    """Pages that hold each run's rows up to its `until`, from make_rows(count)."""
    per_page = PAGE_TOKENS // ratio
    pages = unused(page_count(tokens), per_page, row)
    for run in tokens.runs if make_rows else []:
        numbers = torch.arange(getattr(run, until) // ratio, device=DEVICE)
        pages[tokens.page_table[run.lane, numbers // per_page], numbers % per_page] = make_rows(len(numbers) + 1)[1:]
    return pages


def assert_near(got, want, tolerance=None):
    """Each token's error, as a share of its length. Rounding to bfloat16 alone makes up to 0.003."""
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    tolerance = tolerance or (1e-5 if want.dtype == F32 else 6e-3)
    got, want = got.flatten(1).double(), want.flatten(1).double()
    assert ((got - want).norm(dim=1) / want.norm(dim=1)).max() < tolerance


def assert_only_nan(got, token):
    assert got[token].isnan().all()
    assert got.isnan().sum() == got[token].numel()

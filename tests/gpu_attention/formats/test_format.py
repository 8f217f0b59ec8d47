from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl

from cpu_experts.formats import MXFP4, Q8_0
from gpu_attention.experts.slot_layout import find_rows
from gpu_attention.formats.format import gpu_format
from gpu_attention.formats.unpacking import operand_channel
from tests.gpu_attention.compilation import compile_launches
from tests.gpu_attention.formats.matrices import dequantized
from tests.gpu_attention.products import DEVICE, PRECISIONS, meta, seeded_and_poisoned  # noqa: F401

EVERY_FORMAT = pytest.mark.parametrize("weight_format", [MXFP4, Q8_0], ids=str)
ROWS, COLUMNS, STEP = 16, 480, 512
EXTREME_SCALES = {
    MXFP4: torch.tensor([70, 100, 120, 126, 127, 128, 160], dtype=torch.uint8),
    Q8_0: torch.tensor([0, 2.0**-24, -3e-6, 0.0123, -0.777, 1, 65504], dtype=torch.float16),
}


def extreme_matrix(weight_format):
    """Each byte of codes under each of the extreme scales: the planes end to end, and what they mean."""
    blocks = ROWS * COLUMNS // weight_format.block
    codes = torch.randperm(256).to(torch.uint8).repeat(blocks)[: blocks * weight_format.planes[0]]
    scales = EXTREME_SCALES[weight_format].repeat(blocks)[:blocks].view(torch.uint8)
    want = dequantized(weight_format, (codes.view(ROWS, -1), scales.view(ROWS, -1)))
    return torch.cat([codes, scales]).to(DEVICE), want


@triton.jit
def _store_operand(stored, out, FORMAT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr):
    rows = tl.arange(0, ROWS)[:, None]
    operand = FORMAT.operand(find_rows(stored, ROWS, COLUMNS, 0, rows, FORMAT), 0, COLUMNS, STEP, out.dtype.element_ty)
    channels = operand_channel(tl.arange(0, STEP))[None, :]
    tl.store(out + rows * STEP + channels, operand.to(tl.float32) * FORMAT.headroom)


@triton.jit
def _store_dots(stored, x, out, FORMAT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, GROUPS: tl.constexpr):
    rows = tl.arange(0, ROWS)[:, None]
    groups = tl.arange(0, GROUPS)
    planes = find_rows(stored, ROWS, COLUMNS, 0, rows, FORMAT)
    tl.store(
        out + rows * GROUPS + groups[None, :], FORMAT.dots(planes, groups, x + 32 * groups, groups < COLUMNS // 32)
    )


@EVERY_FORMAT
def test_the_decoder_reads_what_gguf_reads(weight_format):
    stored, want = extreme_matrix(weight_format)
    assert torch.equal(gpu_format(weight_format).expand(stored, ROWS, COLUMNS), want)


@EVERY_FORMAT
@pytest.mark.parametrize("dtype", PRECISIONS)
def test_an_operand_is_the_weights_rounded_once(weight_format, dtype):
    stored, want = extreme_matrix(weight_format)
    got = torch.empty(ROWS, STEP, dtype=dtype, device=DEVICE)
    _store_operand[1,](stored, got, gpu_format(weight_format), ROWS, COLUMNS, STEP)
    assert torch.equal(got, torch.nn.functional.pad(want, (0, STEP - COLUMNS)).to(dtype))


@EVERY_FORMAT
@pytest.mark.parametrize("dtype", PRECISIONS)
def test_dots_are_exact_for_inputs_that_int8_holds(weight_format, dtype):
    stored, weights = extreme_matrix(weight_format)
    x = torch.randint(-127, 128, (STEP // 32, 32), device=DEVICE).to(dtype)
    x[:, 9] = -127
    x[-1] = torch.nan  # beyond the row's end
    got = torch.empty(ROWS, STEP // 32, device=DEVICE)
    _store_dots[1,](stored, x, got, gpu_format(weight_format), ROWS, COLUMNS, STEP // 32)
    want = (weights.double().view(ROWS, -1, 32) * x[:-1].double()).sum(2)
    torch.testing.assert_close(got, torch.nn.functional.pad(want, (0, 1)).float(), rtol=1e-6, atol=0)


def test_an_unknown_format_is_refused_by_name():
    with pytest.raises(ValueError, match="cannot multiply weights in Q9_K"):
        gpu_format(SimpleNamespace(name="Q9_K", block=256, planes=(288, 2)))


@triton.jit
def _call_dots(out, FORMAT: tl.constexpr):
    tl.store(out, FORMAT.dots())


@triton.jit
def _before_an_edit():
    return 1.0


@triton.jit
def _after_an_edit():
    return 2.0


def launch_before_and_after_an_edit():
    for dots in _before_an_edit, _after_an_edit:
        _call_dots.device_caches.clear()  # as in a new process, which finds only the cache on disk
        _call_dots[1,](meta(1), replace(gpu_format(Q8_0), dots=dots))


def test_an_edited_format_is_compiled_again():
    assert len(compile_launches(launch_before_and_after_an_edit)) == 2

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from cpu_experts.formats import FORMATS, MXFP4, Q8_0, Quantized
from gpu_attention.formats import GPU_FORMATS, gpu_format, unpacking
from gpu_attention.formats.products import dots, find_rows, operand, row_factors
from gpu_attention.formats.unpacking import in_operand_order, operand_channel
from tests.cpu_experts.reference import MINIFLOATS, real_blocks
from tests.gpu_attention.compilation import compile_launches
from tests.gpu_attention.formats.matrices import dequantized, every_format, on_device, random_matrix
from tests.gpu_attention.products import DEVICE, PRECISIONS, meta, seeded_and_poisoned  # noqa: F401

ROWS, STEP = 32, 1024
EXTREME_SCALES = {
    MXFP4: np.array([70, 100, 120, 126, 127, 128, 160], np.uint8),
    Q8_0: np.array([0, 2.0**-24, -3e-6, 0.0123, -0.777, 1, 65504], np.float16),
}


def awkward_matrix(weight_format):
    """It is a block short of a step. Where a block has just one scale, every byte of codes meets the extreme ones."""
    columns = STEP - weight_format.block
    if weight_format not in EXTREME_SCALES:
        return random_matrix(weight_format, ROWS, columns)
    codes = np.resize(torch.randperm(256).numpy().astype(np.uint8), weight_format.plane_shapes(ROWS, columns)[0])
    scales = np.resize(EXTREME_SCALES[weight_format], (ROWS, columns // weight_format.block)).view(np.uint8)
    return on_device(Quantized(weight_format, (codes, scales)), columns)


@triton.jit
def _store_operand(
    out,
    memory,
    grid,
    FORMAT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    DTYPE: tl.constexpr,
):
    rows = tl.arange(0, ROWS)[:, None]
    start = tl.program_id(0) * STEP
    planes = find_rows(memory, ROWS, COLUMNS, 0, rows, FORMAT)
    weights = operand(planes, grid, start, COLUMNS, STEP, DTYPE, FORMAT).to(tl.float32)
    weights *= FORMAT.headroom * row_factors(planes, FORMAT)
    tl.store(out + rows * tl.num_programs(0) * STEP + start + tl.arange(0, STEP)[None, :], weights)


@triton.jit
def _store_dots(
    out, x, memory, grid, FORMAT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, GROUPS: tl.constexpr
):
    rows = tl.arange(0, ROWS)[:, None]
    groups = tl.arange(0, GROUPS)
    planes = find_rows(memory, ROWS, COLUMNS, 0, rows, FORMAT)
    sums = dots(planes, grid, groups, x + 32 * groups, groups < COLUMNS // 32, FORMAT)
    tl.store(out + rows * GROUPS + groups[None, :], sums * row_factors(planes, FORMAT))


def arguments_of(matrix):
    weight_format = gpu_format(matrix.format)
    return matrix.memory, weight_format.grid_on(matrix.memory.device), weight_format, *matrix.shape


def padded(weights):
    return torch.nn.functional.pad(weights, (0, STEP - weights.shape[1]))


def test_the_gpu_has_every_format_in_the_same_planes():
    assert GPU_FORMATS.keys() == FORMATS.keys()
    for name, each in GPU_FORMATS.items():
        for field in ("block", "planes", "has_row_scales", "row_scales_divide"):
            assert getattr(each, field) == getattr(FORMATS[name], field)


@every_format()
def test_float32_weights_are_those_that_gguf_reads(weight_format):
    matrix = awkward_matrix(weight_format)
    ids = torch.tensor([0, 31, 7, 7, 16, *range(20, 30)], dtype=torch.int32, device=DEVICE)
    tolerance = 4e-7 if weight_format.row_scales_divide else 0  # a GPU's division is not rounded exactly
    torch.testing.assert_close(matrix.unpack(ids), dequantized(matrix)[ids].float(), rtol=tolerance, atol=0)


def test_so_are_weights_that_llama_cpp_quantised(shared_data):
    for name, blocks in real_blocks(shared_data).items():
        matrix = on_device(FORMATS[name].from_gguf(blocks[:16]), FORMATS[name].block)
        assert torch.equal(
            matrix.unpack(torch.arange(16, dtype=torch.int32, device=DEVICE)), dequantized(matrix).float()
        )


@every_format()
def test_a_bfloat16_operand_is_the_weights_rounded(weight_format):
    matrix = awkward_matrix(weight_format)
    got = torch.empty(ROWS, STEP, dtype=torch.bfloat16, device=DEVICE)
    _store_operand[2,](got, *arguments_of(matrix), STEP // 2, tl.bfloat16)
    want = padded(dequantized(matrix))
    if weight_format in EXTREME_SCALES:
        assert torch.equal(got, want.bfloat16())
    # Elsewhere the scale and the minimum are rounded too. Each may be larger than any weight that is left of them.
    errors = (got - want).view(ROWS, -1, 32).abs().amax(2)
    largest = want.view(ROWS, -1, 32).abs().amax(2)
    assert (errors <= (2**-6 if weight_format.has_minimums else 2**-7) * largest).all()


@pytest.mark.parametrize("weight_format", MINIFLOATS, ids=str)
def test_only_a_float32_block_scale_makes_a_bfloat16_operand_round(weight_format):
    """And then once. `got` is float32 here, so that what the row scales do to it shows."""
    matrix = awkward_matrix(weight_format)
    got = torch.empty(ROWS, STEP, device=DEVICE)
    _store_operand[STEP // 64,](got, *arguments_of(matrix), 64, tl.bfloat16)
    tolerance = 2**-8 + 2**-14 if weight_format.name.startswith("FP8_BLOCK") else 4e-7
    torch.testing.assert_close(got, padded(dequantized(matrix)).float(), rtol=tolerance, atol=0)


@every_format()
@pytest.mark.parametrize("dtype", PRECISIONS)
def test_dots_are_exact_for_inputs_that_int8_holds(weight_format, dtype):
    matrix = awkward_matrix(weight_format)
    x = torch.randint(-127, 128, (STEP // 32, 32), device=DEVICE).to(dtype)
    x[:, 9] = -127
    products = padded(dequantized(matrix)).view(ROWS, -1, 32) * x.double()
    x[matrix.shape[1] // 32 :] = torch.nan  # beyond the row's end
    got = torch.empty(ROWS, STEP // 32, device=DEVICE)
    _store_dots[1,](got, x, *arguments_of(matrix), STEP // 32)
    assert ((got - products.sum(2)).abs() <= 1e-6 * products.abs().sum(2)).all()


@triton.jit
def _store_orders(out):
    columns = tl.arange(0, 256)[None, :]
    tl.store(out + columns, in_operand_order(columns, 128))
    tl.store(out + 256 + columns, operand_channel(columns, 128))


@pytest.mark.parametrize(("takes_pairs", "run"), [(True, 2), (False, 8)])
def test_each_lane_of_the_tensor_cores_gets_one_group(monkeypatch, takes_pairs, run):
    if DEVICE == "cuda":
        pytest.skip("a card has only its own order")
    monkeypatch.setattr(unpacking, "_lanes_take_pairs", lambda tokens: takes_pairs)
    shuffled, channels = got = torch.empty(2, 256, dtype=torch.int32)
    _store_orders[1,](got)
    assert shuffled.tolist() == channels.tolist()
    assert sorted(channels.tolist()) == list(range(256))
    assert torch.equal(channels // 32 % 4, torch.arange(256) // run % 4)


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
    for edited in _before_an_edit, _after_an_edit:
        _call_dots.device_caches.clear()  # as in a new process, which finds only the cache on disk
        _call_dots[1,](meta(1), replace(gpu_format(Q8_0), dots=edited))


def test_an_edited_format_is_compiled_again():
    assert len(compile_launches(launch_before_and_after_an_edit)) == 2

from dataclasses import replace
from itertools import cycle
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from cpu_experts.activation import Activation
from cpu_experts.formats import FORMATS, MXFP4, Q8_0
from cpu_experts.layout import ExpertFormats, matrix_shapes
from gpu_attention.experts import products as experts
from gpu_attention.experts import tiles
from gpu_attention.experts.products import ExpertSlots, pair_blocks
from gpu_attention.experts.tiles import BLOCK_PAIRS
from gpu_attention.formats import GPU_FORMATS
from gpu_attention.formats.numbers import unpack_fp4
from tests.gpu_attention.compilation import assert_fits_blackwell
from tests.gpu_attention.formats.matrices import dequantized, every_format, random_matrix
from tests.gpu_attention.products import (
    DEVICE,
    PRECISIONS,
    TOLERANCES,
    assert_rows_close,
    meta,
    seeded_and_poisoned,  # noqa: F401
)

BF16 = torch.bfloat16
ALL_MXFP4 = ExpertFormats(MXFP4, MXFP4, MXFP4)
ALL_Q8_0 = ExpertFormats(Q8_0, Q8_0, Q8_0)
TWO_BITS = ExpertFormats(FORMATS["IQ2_XXS"], FORMATS["IQ2_XXS"], FORMATS["Q2_K"])
THREE_GRIDS = ExpertFormats(FORMATS["IQ1_M"], FORMATS["IQ2_XS"], FORMATS["IQ3_XXS"])
MIXED = ExpertFormats(Q8_0, MXFP4, Q8_0)
MIXED_OTHERWISE = ExpertFormats(MXFP4, Q8_0, MXFP4)
ROW_SCALES = ExpertFormats(FORMATS["NVFP4"], FORMATS["FP8_ROW"], FORMATS["NVFP4_CT"])
FEW_FORMATS = pytest.mark.parametrize(
    "formats", [ALL_MXFP4, ALL_Q8_0, MIXED, pytest.param(MIXED_OTHERWISE, marks=pytest.mark.gpu)], ids=str
)
INT8_TOLERANCE = 0.03  # for bfloat16 tokens that go by themselves
ROUNDED_WEIGHTS_TOLERANCE = 0.015  # bfloat16 holds every weight of MXFP4, but not of the others
SMALL_SHAPES = pytest.mark.parametrize(
    ("hidden", "widths"),
    [pytest.param(160, (96, 32), id="sliced"), pytest.param(256, (256,), id="whole", marks=pytest.mark.gpu)],
)


@pytest.fixture(autouse=True)
def few_programs(monkeypatch):
    """The interpreter takes its time for each program, whatever its size."""
    if DEVICE == "cpu":
        monkeypatch.setattr(tiles, "gate_up_tile", lambda *_: tiles.TokenTile(rows=64, warps=1))
        monkeypatch.setattr(tiles, "down_tile", lambda *_: tiles.TokenTile(rows=32, warps=2))


def random_expert(hidden, widths, formats):
    """Each matrix of each slice."""
    shapes = (shape for width in widths for shape in matrix_shapes(hidden, width))
    expert = [random_matrix(each, *shape) for each, shape in zip(cycle(formats), shapes)]
    if formats.down.has_row_scales:  # its slices are columns of the same rows
        for down in expert[5::3]:
            down.memory[-4 * hidden :] = expert[2].memory[-4 * hidden :]
    return expert


def slot_bytes(expert):
    return torch.cat([matrix.memory for matrix in expert])


def random_slots(count, hidden, widths, formats):
    memory = torch.stack([slot_bytes(random_expert(hidden, widths, formats)) for _ in range(count)])
    return ExpertSlots(memory, hidden, widths, Activation(4.0, 1.702, 1.0), formats)


def random_tokens(count, choices, hidden, dtype):
    """Inputs and routing weights. The second token has a NaN."""
    x = torch.randn(count, hidden, device=DEVICE).to(dtype)
    x[1:2, 5] = torch.nan
    return x, torch.rand(count, choices, device=DEVICE) + 0.1


def tolerance(slots, dtype):
    return ROUNDED_WEIGHTS_TOLERANCE if dtype == BF16 and slots.formats != ALL_MXFP4 else TOLERANCES[dtype]


def check_mix(places, slots, dtype):
    places = torch.as_tensor(places, dtype=torch.int32, device=DEVICE)
    x, weights = random_tokens(*places.shape, slots.hidden, dtype)
    got = torch.randn(x.shape, device=DEVICE) / 8
    want = got.clone()
    experts.mix_experts(x, places, weights, slots, got)
    experts.mix_experts_twin(x, places, weights, slots, want)
    is_rounded = dtype == BF16 and (len(x) == 1 or slots.gpu_formats[0].operand is None)
    assert_rows_close(got, want, INT8_TOLERANCE if is_rounded else tolerance(slots, dtype))


def check_grouped(counts, slots, dtype):
    """The experts take the last slots, and some pairs belong to none of them."""
    x, weights = random_tokens(sum(counts) // 3 + 2, 3, slots.hidden, dtype)
    pairs = torch.randperm(weights.numel(), dtype=torch.int32, device=DEVICE)[1:]
    blocks = pair_blocks(len(slots.memory) - 1 - np.arange(len(counts)), np.array(counts))
    got, want = torch.ones(2, weights.numel(), slots.hidden, dtype=dtype, device=DEVICE)
    for run, out in (experts.grouped_experts, got), (experts.grouped_experts_twin, want):
        run(x, pairs, torch.from_numpy(blocks).to(DEVICE), weights, slots, out)
    assert_rows_close(got, want, tolerance(slots, dtype))


@FEW_FORMATS
@pytest.mark.parametrize("mix", [experts.mix_experts_twin, experts.mix_experts], ids=["twin", "kernel"])
def test_slices_add_up_to_the_expert_that_gguf_reads(mix, formats):
    expert = random_expert(160, (96, 32), formats)
    slots = ExpertSlots(slot_bytes(expert)[None], 160, (96, 32), Activation(), formats)
    x, weights = random_tokens(1, 3, 160, torch.float32)
    out = torch.ones_like(x)
    mix(x, torch.tensor([[-1, 0, -1]], dtype=torch.int32, device=DEVICE), weights, slots, out)
    matrices = [dequantized(matrix) for matrix in expert]
    gate, up, down = torch.cat(matrices[0::3]), torch.cat(matrices[1::3]), torch.cat(matrices[2::3], 1)
    want = 1 + weights[0, 1] * (torch.nn.functional.silu(x.double() @ gate.T) * (x.double() @ up.T)) @ down.T
    assert_rows_close(out, want.float(), 1e-6)


def test_real_weights_give_the_golden_product(shared_data):
    golden = load_file(shared_data / "deepseek-v4" / "ops.safetensors")
    weights = unpack_fp4(golden["real.fp4.weight"].view(torch.uint8), golden["real.fp4.scale"].view(torch.uint8))
    assert_rows_close(golden["real.fp4.x"].float()[None] @ weights.T, golden["real.fp4.y_plain"][None], 1e-5)


def test_long_runs_are_cut_into_blocks():
    blocks = pair_blocks(np.array([7, 4, 9]), np.array([BLOCK_PAIRS + 1, 0, 3]))
    assert blocks.tolist() == [[7, 0, BLOCK_PAIRS], [7, BLOCK_PAIRS, 1], [9, BLOCK_PAIRS + 1, 3]]


@FEW_FORMATS
@SMALL_SHAPES
@pytest.mark.parametrize("dtype", PRECISIONS)
@pytest.mark.parametrize("places", [[[2, -1, 2]], [[1, -1, -1], [-1, -1, -1], [1, -1, 1]]], ids=["one token", "few"])
def test_mix_experts_meets_its_twin(dtype, places, hidden, widths, formats):
    check_mix(places, random_slots(3, hidden, widths, formats), dtype)


@pytest.mark.parametrize(
    "places",
    [[[-1, -1, -1]], [[0, 2, -1], [2, -1, -1], [-1, -1, -1], [2, 0, 2]], [[1, 1, 1]] * 3],
    ids=["nothing", "shared slots", "more pairs than a block"],
)
def test_mix_experts_follows_the_routing(places):
    check_mix(places, random_slots(3, 96, (32,), ALL_MXFP4), BF16)


def test_tokens_that_go_by_themselves_keep_their_own_experts():
    check_mix(
        [[1, -1], [-1, -1], [2, 0]], random_slots(3, 32, (32,), ExpertFormats(FORMATS["Q4_0"], Q8_0, MXFP4)), BF16
    )


@pytest.mark.parametrize("dtype", PRECISIONS)
@FEW_FORMATS
def test_a_nan_in_a_single_token_comes_out(dtype, formats):
    x, weights = random_tokens(2, 3, 96, dtype)
    out, places = torch.zeros(1, 96, device=DEVICE), torch.zeros(1, 3, dtype=torch.int32, device=DEVICE)
    experts.mix_experts(x[1:], places, weights[1:], random_slots(1, 96, (32,), formats), out)
    assert out.isnan().all()


@FEW_FORMATS
@SMALL_SHAPES
@pytest.mark.parametrize("dtype", PRECISIONS)
def test_grouped_experts_meets_its_twin(dtype, hidden, widths, formats):
    check_grouped([33], random_slots(2, hidden, widths, formats), dtype)


@pytest.mark.gpu
@every_format()
def test_every_format_for_one_token_few_and_many(monkeypatch, weight_format):
    monkeypatch.setattr(tiles, "GROUPED_TILES", tiles.GROUPED_TILES[-1:])  # compiling is most of the time
    slots = random_slots(3, 768, (256, 512), ExpertFormats(weight_format, weight_format, weight_format))
    check_mix([[2, -1, 0]], slots, BF16)
    check_mix([[1, -1, 0], [1, 2, 1]], slots, BF16)
    check_grouped([5, 20, 70], slots, BF16)


@pytest.mark.parametrize("dtype", [BF16, pytest.param(torch.float32, marks=pytest.mark.gpu)], ids=str)
def test_each_matrix_meets_its_own_grid(dtype):
    slots = random_slots(1, 256, (256,), THREE_GRIDS)
    check_mix([[-1, 0]], slots, dtype)
    check_grouped([33], slots, dtype)


@pytest.mark.parametrize(
    ("formats", "dtype"),
    [(ROW_SCALES, BF16), (ExpertFormats(*[FORMATS["NVFP4"]] * 3), torch.float32)],
    ids=str,
)
def test_each_matrix_of_each_expert_meets_its_own_row_scales(formats, dtype):
    slots = random_slots(2, 96, (32, 32), formats)
    check_mix([[1, -1, 0]], slots, dtype)
    check_grouped([3, 2], slots, dtype)


def test_every_block_meets_one_tile(monkeypatch):
    monkeypatch.setattr(experts, "BLOCKS_AT_ONCE", 2)
    check_grouped([BLOCK_PAIRS + 8, 9], random_slots(4, 96, (32,), ALL_MXFP4), BF16)


@pytest.mark.parametrize("dtype", PRECISIONS)
def test_sum_pairs_meets_its_twin(dtype):
    written = torch.randint(2, (7, 3), dtype=torch.int32, device=DEVICE)
    rows = torch.randn(21, 1056, device=DEVICE).to(dtype).masked_fill(written.view(21, 1) == 0, torch.nan)
    got, want = torch.randn(7, 1056, device=DEVICE).repeat(2, 1, 1)
    experts.sum_pairs(rows, written, got)
    experts.sum_pairs_twin(rows, written, want)
    assert_rows_close(got, want, 1e-6)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("hidden", "widths", "dtype", "formats"),
    [
        (4096, (2048,), BF16, ALL_MXFP4),
        (4096, (2048,), BF16, ALL_Q8_0),
        (4096, (2048,), BF16, TWO_BITS),
        (4096, (1280, 768), BF16, TWO_BITS),
        (4096, (512,) * 4, BF16, ALL_MXFP4),
        (4096, (1088, 960), BF16, MIXED),
        (7168, (1568, 1504), BF16, ALL_MXFP4),
        (7168, (1568, 1504), BF16, ALL_Q8_0),
        (1024, (512,), BF16, ALL_Q8_0),
        (4096, (512, 512), BF16, ExpertFormats(*[FORMATS["NVFP4"]] * 3)),
        (2048, (512,), BF16, ExpertFormats(*[FORMATS["FP8_BLOCK"]] * 3)),
        (4096, (2048,), torch.float32, ALL_MXFP4),
        (4096, (1024, 1024), torch.float32, MIXED),
    ],
    ids=str,
)
def test_true_shapes_beyond_two_gigabytes(hidden, widths, dtype, formats):
    slots = random_slots(8, hidden, widths, formats)
    memory = slots.memory.new_empty(2**31 // slots.memory.shape[1] + 9, slots.memory.shape[1])
    memory[-8:] = slots.memory
    slots = replace(slots, memory=memory)
    for count, choices in (1, 6), (1, 8), (7, 6), (16, 6), (16, 8):
        places = torch.randint(len(memory) - 8, len(memory), (count, choices))
        check_mix(places.masked_fill(torch.rand(count, choices) < 0.2, -1), slots, dtype)
    check_grouped([1, 8, 9, 32, 0, 33, 801], slots, dtype)


def meta_slots(formats, hidden=4096, widths=(2048,)):
    memory = meta(200, formats.expert_bytes(hidden, sum(widths), len(widths)), dtype=torch.uint8)
    return ExpertSlots(memory, hidden, widths, Activation(10.0), formats)


def launch_mix(count, slots, choices=6):
    places, weights = meta(count, choices, dtype=torch.int32), meta(count, choices, dtype=torch.float32)
    x, out = meta(count, slots.hidden, dtype=BF16), meta(count, slots.hidden, dtype=torch.float32)
    experts.mix_experts(x, places, weights, slots, out)


@pytest.mark.parametrize(
    ("count", "widths", "cause"),
    [(17, (2048,), "up to 16 tokens"), (1, (2000, 48), "multiples of 32"), (1, (1024,), "each slot must be")],
)
def test_unusable_operands_are_refused(count, widths, cause):
    with pytest.raises(ValueError, match=cause):
        launch_mix(count, replace(meta_slots(ALL_MXFP4), widths=widths))


def launch_grouped(slots, dtype=BF16):
    x, out = meta(99, slots.hidden, dtype=dtype), meta(594, slots.hidden, dtype=dtype)
    weights = meta(99, 6, dtype=torch.float32)
    experts.grouped_experts(x, meta(594, dtype=torch.int32), meta(9, 3, dtype=torch.int32), weights, slots, out)


def launch_every_tile():
    for formats in ALL_MXFP4, ALL_Q8_0, TWO_BITS:
        launch_mix(1, meta_slots(formats))
        launch_grouped(meta_slots(formats))
    launch_mix(16, meta_slots(ALL_Q8_0, 1024, (512,)), 8)
    launch_mix(1, meta_slots(MIXED, 1024, (512,)), 8)
    launch_grouped(meta_slots(MIXED_OTHERWISE), torch.float32)
    # The tile for the most pairs needs the most memory, also where ragged rows replace it.
    with mock.patch.object(tiles, "GROUPED_TILES", tiles.GROUPED_TILES[-1:]):
        launch_grouped(meta_slots(MIXED_OTHERWISE, widths=(704, 672, 672)))
        launch_grouped(meta_slots(ALL_Q8_0, 2848, (704, 672, 672)))
    experts.sum_pairs(meta(594, 4096), meta(99, 6, dtype=torch.int32), meta(99, 4096, dtype=torch.float32))


def test_every_tile_fits_blackwell():
    assert_fits_blackwell(launch_every_tile)


def launch_every_format():
    """As down, for one token and in the tile that needs the most memory. The other products unpack it alike."""
    with mock.patch.object(tiles, "GROUPED_TILES", tiles.GROUPED_TILES[-1:]):
        for name in GPU_FORMATS:
            slots = meta_slots(ExpertFormats(Q8_0, Q8_0, FORMATS[name]), 1024, (1024,))
            # With the same distance between slots, gate and up are compiled just once.
            slots = replace(slots, memory=meta(2, 1 << 22, dtype=torch.uint8)[:, : slots.memory.shape[1]])
            launch_mix(1, slots)
            launch_grouped(slots)


def test_every_format_fits_blackwell():
    assert_fits_blackwell(launch_every_format)

"""Experts in the GPU's slots."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from gpu_attention.checks.inputs import CLAMPED_GAIN, RandomInputs
from gpu_attention.dense.activation import Activation, swiglu
from gpu_attention.dense.quantized import QuantizedMatrix
from gpu_attention.experts import one_token, pair_kernels, tiles
from gpu_attention.experts.slot_layout import padded
from gpu_attention.experts.tiles import BLOCK_PAIRS, BLOCKS_AT_ONCE, PairTile
from gpu_attention.formats import gpu_format
from gpu_attention.formats.format import GpuFormat, WeightFormat
from gpu_attention.formats.unpacking import GROUP
from gpu_attention.kernels import ROUNDING, Arguments, Check, kernel
from gpu_attention.sizes import cdiv, next_power_of_2
from gpu_attention.tokens import FEW_TOKENS


@dataclass(frozen=True)
class ExpertSlots:
    """A slot is an expert's slices end to end. Each slice is a small expert, and their outputs add up.

    A slice of width w holds the planes of gate [w, D], then those of up [w, D], then those of down [D, w].
    """

    memory: Tensor  # uint8 [slots, bytes]
    hidden: int
    widths: tuple[int, ...]  # multiples of 32, and of down's block
    activation: Activation
    formats: tuple[WeightFormat, WeightFormat, WeightFormat]  # of gate, up and down

    @cached_property
    def gpu_formats(self) -> tuple[GpuFormat, ...]:
        return tuple(map(gpu_format, self.formats))

    @cached_property
    def offsets(self) -> tuple[int, ...]:
        """The byte at which each matrix of each slice begins, and then a slot's size."""
        sizes = (each.matrix_bytes(*shape) for each, shape in self._matrices())
        return tuple(accumulate(sizes, initial=0))

    def expand(self, slot: int) -> Iterator[list[Tensor]]:
        """Each slice's gate, up and down in float32."""
        parts = zip(self._matrices(), self.memory[slot].tensor_split(self.offsets[1:-1]), strict=True)
        matrices = [QuantizedMatrix(each, shape, memory) for (each, shape), memory in parts]
        for first in range(0, len(matrices), 3):
            yield [matrix.expand() for matrix in matrices[first : first + 3]]

    def _matrices(self) -> Iterator[tuple[WeightFormat, tuple[int, int]]]:
        """The format and shape of each, in the order of their bytes."""
        gate, up, down = self.formats
        for width in self.widths:
            yield gate, (width, self.hidden)
            yield up, (width, self.hidden)
            yield down, (self.hidden, width)


def _expert(x: Tensor, weights: Tensor, slots: ExpertSlots, slot: int) -> Tensor:
    x = x.float()
    y = torch.zeros_like(x)
    for gate, up, down in slots.expand(slot):
        y += (weights[:, None] * swiglu(x @ gate.T, x @ up.T, slots.activation)) @ down.T
    return y


def mix_experts_twin(x: Tensor, places: Tensor, weights: Tensor, slots: ExpertSlots, out: Tensor) -> None:
    """For few tokens: add to `out` (float32 [T, D]) the experts in slots `places` (int32 [T, k], negative for none)."""
    for slot in places[places >= 0].unique().tolist():
        tokens, choices = torch.nonzero(places == slot, as_tuple=True)
        out.index_add_(0, tokens, _expert(x[tokens], weights[tokens, choices], slots, slot))


def pair_blocks(slots: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Cut runs of pairs, `counts[i]` for `slots[i]`, into int32 rows of (slot, first pair, pairs) of one block each."""
    blocks = -(-counts // BLOCK_PAIRS)
    owner = np.repeat(np.arange(len(slots)), blocks)
    skipped = (np.arange(len(owner)) - (np.cumsum(blocks) - blocks)[owner]) * BLOCK_PAIRS
    first = (np.cumsum(counts) - counts)[owner] + skipped
    return np.stack([slots[owner], first, np.minimum(counts[owner] - skipped, BLOCK_PAIRS)], 1).astype(np.int32)


def grouped_experts_twin(
    x: Tensor, pairs: Tensor, blocks: Tensor, weights: Tensor, slots: ExpertSlots, out: Tensor
) -> None:
    """For many tokens: write each pair's weighted expert output to its row of `out` ([T × k, D], of x's type).

    A pair is token × k + choice. `pairs` (int32) are sorted by expert, and `blocks` are any rows of `pair_blocks`.
    """
    for slot, first, count in blocks.tolist():
        chosen = pairs[first : first + count].long()
        out[chosen] = _expert(x[chosen // weights.shape[1]], weights.flatten()[chosen], slots, slot).to(out.dtype)


def sum_pairs_twin(pair_outputs: Tensor, written: Tensor, out: Tensor) -> None:
    """Add to `out` (float32 [T, D]) the rows of `grouped_experts` that are `written` (int32 [T, k], 0 or 1)."""
    rows = pair_outputs.unflatten(0, written.shape).float()
    out += torch.where(written[:, :, None] != 0, rows, 0).sum(1)


def _clamped_mix(
    random: RandomInputs, x: Tensor, places: Tensor, weights: Tensor, slots: ExpertSlots, out: Tensor
) -> Iterator[Arguments]:
    """On just one of the call's experts, since the twin has to expand each."""
    if math.isfinite(slots.activation.limit) and (slot := int(places.max())) >= 0:
        first_choice = torch.full_like(places, -1)
        first_choice[:, 0] = slot
        yield random.like(x).mul_(CLAMPED_GAIN), first_choice, torch.ones_like(weights), slots, torch.zeros_like(out)


def _clamped_groups(
    random: RandomInputs, x: Tensor, pairs: Tensor, blocks: Tensor, weights: Tensor, slots: ExpertSlots, out: Tensor
) -> Iterator[Arguments]:
    if math.isfinite(slots.activation.limit):
        yield random.like(x).mul_(CLAMPED_GAIN), pairs, blocks, weights, slots, torch.zeros_like(out)


@kernel(mix_experts_twin, Check(writes="out", examples=_clamped_mix), adds_to="out")
def mix_experts(x: Tensor, places: Tensor, weights: Tensor, slots: ExpertSlots, out: Tensor) -> None:
    """A bfloat16 token that goes by itself is rounded to int8 for each 32 values before both products."""
    _check(x, slots, places, weights, out)
    if len(x) > FEW_TOKENS:
        raise ValueError(f"mix_experts takes up to {FEW_TOKENS} tokens, not {len(x)}: use grouped_experts")
    # Making an operand with `unpack` takes as long as two tokens' dot products, and so few tokens share few experts.
    if len(x) == 1 or (x.dtype == torch.bfloat16 and slots.gpu_formats[0].operand is None):
        _mix_each_token(x, places, weights, slots, out)
        return
    tile = tiles.MIX_TILE
    count = places.numel()
    blocks = places.new_empty(count, 3)
    pairs = places.new_empty(count)
    inputs = x.new_empty(count, tile.pairs, padded(slots.hidden))
    pair_kernels.plan_mix[count,](
        x, places, blocks, pairs, inputs, count, slots.hidden, places.shape[1], tile.pairs,
        next_power_of_2(FEW_TOKENS * places.shape[1]),
    )  # fmt: skip
    pair_outputs = out.new_empty(count, slots.hidden)
    _run_blocks(inputs, pairs, blocks, weights, slots, pair_outputs, (tile,))
    _sum_pairs(pair_outputs, places, 0, out)


@kernel(grouped_experts_twin, Check(writes="out", examples=_clamped_groups))
def grouped_experts(x: Tensor, pairs: Tensor, blocks: Tensor, weights: Tensor, slots: ExpertSlots, out: Tensor) -> None:
    _check(x, slots, pairs, blocks, weights, out)
    for first in range(0, len(blocks), BLOCKS_AT_ONCE):
        some = blocks[first : first + BLOCKS_AT_ONCE]
        inputs = x.new_empty(len(some), BLOCK_PAIRS, padded(slots.hidden))
        pair_kernels.gather_inputs[BLOCK_PAIRS // 4, len(some)](
            x, pairs, some, inputs, slots.hidden, weights.shape[1], BLOCK_PAIRS, 4
        )
        _run_blocks(inputs, pairs, some, weights, slots, out, tiles.GROUPED_TILES)


@kernel(sum_pairs_twin, Check(writes="out", tolerance=ROUNDING), adds_to="out")
def sum_pairs(pair_outputs: Tensor, written: Tensor, out: Tensor) -> None:
    _require_contiguous(pair_outputs, written, out)
    _sum_pairs(pair_outputs, written, 1, out)


def _sum_pairs(pair_outputs: Tensor, marks: Tensor, least_mark: int, out: Tensor) -> None:
    count, hidden = out.shape
    step = 1024
    pair_kernels.add_pairs[count, cdiv(hidden, step)](
        pair_outputs, marks, out, hidden, marks.shape[1], least_mark, step
    )


def _require_contiguous(*tensors: Tensor) -> None:
    if not all(tensor.is_contiguous() for tensor in tensors):
        raise ValueError("the expert kernels need contiguous tensors")


def _check(x: Tensor, slots: ExpertSlots, *others: Tensor) -> None:
    _require_contiguous(x, *others)
    if x.shape[1] != slots.hidden:
        raise ValueError(f"inputs {list(x.shape)} must be {slots.hidden} wide")
    for each, lengths in zip(slots.formats, ((slots.hidden,), (slots.hidden,), slots.widths), strict=True):
        unit = math.lcm(each.block, GROUP.value)
        if any(length % unit for length in lengths):
            raise ValueError(f"the lengths of rows in {each.name} must be multiples of {unit}, not {lengths}")
    memory = slots.memory
    size = slots.offsets[-1]
    if memory.shape[1] != size or memory.stride(1) != 1 or memory.stride(0) % 16 or memory.data_ptr() % 16:
        raise ValueError(f"each slot must be {size} contiguous bytes that start at a multiple of 16")


def _weight_arguments(slots: ExpertSlots) -> tuple[tuple[object, ...], tuple[object, ...]]:
    """How a kernel finds gate and up, and how it finds down: its arguments from `memory` to the grids."""
    gate, up, down = slots.gpu_formats
    common = slots.memory, slots.memory.stride(0), slots.hidden, slots.widths
    gate_starts = slots.offsets[0:-1:3]
    down_starts = slots.offsets[2::3]
    gate_grid, up_grid, down_grid = (each.grid_on(slots.memory.device) for each in slots.gpu_formats)
    return (*common, gate_starts, gate, up, gate_grid, up_grid), (*common, down_starts, down, down_grid)


def _mix_each_token(x: Tensor, places: Tensor, weights: Tensor, slots: ExpertSlots, out: Tensor) -> None:
    count, choices = places.shape
    width = sum(slots.widths)
    gate_up, down = _weight_arguments(slots)
    activations = x.new_empty(count, choices, width)
    tile = tiles.gate_up_tile(slots.gpu_formats[0], slots.hidden)
    one_token.token_gate_up[2 * width // tile.rows, choices, count](
        x, places, weights, activations, slots.activation, *gate_up, width, tile.rows, 32 * tile.warps,
        num_warps=tile.warps,
    )  # fmt: skip
    tile = tiles.down_tile(slots.gpu_formats[2], slots.hidden)
    one_token.token_down[slots.hidden // tile.rows, count](
        activations, places, out, *down, width, choices, tile.rows, 32 * tile.warps, num_warps=tile.warps
    )


def _run_blocks(
    inputs: Tensor,
    pairs: Tensor,
    blocks: Tensor,
    weights: Tensor,
    slots: ExpertSlots,
    out: Tensor,
    wanted_tiles: tuple[PairTile, ...],
) -> None:
    width = sum(map(padded, slots.widths))
    room = inputs.shape[1]
    gate_up, down = _weight_arguments(slots)
    activations = inputs.new_empty(len(blocks), room, width)
    if inputs.dtype == torch.float32:
        wanted_tiles = (PairTile(room, 32, 128, 4 if room < BLOCK_PAIRS else 8, 1),)
    fewest = 1
    for wanted in wanted_tiles:
        tile = tiles.fit_tile(wanted, slots.gpu_formats[:2], (slots.hidden,))
        pair_kernels.pairs_gate_up[2 * width // tile.rows, len(blocks)](
            inputs, pairs, blocks, weights, activations, slots.activation, *gate_up, width, room, fewest,
            tile.pairs, tile.rows, tile.step, num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip
        tile = tiles.fit_tile(wanted, slots.gpu_formats[2:], slots.widths)
        pair_kernels.pairs_down[cdiv(slots.hidden, tile.rows), len(blocks)](
            activations, pairs, blocks, out, *down, width, room, fewest,
            tile.pairs, tile.rows, tile.step, num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip
        fewest = wanted.pairs + 1

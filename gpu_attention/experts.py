"""MXFP4 experts in the GPU's slots."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from gpu_attention.formats import FP4_BLOCK, unpack_fp4
from gpu_attention.linear import swiglu

BLOCK_PAIRS = 128


@dataclass(frozen=True)
class ExpertSlots:
    """A slot is an expert's slices end to end. Each slice is a small expert, and their outputs add up.

    A slice of width w holds gate [w, D], up [w, D] and down [D, w] as FP4 codes, and then their scales in that order.
    """

    memory: Tensor  # uint8 [slots, bytes]
    hidden: int
    widths: tuple[int, ...]  # multiples of 32
    limit: float  # SwiGLU's clamp, or infinity

    def expand(self, slot: int) -> Iterator[list[Tensor]]:
        """Each slice's gate, up and down in float32."""
        sizes = [width * self.hidden // per_byte for width in self.widths for per_byte in [2] * 3 + [FP4_BLOCK] * 3]
        parts = self.memory[slot].split(sizes)
        for index, width in enumerate(self.widths):
            codes, scales = parts[6 * index : 6 * index + 3], parts[6 * index + 3 : 6 * index + 6]
            yield [
                unpack_fp4(matrix.view(rows, -1), exponents.view(rows, -1))
                for matrix, exponents, rows in zip(codes, scales, (width, width, self.hidden), strict=True)
            ]


def _expert(x: Tensor, weights: Tensor, slots: ExpertSlots, slot: int) -> Tensor:
    x = x.float()
    y = torch.zeros_like(x)
    for gate, up, down in slots.expand(slot):
        y += (weights[:, None] * swiglu(x @ gate.T, x @ up.T, slots.limit)) @ down.T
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

    A pair is token × k + choice. `pairs` (int32) are sorted by expert, and `blocks` come from `pair_blocks`.
    """
    for slot, first, count in blocks.tolist():
        chosen = pairs[first : first + count].long()
        out[chosen] = _expert(x[chosen // weights.shape[1]], weights.flatten()[chosen], slots, slot).to(out.dtype)


def sum_pairs_twin(pair_outputs: Tensor, written: Tensor, out: Tensor) -> None:
    """Add to `out` (float32 [T, D]) the rows of `grouped_experts` that are `written` (int32 [T, k], 0 or 1)."""
    rows = pair_outputs.unflatten(0, written.shape).float()
    out += torch.where(written[:, :, None] != 0, rows, 0).sum(1)

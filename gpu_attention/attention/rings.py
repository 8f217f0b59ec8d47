"""Rings hold each lane's latest rows: position p is at ring[lane, p mod length].

An operation reads the positions of its own run from the batch's `fresh` rows, and earlier ones from the ring.
`remember` comes afterwards, since a long run's end would overwrite what its beginning needs.
"""

from collections.abc import Iterator

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpu_attention.card import await_inputs, starts_early
from gpu_attention.checks.inputs import RandomInputs
from gpu_attention.kernels import Arguments, Check, kernel
from gpu_attention.sizes import cdiv
from gpu_attention.tokens import FEW_TOKENS, Run, Tokens

_COLUMNS = 1024


def recall(ring: Tensor, fresh: Tensor, run: Run, first: int) -> Tensor:
    """The rows of positions `first` to the end of the run."""
    earlier = torch.arange(min(first, run.start), run.start, device=ring.device) % ring.shape[1]
    return torch.cat([ring[run.lane, earlier], fresh[run.span][max(first - run.start, 0) :]])


def remember_twin(ring: Tensor, fresh: Tensor, tokens: Tokens) -> None:
    """ring is [lanes, length, row], and fresh [T, row] may be a range of a wider tensor's columns."""
    kept = tokens.positions >= tokens.ends - ring.shape[1]
    ring[tokens.lanes[kept], tokens.positions[kept] % ring.shape[1]] = fresh[kept]


def _examples(random: RandomInputs, ring: Tensor, fresh: Tensor, tokens: Tokens) -> Iterator[Arguments]:
    """Runs that wrap round the ring's end, and in prefill one that is longer than the ring."""
    _, length, width = ring.shape
    batch = random.tokens_like(tokens, 10 * length + 1, prefill_tokens=length + FEW_TOKENS)
    yield ring.new_zeros(len(batch.page_table), length, width), random.like(fresh, len(batch)), batch


@kernel(remember_twin, Check(writes="ring", examples=_examples, tolerance=0))
def remember(ring: Tensor, fresh: Tensor, tokens: Tokens) -> None:
    _, length, width = ring.shape
    count = min(len(tokens), max(length, FEW_TOKENS))
    _remember_kernel[(count, cdiv(width, _COLUMNS))](
        ring, ring.stride(0), ring.stride(1), fresh, fresh.stride(0), tokens.positions, tokens.ends, tokens.lanes,
        len(tokens) - count, length, width, _COLUMNS, launch_pdl=starts_early(),
    )  # fmt: skip


@triton.jit
def recalled_rows(
    wanted: tl.tensor, start: tl.tensor, fresh_run: tl.tensor, fresh_stride: int, lane_ring: tl.tensor,
    ring_stride: int, LENGTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`recall` inside a kernel: pointers to the rows of `wanted` positions. `fresh_run` points at the run's first."""
    in_batch = fresh_run + (wanted - start).to(tl.int64) * fresh_stride
    return tl.where(wanted >= start, in_batch, lane_ring + (wanted % LENGTH).to(tl.int64) * ring_stride)


@triton.jit(do_not_specialize=["first"], do_not_specialize_on_alignment=["positions", "ends", "lanes"])
def _remember_kernel(
    ring: tl.tensor, lane_stride: int, ring_stride: int, fresh: tl.tensor, fresh_stride: int, positions: tl.tensor,
    ends: tl.tensor, lanes: tl.tensor, first: int, LENGTH: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    token = first + tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(fresh + token * fresh_stride + columns, columns < WIDTH)
    position = tl.load(positions + token)
    lane = tl.load(lanes + token).to(tl.int64)
    kept = tl.where(position >= tl.load(ends + token) - LENGTH, WIDTH, 0)
    slot = (position % LENGTH).to(tl.int64)
    tl.store(ring + lane * lane_stride + slot * ring_stride + columns, row, columns < kept)

"""Copies from pinned host memory that a kernel makes itself.

A graph's own copies have fixed addresses, and the copy engine would keep a small copy waiting behind whole experts.
"""

from collections.abc import Iterator

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpu_attention.checks.inputs import RandomInputs
from gpu_attention.kernels import Arguments, Check, kernel
from gpu_attention.sizes import cdiv

_FETCH_PROGRAMS = 128
_FETCH_SPAN = 4096
_COPY_SPAN = 1024


def copy_words_twin(source: Tensor, target: Tensor) -> None:
    """Both are flat int32."""
    target.copy_(source)


def fetch_experts_twin(store: Tensor, regions: Tensor, orders: Tensor, slots: Tensor) -> None:
    """Copy the experts that `Fetches.orders` names from `store` (flat bytes) into the first of `slots` [slots, bytes].

    `regions` is int64 [slices, 2]: where each slice of the store's first expert begins, and its length.
    """
    for slot, home in enumerate(orders[1 : 1 + int(orders[0])].tolist()):
        slots[slot] = torch.cat([store[start + home * size :][:size] for start, size in regions.tolist()])


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["source", "target"])
def _copy_words(source: tl.tensor, target: tl.tensor, count: int, SPAN: tl.constexpr) -> None:
    at = tl.program_id(0) * SPAN + tl.arange(0, SPAN)
    tl.store(target + at, tl.load(source + at, at < count), at < count)


@triton.jit
def _fetch_experts(
    store: tl.tensor, regions: tl.tensor, orders: tl.tensor, slots: tl.tensor, SLICES: tl.constexpr, SPAN: tl.constexpr
) -> None:
    written = tl.zeros((), tl.int64)
    for order in range(tl.load(orders)):
        home = tl.load(orders + 1 + order).to(tl.int64)
        for part in range(SLICES):
            # Slices are whole 16-byte vectors, which the division lets the compiler see.
            start = tl.load(regions + 2 * part) // 16
            size = tl.load(regions + 2 * part + 1) // 16
            source = store + (start + home * size) * 4
            target = slots + written * 4
            for first in range(tl.program_id(0) * SPAN, size * 4, tl.num_programs(0) * SPAN):
                at = first + tl.arange(0, SPAN)
                tl.store(target + at, tl.load(source + at, at < size * 4), at < size * 4)
            written += size


def _copy_examples(random: RandomInputs, source: Tensor, target: Tensor) -> Iterator[Arguments]:
    """Work for several programs, from a place that is not aligned."""
    count = 2 * _COPY_SPAN + 7
    yield random.on_host(random.integers(1, 1 << 30, 1 + count))[1:], target.new_zeros(count)


def _fetch_examples(
    random: RandomInputs, store: Tensor, regions: Tensor, orders: Tensor, slots: Tensor
) -> Iterator[Arguments]:
    """Both experts of a small store. Their first slices take the programs more than one round."""
    sizes = [4 * _FETCH_PROGRAMS * _FETCH_SPAN + 4112] + [4112] * (len(regions) - 1)
    own_store = random.on_host(random.integers(1, 256, 2 * sum(sizes), dtype=torch.uint8))
    own_regions = regions.new_tensor([(2 * sum(sizes[:part]), size) for part, size in enumerate(sizes)])
    yield own_store, own_regions, orders.new_tensor([2, 1, 0]), slots.new_zeros(3, sum(sizes))


@kernel(copy_words_twin, Check(writes="target", examples=_copy_examples))
def copy_words(source: Tensor, target: Tensor) -> None:
    _copy_words[(cdiv(len(source), _COPY_SPAN),)](source, target, len(source), _COPY_SPAN)


@kernel(fetch_experts_twin, Check(writes="slots", examples=_fetch_examples, only_examples=True))
def fetch_experts(store: Tensor, regions: Tensor, orders: Tensor, slots: Tensor) -> None:
    _fetch_experts[(_FETCH_PROGRAMS,)](
        store.view(torch.int32), regions, orders, slots.view(torch.int32), len(regions), _FETCH_SPAN
    )

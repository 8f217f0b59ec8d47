"""Hashing each token's n-grams to rows of look-up tables."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpu_attention.checks.inputs import RandomInputs
from gpu_attention.kernels import Arguments, Check, kernel
from gpu_attention.sizes import next_power_of_2
from gpu_attention.tokens import PADDING_LANE, Tokens

_PADDING_LANE = tl.constexpr(PADDING_LANE)


@dataclass(frozen=True)
class NgramHash:
    """A table has a range of rows for each of its columns, and a token reads one row of each. All tensors are int64."""

    classes: Tensor  # [vocabulary]: tokens of one class are hashed alike
    padding_class: int  # stands for the tokens before a sequence
    multipliers: Tensor  # [n, tables, columns]: for the token so many places back. 0 if the column's n-gram is shorter
    primes: Tensor  # [tables, columns]: the length of each range
    offsets: Tensor  # [tables, columns]: where it starts


def hash_ngrams_twin(ids: Tensor, history: Tensor, tokens: Tokens, hashing: NgramHash) -> Tensor:
    """int64 [T, tables, columns], and -1 for padding. `history` is a ring of earlier ids, [lanes, length, 1]."""
    hashes = hashing.primes.new_zeros(len(ids), *hashing.primes.shape)
    for back, multipliers in enumerate(hashing.multipliers):
        positions = tokens.positions - back
        remembered = history[tokens.lanes, positions % history.shape[1], 0]
        earlier = torch.where(positions >= tokens.starts, ids.roll(back), remembered)
        is_cut = positions < 0
        classes = torch.where(is_cut, hashing.padding_class, hashing.classes[earlier.masked_fill(is_cut, 0)])
        hashes ^= classes[:, None, None] * multipliers
    return torch.where(tokens.lanes[:, None, None] == PADDING_LANE, -1, hashing.offsets + hashes % hashing.primes)


def _examples(
    random: RandomInputs, ids: Tensor, history: Tensor, tokens: Tokens, hashing: NgramHash
) -> Iterator[Arguments]:
    """Runs that begin just where the ring wraps, and any ids of the vocabulary."""
    length = history.shape[1]
    vocabulary = len(hashing.classes)
    batch = random.tokens_like(tokens, 100 * length + 2)
    own_history = random.integers(0, vocabulary, len(batch.page_table), length, 1)
    yield random.integers(0, vocabulary, len(batch)), own_history, batch, hashing


@kernel(hash_ngrams_twin, Check(examples=_examples, tolerance=0))
def hash_ngrams(ids: Tensor, history: Tensor, tokens: Tokens, hashing: NgramHash) -> Tensor:
    rows = hashing.primes.new_empty((len(ids), *hashing.primes.shape))
    count = hashing.primes.numel()
    _hash_kernel[(len(ids),)](
        ids, history, history.stride(0), tokens.positions, tokens.starts, tokens.lanes, hashing.classes,
        hashing.padding_class, hashing.multipliers, hashing.primes, hashing.offsets, rows, history.shape[1],
        len(hashing.multipliers), count, next_power_of_2(count), num_warps=2,
    )  # fmt: skip
    return rows


@triton.jit(do_not_specialize=["padding_class"], do_not_specialize_on_alignment=["ids", "positions", "starts", "lanes"])
def _hash_kernel(
    ids: tl.tensor, history: tl.tensor, lane_stride: int, positions: tl.tensor, starts: tl.tensor, lanes: tl.tensor,
    classes: tl.tensor, padding_class: int, multipliers: tl.tensor, primes: tl.tensor, offsets: tl.tensor,
    rows: tl.tensor, LENGTH: tl.constexpr, N: tl.constexpr, COUNT: tl.constexpr, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0)
    columns = tl.arange(0, SPAN)
    real = columns < COUNT
    newest = tl.load(positions + token)
    start = tl.load(starts + token)
    lane = tl.load(lanes + token)
    hashes = tl.zeros((SPAN,), tl.int64)
    for back in tl.static_range(N):
        position = newest - back
        is_cut = position < 0
        remembered = history + lane * lane_stride + position % LENGTH
        earlier = tl.load(tl.where(position >= start, ids + token - back, remembered), position >= 0, 0)
        own_class = tl.where(is_cut, padding_class, tl.load(classes + earlier))
        hashes ^= own_class * tl.load(multipliers + back * COUNT + columns, real, 0)
    found = tl.load(offsets + columns, real, 0) + hashes % tl.load(primes + columns, real, 1)
    tl.store(rows + token.to(tl.int64) * COUNT + columns, tl.where(lane == _PADDING_LANE, -1, found), real)

"""Sinkhorn's rounds, which bring a 4 × 4 matrix towards rows and columns that each sum to one."""

import triton
import triton.language as tl
from torch import Tensor


def sinkhorn_twin(logits: Tensor, rounds: int, eps: float) -> Tensor:
    """Trained weights do not converge here, so the order and the number of rounds are part of the model."""
    mix = logits.softmax(2) + eps
    mix = mix / (mix.sum(1, keepdim=True) + eps)
    for _ in range(rounds - 1):
        mix = mix / (mix.sum(2, keepdim=True) + eps)
        mix = mix / (mix.sum(1, keepdim=True) + eps)
    return mix


@triton.jit
def sinkhorn(logits: tl.tensor, FIRST: tl.constexpr, ROUNDS: tl.constexpr, eps: float) -> tl.tuple:
    """The 16 cells, row by row, for the matrices in columns FIRST onward of logits [tokens, columns].

    Each cell is a tensor of its own, so that a thread holds a whole matrix and the rounds exchange nothing.
    """
    mix = _softmax_row(logits, FIRST, eps)
    for row in tl.static_range(1, 4):
        mix += _softmax_row(logits, FIRST + 4 * row, eps)
    mix = _balance_columns(mix, eps)
    for _ in range(ROUNDS - 1):
        mix = _balance_columns(_balance_columns(mix, eps), eps)
    return mix[0::4] + mix[1::4] + mix[2::4] + mix[3::4]


@triton.jit
def _softmax_row(logits: tl.tensor, FIRST: tl.constexpr, eps: float) -> tl.tuple:
    a = _column(logits, FIRST)
    b = _column(logits, FIRST + 1)
    c = _column(logits, FIRST + 2)
    d = _column(logits, FIRST + 3)
    largest = tl.maximum(tl.maximum(a, b), tl.maximum(c, d))
    a, b, c, d = _normalized(tl.exp(a - largest), tl.exp(b - largest), tl.exp(c - largest), tl.exp(d - largest), 0.0)
    return a + eps, b + eps, c + eps, d + eps


@triton.jit
def _balance_columns(mix: tl.tuple, eps: float) -> tl.tuple:
    """The result is transposed, so that the next call balances the rows."""
    balanced = _normalized(mix[0], mix[4], mix[8], mix[12], eps)
    for j in tl.static_range(1, 4):
        balanced += _normalized(mix[j], mix[4 + j], mix[8 + j], mix[12 + j], eps)
    return balanced


@triton.jit
def _normalized(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor, eps: float) -> tl.tuple:
    total = (a + b) + (c + d + eps)
    inverse = tl.rsqrt(total * total)  # a third of the instructions of a division
    return a * inverse, b * inverse, c * inverse, d * inverse


@triton.jit
def _column(x: tl.tensor, INDEX: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, x.shape[1])[None, :] == INDEX, x, 0.0), 1)

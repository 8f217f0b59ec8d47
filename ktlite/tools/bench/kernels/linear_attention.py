"""Gated DeltaNet, as one layer of Qwen3.5-397B has it."""

from collections.abc import Sequence
from functools import partial

import torch

from gpu_attention.linear_attention.delta_net import gated_delta_net
from gpu_attention.linear_attention.memory import PENDING_TOKENS, DeltaMemory, DeltaWeights
from gpu_attention.tokens import FEW_TOKENS, Tokens
from ktlite.tools.bench.kernels.cases import COLD_BYTES, Cases, Work

_KEY_HEADS = 16
_HEADS = 64
_WIDTH = 128
_TAPS = 4
_KEYS = _KEY_HEADS * _WIDTH
_VALUES = _HEADS * _WIDTH
_CHANNELS = 2 * _KEYS + _VALUES
_POSITION = 1000
_USUAL_PENDING = 10


def linear_attention_cases(counts: Sequence[int]) -> Cases:
    return {f"gated_delta_net, {count} tokens": partial(delta_net_work, count) for count in counts}


def delta_net_work(count: int) -> Work:
    """Few tokens are one for each sequence, in a step that does not fold. Many begin one sequence."""
    start, length = (0, count) if count > FEW_TOKENS else (_POSITION, 1)
    lanes = count // length
    numbers = torch.arange(count, dtype=torch.int32)
    starts = torch.full_like(numbers, start)
    no_pages = torch.empty(lanes, 0, dtype=torch.int32)
    tokens = Tokens(starts + numbers % length, starts, starts + length, numbers // length, no_pages, start + length)
    vectors = torch.rand(_HEADS), torch.randn(_HEADS), torch.ones(_WIDTH)
    weights = DeltaWeights(torch.randn(_TAPS, _CHANNELS), *vectors, 1e-6, _KEY_HEADS, _WIDTH, _HEADS // _KEY_HEADS)

    def layer() -> partial[torch.Tensor]:
        memory = DeltaMemory(
            torch.randn(lanes, _VALUES, _WIDTH),
            torch.full((lanes, 1, _HEADS), _POSITION - _USUAL_PENDING, dtype=torch.int32),
            torch.randn(lanes, FEW_TOKENS + _TAPS - 1, _CHANNELS, dtype=torch.bfloat16),
            torch.randn(lanes, PENDING_TOKENS + FEW_TOKENS, _KEYS + _VALUES, dtype=torch.bfloat16),
            -torch.rand(lanes, PENDING_TOKENS + FEW_TOKENS, _HEADS),
        )
        projected = torch.randn(count, _CHANNELS + _VALUES + 2 * _HEADS, dtype=torch.bfloat16)
        return partial(gated_delta_net, projected, weights, memory, tokens)

    size = 4 * lanes * _VALUES * _WIDTH + 2 * count * (_CHANNELS + 2 * _VALUES)
    return Work([layer() for _ in range(max(COLD_BYTES // size, 2))], size)

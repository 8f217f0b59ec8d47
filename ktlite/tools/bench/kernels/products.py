"""The GPU's matrix products: dense ones, and hot experts."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpu_attention.dense.linear import Matrix, gated_linear, linear
from gpu_attention.experts.products import ExpertSlots, grouped_experts, mix_experts, pair_blocks, sum_pairs
from gpu_attention.experts.router import Router, Routing, route
from gpu_attention.tokens import FEW_TOKENS
from ktlite.tools.bench.kernels.cases import COLD_BYTES, FLASH, Cases, Work

_CALLS, _SLOTS = 16, 128
_GROUP = 16  # experts that prefill computes at once


class Dense(NamedTuple):
    rows: int
    width: int
    fp8: bool = True
    dtype: torch.dtype | None = None
    groups: int = 1
    gated: bool = False


DENSE = {
    "wq_a and wkv": Dense(1536, 4096),
    "wq_b": Dense(32768, 1024),
    "wq_b and the indexer's": Dense(40960, 1024),
    "wo_a": Dense(8192, 4096, groups=8),
    "wo_b": Dense(4096, 8192),
    "shared gate and up": Dense(4096, 4096, gated=True),
    "shared down": Dense(4096, 2048, dtype=torch.float32),
    "compressors, ratio 4": Dense(2624, 4096, False, torch.float32),
    "compressor, ratio 128": Dense(1024, 4096, False, torch.float32),
    "router": Dense(256, 4096, False, torch.float32),
    "head": Dense(129280, 4096, False, torch.float32),
}


def product_cases(counts: Sequence[int]) -> Cases:
    cases: Cases = {}
    for count in counts:
        dense = {name: shape for name, shape in DENSE.items() if name != "head" or count <= FEW_TOKENS}
        cases |= {f"linear: {name}, {count} tokens": partial(_dense, shape, count) for name, shape in dense.items()}
        cases[f"route, {count} tokens"] = partial(_route, count)
        if count <= FEW_TOKENS:
            cases[f"mix_experts, {count} tokens, {count * FLASH.top_k} experts"] = partial(_mix, count)
        else:
            each = max(count * FLASH.top_k // FLASH.per_layer, 1)
            cases[f"grouped_experts, {_GROUP} experts of {each} tokens each"] = partial(_grouped, each)
            cases[f"sum_pairs, {count} tokens"] = partial(_sum, count)
    return cases


def _dense(shape: Dense, count: int) -> Work:
    def matrix() -> Matrix:
        values = _values(shape.rows, shape.width)
        if not shape.fp8:
            return Matrix(values)
        scales = torch.full((shape.rows // 128, shape.width // 128), 120, dtype=torch.uint8)
        return Matrix(values.to(torch.float8_e4m3fn), scales)

    x, size = _values(count, shape.groups * shape.width), shape.rows * shape.width * (1 if shape.fp8 else 2)
    matrices = [matrix() for _ in range(min(COLD_BYTES // size + 1, _CALLS))]
    plain = partial(linear, dtype=shape.dtype, groups=shape.groups)
    call = partial(gated_linear, limit=FLASH.limit) if shape.gated else plain
    return Work([partial(call, x, each) for each in matrices], size, 2 * count * shape.rows * shape.width)


def _route(count: int) -> Work:
    logits, router = torch.randn(count, FLASH.per_layer), Router("sqrt_softplus", bias=torch.zeros(FLASH.per_layer))
    ids, slot_of = torch.zeros(count, dtype=torch.int32), torch.arange(FLASH.per_layer, dtype=torch.int32)
    out = Routing(*(torch.empty(count, FLASH.top_k, dtype=kind) for kind in (torch.int32, torch.int32, torch.float32)))
    return Work([partial(route, logits, router, ids, ids, slot_of, out)] * _CALLS, logits.nbytes)


def _mix(count: int) -> Work:
    slots, x, pairs = _slots(), _values(count, FLASH.hidden), count * FLASH.top_k
    weights, out = torch.rand(count, FLASH.top_k), torch.zeros(count, FLASH.hidden)
    turns = torch.arange(_CALLS * pairs, dtype=torch.int32).view(_CALLS, count, FLASH.top_k) % _SLOTS
    calls = [partial(mix_experts, x, places.clone(), weights, slots, out) for places in turns]
    return Work(calls, pairs * FLASH.expert_bytes, _expert_operations(pairs))


def _grouped(each: int) -> Work:
    slots, count = _slots(), _GROUP * each
    x, out = _values(count, FLASH.hidden), _values(count * FLASH.top_k, FLASH.hidden)
    weights, pairs = torch.rand(count, FLASH.top_k), torch.randperm(count * FLASH.top_k, dtype=torch.int32)
    turns = [pair_blocks(places, np.full(_GROUP, each)) for places in np.arange(_SLOTS).reshape(-1, _GROUP)]
    calls = [partial(grouped_experts, x, pairs, torch.tensor(blocks), weights, slots, out) for blocks in turns]
    return Work(calls, _GROUP * FLASH.expert_bytes, _expert_operations(count))


def _sum(count: int) -> Work:
    written, calls = torch.ones(count, FLASH.top_k, dtype=torch.int32), []
    for _ in range(4):
        rows, out = _values(count * FLASH.top_k, FLASH.hidden), torch.zeros(count, FLASH.hidden)
        calls.append(partial(sum_pairs, rows, written, out))
    return Work(calls, rows.nbytes + 2 * out.nbytes)


def _slots() -> ExpertSlots:
    memory = torch.randint(0, 256, (_SLOTS, FLASH.expert_bytes), dtype=torch.uint8)
    memory[:, FLASH.expert_bytes // 17 * 16 :] = 120  # the scales
    return ExpertSlots(memory, FLASH.hidden, (FLASH.inter,), FLASH.limit)


def _values(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16)


def _expert_operations(pairs: int) -> int:
    return 2 * pairs * 3 * FLASH.hidden * FLASH.inter

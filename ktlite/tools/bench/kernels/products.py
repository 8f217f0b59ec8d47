"""The GPU's matrix products: dense ones, and hot experts."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cpu_experts.layout import ExpertFormats
from gpu_attention.dense.linear import Matrix, gated_linear, linear
from gpu_attention.experts.products import ExpertSlots, grouped_experts, mix_experts, pair_blocks, sum_pairs
from gpu_attention.experts.router import Router, Routing, route
from gpu_attention.tokens import FEW_TOKENS
from ktlite.tools.bench.kernels.cases import COLD_BYTES, FLASH, Cases, Work
from ktlite.tools.synthetic.experts import as_slot, random_expert

_CALLS = 16
_SLOTS = 128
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


def product_cases(counts: Sequence[int], formats: ExpertFormats) -> Cases:
    cases: Cases = {}
    for count in counts:
        dense = {name: shape for name, shape in DENSE.items() if name != "head" or count <= FEW_TOKENS}
        cases |= {f"linear: {name}, {count} tokens": partial(_dense, shape, count) for name, shape in dense.items()}
        cases[f"route, {count} tokens"] = partial(_route, count)
        if count <= FEW_TOKENS:
            cases[f"mix_experts, {count} tokens, {count * FLASH.top_k} experts"] = partial(_mix, formats, count)
        else:
            each = max(count * FLASH.top_k // FLASH.per_layer, 1)
            cases[f"grouped_experts, {_GROUP} experts of {each} tokens each"] = partial(_grouped, formats, each)
            cases[f"sum_pairs, {count} tokens"] = partial(_sum, count)
    return cases


def _dense(shape: Dense, count: int) -> Work:
    def matrix() -> Matrix:
        values = _values(shape.rows, shape.width)
        if not shape.fp8:
            return Matrix(values)
        scales = torch.full((shape.rows // 128, shape.width // 128), 120, dtype=torch.uint8)
        return Matrix(values.to(torch.float8_e4m3fn), scales)

    x = _values(count, shape.groups * shape.width)
    size = shape.rows * shape.width * (1 if shape.fp8 else 2)
    matrices = [matrix() for _ in range(min(COLD_BYTES // size + 1, _CALLS))]
    plain = partial(linear, dtype=shape.dtype, groups=shape.groups)
    call = partial(gated_linear, activation=FLASH.activation) if shape.gated else plain
    return Work([partial(call, x, each) for each in matrices], size, 2 * count * shape.rows * shape.width)


def _route(count: int) -> Work:
    logits = torch.randn(count, FLASH.per_layer)
    router = Router("sqrt_softplus", bias=torch.zeros(FLASH.per_layer))
    ids = torch.zeros(count, dtype=torch.int32)
    slot_of = torch.arange(FLASH.per_layer, dtype=torch.int32)
    out = Routing(*(torch.empty(count, FLASH.top_k, dtype=kind) for kind in (torch.int32, torch.int32, torch.float32)))
    return Work([partial(route, logits, router, ids, ids, slot_of, out)] * _CALLS, logits.nbytes)


def _mix(formats: ExpertFormats, count: int) -> Work:
    slots = _slots(formats)
    x = _values(count, FLASH.hidden)
    pairs = count * FLASH.top_k
    weights = torch.rand(count, FLASH.top_k)
    out = torch.zeros(count, FLASH.hidden)
    turns = torch.arange(_CALLS * pairs, dtype=torch.int32).view(_CALLS, count, FLASH.top_k) % _SLOTS
    calls = [partial(mix_experts, x, places.clone(), weights, slots, out) for places in turns]
    return Work(calls, pairs * slots.memory.shape[1], _expert_operations(pairs))


def _grouped(formats: ExpertFormats, each: int) -> Work:
    slots = _slots(formats)
    count = _GROUP * each
    x = _values(count, FLASH.hidden)
    out = _values(count * FLASH.top_k, FLASH.hidden)
    weights = torch.rand(count, FLASH.top_k)
    pairs = torch.randperm(count * FLASH.top_k, dtype=torch.int32)
    turns = [pair_blocks(places, np.full(_GROUP, each)) for places in np.arange(_SLOTS).reshape(-1, _GROUP)]
    calls = [partial(grouped_experts, x, pairs, torch.tensor(blocks), weights, slots, out) for blocks in turns]
    return Work(calls, _GROUP * slots.memory.shape[1], _expert_operations(count))


def _sum(count: int) -> Work:
    written = torch.ones(count, FLASH.top_k, dtype=torch.int32)
    calls = []
    for _ in range(4):
        rows = _values(count * FLASH.top_k, FLASH.hidden)
        out = torch.zeros(count, FLASH.hidden)
        calls.append(partial(sum_pairs, rows, written, out))
    return Work(calls, rows.nbytes + 2 * out.nbytes)


def _slots(formats: ExpertFormats) -> ExpertSlots:
    expert = as_slot(random_expert(formats, FLASH.hidden, FLASH.inter, np.random.default_rng(0)))
    return ExpertSlots(torch.tensor(expert).repeat(_SLOTS, 1), FLASH.hidden, (FLASH.inter,), FLASH.activation, formats)


def _values(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16)


def _expert_operations(pairs: int) -> int:
    return 2 * pairs * 3 * FLASH.hidden * FLASH.inter

"""The GPU's matrix products: dense ones, and hot experts."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cpu_experts.formats import WeightFormat
from gpu_attention.dense.linear import Matrix, gated_linear, linear
from gpu_attention.dense.quantized import QuantizedMatrix
from gpu_attention.experts.products import ExpertSlots, grouped_experts, mix_experts, pair_blocks, sum_pairs
from gpu_attention.experts.router import Router, Routing, route
from gpu_attention.tokens import FEW_TOKENS
from ktlite.family.experts import ExpertShape
from ktlite.tools.bench.kernels.cases import COLD_BYTES, FLASH, Cases, Work
from ktlite.tools.synthetic.experts import as_slot, random_expert, random_matrix

_CALLS = 16
_SLOTS = 128
_BAND_ROWS = 64  # that a quantised matrix repeats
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
# Rows and columns: the attention of MiniMax-M3, and the linear attention of Qwen3.5-35B.
QUANTIZED = (9216, 6144), (6144, 8192), (12288, 2048), (2048, 4096)


def product_cases(counts: Sequence[int], experts: ExpertShape) -> Cases:
    weight_format = experts.formats[0].gate
    cases: Cases = {}
    for count in counts:
        dense = {name: shape for name, shape in DENSE.items() if name != "head" or count <= FEW_TOKENS}
        cases |= {f"linear: {name}, {count} tokens": partial(_dense, shape, count) for name, shape in dense.items()}
        for rows, width in QUANTIZED:
            name = f"linear in {weight_format}: {rows} x {width}, {count} tokens"
            cases[name] = partial(_quantized, weight_format, rows, width, count)
        cases[f"route, {count} tokens"] = partial(_route, experts, count)
        if count <= FEW_TOKENS:
            cases[f"mix_experts, {count} tokens, {count * experts.top_k} experts"] = partial(_mix, experts, count)
        else:
            each = max(count * experts.top_k // experts.per_layer, 1)
            cases[f"grouped_experts, {_GROUP} experts of {each} tokens each"] = partial(_grouped, experts, each)
            cases[f"sum_pairs, {count} tokens"] = partial(_sum, experts, count)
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


def _quantized(weight_format: WeightFormat, rows: int, width: int, count: int) -> Work:
    band = random_matrix(weight_format, _BAND_ROWS, width, np.random.default_rng(0))
    memory = torch.cat([torch.tensor(plane).view(-1).repeat(rows // _BAND_ROWS) for plane in band.planes])
    copies = min(COLD_BYTES // len(memory) + 1, _CALLS)
    matrices = [QuantizedMatrix(weight_format, (rows, width), memory.clone()) for _ in range(copies)]
    x = _values(count, width)
    return Work([partial(linear, x, each) for each in matrices], len(memory), 2 * count * rows * width)


def _route(experts: ExpertShape, count: int) -> Work:
    logits = torch.randn(count, experts.per_layer)
    router = Router("sqrt_softplus", bias=torch.zeros(experts.per_layer))
    ids = torch.zeros(count, dtype=torch.int32)
    slot_of = torch.arange(experts.per_layer, dtype=torch.int32)
    out = Routing(
        *(torch.empty(count, experts.top_k, dtype=kind) for kind in (torch.int32, torch.int32, torch.float32))
    )
    return Work([partial(route, logits, router, ids, ids, slot_of, out)] * _CALLS, logits.nbytes)


def _mix(experts: ExpertShape, count: int) -> Work:
    slots = _slots(experts)
    x = _values(count, experts.hidden)
    pairs = count * experts.top_k
    weights = torch.rand(count, experts.top_k)
    out = torch.zeros(count, experts.hidden)
    turns = torch.arange(_CALLS * pairs, dtype=torch.int32).view(_CALLS, count, experts.top_k) % _SLOTS
    calls = [partial(mix_experts, x, places.clone(), weights, slots, out) for places in turns]
    return Work(calls, pairs * slots.memory.shape[1], _expert_operations(experts, pairs))


def _grouped(experts: ExpertShape, each: int) -> Work:
    slots = _slots(experts)
    count = _GROUP * each
    x = _values(count, experts.hidden)
    out = _values(count * experts.top_k, experts.hidden)
    weights = torch.rand(count, experts.top_k)
    pairs = torch.randperm(count * experts.top_k, dtype=torch.int32)
    turns = [pair_blocks(places, np.full(_GROUP, each)) for places in np.arange(_SLOTS).reshape(-1, _GROUP)]
    calls = [partial(grouped_experts, x, pairs, torch.tensor(blocks), weights, slots, out) for blocks in turns]
    return Work(calls, _GROUP * slots.memory.shape[1], _expert_operations(experts, count))


def _sum(experts: ExpertShape, count: int) -> Work:
    written = torch.ones(count, experts.top_k, dtype=torch.int32)
    calls = []
    for _ in range(4):
        rows = _values(count * experts.top_k, experts.hidden)
        out = torch.zeros(count, experts.hidden)
        calls.append(partial(sum_pairs, rows, written, out))
    return Work(calls, rows.nbytes + 2 * out.nbytes)


def _slots(experts: ExpertShape) -> ExpertSlots:
    formats = experts.formats[0]
    expert = as_slot(random_expert(formats, experts.hidden, experts.inter, np.random.default_rng(0)))
    return ExpertSlots(
        torch.tensor(expert).repeat(_SLOTS, 1), experts.hidden, (experts.inter,), experts.activation, formats
    )


def _values(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16)


def _expert_operations(experts: ExpertShape, pairs: int) -> int:
    return 2 * pairs * 3 * experts.hidden * experts.inter

"""The CPU device's kernels: compiled code in place of the twins that would take most of a step.

Each call finds the caches flushed by the weights before it, and a small torch operation then costs ten microseconds
or more. So these functions use as few as they can. They work on arrays only through `Crew.run`, so that a
decode step can be recorded and replayed.
"""

import logging
from collections.abc import Mapping
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cpu_experts.crew import Crew
from cpu_experts.dense import attention, delta_net, tokenwise
from cpu_experts.dense.linear import multiply
from cpu_experts.dense.quantized import QuantizedProducts
from cpu_experts.dense.tiles import STEP
from cpu_experts.formats import FORMATS
from cpu_experts.local import LocalExperts
from cpu_experts.tiers import Tier
from gpu_attention.attention.kv_cache import FP8_PAGES, HeadTransform, RopeLags, store_heads_twin
from gpu_attention.attention.paged_attention import paged_attention_twin
from gpu_attention.dense.activation import Activation, swiglu
from gpu_attention.dense.linear import AnyMatrix, Matrix, StackedMatrix, linear_twin
from gpu_attention.dense.quantized import QuantizedMatrix
from gpu_attention.experts.products import ExpertSlots
from gpu_attention.experts.router import Router, Routing, route_twin
from gpu_attention.kernels import Kernels
from gpu_attention.linear_attention.memory import PENDING_TOKENS, UNIT_EPS, DeltaMemory, DeltaWeights
from gpu_attention.linear_attention.twin import gated_delta_net_twin
from gpu_attention.tokens import FEW_TOKENS, PADDING_LANE, STEP_TOKENS, Tokens

log = logging.getLogger(__name__)

_MOST_TOKENS = 128  # beyond these, expanding a matrix for torch's product pays
_PIECE_PAIRS = 512
_NO_NORM = np.empty((0, 0), np.float32)
_VIEW = "numpy_view"  # the attribute in which a tensor keeps the result of `_array`
_BITS = {torch.bfloat16: torch.uint16, torch.float8_e4m3fn: torch.uint8}  # of the types that NumPy lacks


LocalByFormats = Mapping[tuple[Any, ...], LocalExperts]  # what computes from the slots of each size class


def with_cpu_kernels(kernels: Kernels, crew: Crew, tier: Tier, local: LocalByFormats) -> Kernels:
    dense = _Dense(crew, tier)
    return kernels.replacing(
        linear=dense.linear,
        gated_linear=dense.gated_linear,
        store_heads=dense.store_heads,
        paged_attention=dense.paged_attention,
        gated_delta_net=partial(_gated_delta_net, crew),
        add_rms_norm=partial(_add_rms_norm, crew),
        route=partial(_route, crew),
        sum_pairs=partial(_sum_pairs, crew),
        mix_experts=partial(_mix_experts, crew, local),
        grouped_experts=partial(_grouped_experts, local),
    )


class _Dense:
    def __init__(self, crew: Crew, tier: Tier) -> None:
        self._crew = crew
        self._products = QuantizedProducts(tier, crew)
        self._described: dict[QuantizedMatrix, np.ndarray] = {}
        self._warn_once = cache(log.warning)

    def linear(self, x: Tensor, matrix: AnyMatrix, dtype: torch.dtype | None = None, groups: int = 1) -> Tensor:
        return _tensor(self._product(_floats(x), matrix, groups), dtype or x.dtype)

    def gated_linear(self, x: Tensor, matrix: AnyMatrix, activation: Activation) -> Tensor:
        gate, up = self.linear(x, matrix, torch.float32).chunk(2, 1)
        return swiglu(gate, up, activation).to(x.dtype)

    def store_heads(
        self, heads: Tensor, transform: HeadTransform, pages: Tensor, scales: Tensor | None, tokens: Tokens,
        lags: RopeLags | None = None,
    ) -> Tensor:  # fmt: skip
        is_lagging = lags is not None and _array(lags.table)[_array(lags.rows)].any()
        if is_lagging or not self._has_attention_kernels(heads, pages):
            return store_heads_twin(heads, transform, pages, scales, tokens, lags)
        own_transform = attention.HeadTransform(
            transform.queries,
            transform.keys,
            transform.first_key,
            _array(transform.frequencies),
            _NO_NORM if transform.norm is None else _array(transform.norm),
            float(transform.eps),
            transform.norm_over_all_heads,
        )
        queries = attention.store_heads(self._crew, _floats(heads), own_transform, _array(pages), _places(tokens))
        return _tensor(queries, heads.dtype)

    def paged_attention(
        self, queries: Tensor, pages: Tensor, scales: Tensor | None, scale: float, tokens: Tokens,
        gates: Tensor | None = None, skips_first: bool = False,
    ) -> Tensor:  # fmt: skip
        if not self._has_attention_kernels(queries, pages):
            return paged_attention_twin(queries, pages, scales, scale, tokens, gates, skips_first)
        out = attention.attend(self._crew, _floats(queries), _array(pages), float(scale), _places(tokens), skips_first)
        if gates is None:
            return _tensor(out, queries.dtype)
        return (_tensor(out) * gates.float().sigmoid()).to(queries.dtype)

    def _has_attention_kernels(self, heads: Tensor, pages: Tensor) -> bool:
        if pages.dtype == FP8_PAGES:
            self._warn_once("The CPU has no kernel for an FP8 KV cache, so attention is several times slower.")
            return False
        if heads.shape[2] % STEP:
            self._warn_once(
                "The CPU has no kernel for heads of %d channels, so they are several times slower.", heads.shape[2]
            )
            return False
        return True

    def _product(self, x: np.ndarray, matrix: AnyMatrix, groups: int) -> np.ndarray:
        if isinstance(matrix, QuantizedMatrix):
            return self._products.multiply(x, self._describe(matrix), groups)
        if isinstance(matrix, StackedMatrix) and groups == 1:
            y = np.empty((len(x), matrix.shape[0]), np.float32)
            self._crew.run(np.concatenate, [self._product(x, part, groups) for part in matrix.parts], 1, y)
            return y
        if isinstance(matrix, Matrix) and len(x) <= _MOST_TOKENS:
            values = _array(matrix.values)
            if values.shape[1] % STEP == 0:
                scales = None if matrix.scales is None else _array(matrix.scales)
                return multiply(self._crew, x, values, scales, groups)
            self._warn_once("The CPU has no kernel for rows of %d, so they are many times slower.", matrix.shape[1])
        return linear_twin(torch.from_numpy(x), matrix, None, groups).numpy()

    def _describe(self, matrix: QuantizedMatrix) -> np.ndarray:
        if matrix not in self._described:
            weight_format = FORMATS[matrix.format.name]
            self._described[matrix] = self._products.describe(weight_format, *matrix.shape, matrix.memory.numpy())
        return self._described[matrix]


def _gated_delta_net(
    crew: Crew, projected: Tensor, weights: DeltaWeights, memory: DeltaMemory, tokens: Tokens
) -> Tensor:
    """Only for few tokens. A prompt is mostly matrix products, which torch does well."""
    if len(tokens) > FEW_TOKENS or weights.key_dim % STEP or weights.value_dim % STEP:
        return gated_delta_net_twin(projected, weights, memory, tokens)
    bits = f"uint{8 * memory.pending.itemsize}"
    layer = delta_net.Layer(
        convolution=_array(weights.convolution),
        decay_rates=_array(weights.decay_rates),
        decay_bias=_array(weights.decay_bias),
        norm=_array(weights.norm),
        eps=float(weights.eps),
        key_heads=weights.key_heads,
        key_dim=weights.key_dim,
        group=weights.group,
        matrices=_array(memory.matrices),
        folded=_array(memory.folded),
        inputs=_array(memory.inputs).view(bits),
        pending=_array(memory.pending).view(bits),
        log_decays=_array(memory.log_decays),
        unit_eps=UNIT_EPS,
        most_pending=PENDING_TOKENS,
        step_tokens=STEP_TOKENS,
    )
    return _tensor(delta_net.step(crew, _floats(projected), layer, _places(tokens)), projected.dtype)


def _add_rms_norm(
    crew: Crew, residual: Tensor, update: Tensor, multiplier: float, weight: Tensor, eps: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The norm stays float32 whatever `dtype` is: every kernel that reads it would only widen it again."""
    inputs = _array(residual), _floats(update), float(multiplier), _array(weight), float(eps)
    total = np.empty_like(inputs[0])
    normed = np.empty_like(inputs[0])
    crew.run(tokenwise.add_rms_norm, *inputs, total, normed)
    return _tensor(total), _tensor(normed)


def _route(
    crew: Crew, logits: Tensor, router: Router, ids: Tensor, lanes: Tensor, slot_of: Tensor, out: Routing
) -> None:
    if router.scoring == "softmax" and router.bias is router.by_token is None and out.experts.is_contiguous():
        inputs = _array(logits), float(router.total), _array(lanes), PADDING_LANE, _array(slot_of)
        crew.run(tokenwise.route_by_softmax, *inputs, *map(_array, out))
    else:
        route_twin(logits, router, ids, lanes, slot_of, out)


def _mix_experts(
    crew: Crew, local: LocalByFormats, x: Tensor, places: Tensor, weights: Tensor, slots: ExpertSlots, out: Tensor
) -> None:
    if slots.memory.numel():
        mixed = local[slots.formats].compute(_floats(x), _array(places), _array(weights))
        crew.run(np.add, _array(out), mixed, _array(out))


def _grouped_experts(
    local: LocalByFormats, x: Tensor, pairs: Tensor, blocks: Tensor, weights: Tensor, slots: ExpertSlots, out: Tensor
) -> None:
    """A piece at a time, so that the copies of its inputs and outputs stay in the caches."""
    block_slots, firsts, counts = _array(blocks).T
    places = np.repeat(block_slots, counts)[:, None]
    pairs = pairs[np.repeat(firsts - (np.cumsum(counts) - counts), counts) + np.arange(len(places))]
    for first in range(0, len(places), _PIECE_PAIRS):
        piece = slice(first, first + _PIECE_PAIRS)
        chosen = pairs[piece].long()
        inputs = x.index_select(0, chosen // weights.shape[1])
        shares = weights.view(-1, 1)[chosen]
        outputs = local[slots.formats].compute(_floats(inputs), places[piece], _array(shares))
        out.index_copy_(0, chosen, _tensor(outputs, out.dtype))


def _sum_pairs(crew: Crew, pair_outputs: Tensor, written: Tensor, out: Tensor) -> None:
    crew.run(tokenwise.sum_pairs, _floats(pair_outputs), _array(written), _array(out))


def _places(tokens: Tokens) -> attention.Places:
    return attention.Places(*(_array(getattr(tokens, name)) for name in attention.Places._fields))


def _array(tensor: Tensor) -> np.ndarray:
    """The same memory. The tensor keeps this view, since making one costs more than some of the kernels."""
    array = tensor.__dict__.get(_VIEW)
    if array is None:
        stored = tensor.view(_BITS[tensor.dtype]) if tensor.dtype in _BITS else tensor
        array = tensor.__dict__[_VIEW] = stored.numpy()
    return array


def _floats(tensor: Tensor) -> np.ndarray:
    return _array(tensor if tensor.dtype is torch.float32 else tensor.float())


def _tensor(floats: np.ndarray, dtype: torch.dtype = torch.float32) -> Tensor:
    tensor = torch.from_numpy(floats)
    tensor.__dict__[_VIEW] = floats
    return tensor if dtype is torch.float32 else tensor.to(dtype)

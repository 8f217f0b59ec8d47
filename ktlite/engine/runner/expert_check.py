"""The start-up check of the routed experts: the whole hybrid path, and the tiles that only long prompts reach."""

from dataclasses import replace

import numpy as np
import torch

from gpu_attention.experts.products import mix_experts_twin, pair_blocks
from gpu_attention.experts.router import Router, Routing, route_twin
from gpu_attention.kernels import Kernels
from gpu_attention.tokens import PADDING_LANE
from ktlite.engine.runner.kernel_checker import require_close
from ktlite.experts.hybrid import HybridExperts
from ktlite.family.batch import Batch

_LANE = PADDING_LANE + 1
_GROUP_SIZES = (7, 31, 101)
_TOKENS = 4


def run_expert_tiles(experts: HybridExperts, kernels: Kernels, dtype: torch.dtype) -> None:
    """An expert of each size class, on groups of each size that has its own tile. A short prompt makes only one."""
    shape = experts.host.shape
    device = experts.slots.table.device
    tokens = sum(_GROUP_SIZES)
    x = torch.randn(tokens, shape.hidden, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    pairs = shape.top_k * torch.arange(tokens, dtype=torch.int32, device=device)
    weights = torch.ones(tokens, shape.top_k, device=device)
    for size_class, own in enumerate(experts.slots.classes):
        slot = 0
        if not experts.slots.placement.quotas[size_class].slots:
            if not own.staging:
                continue
            slot = own.staging.start
            experts.host.upload(experts.host.experts_of(size_class)[0], own.weights.memory[slot])
        blocks = torch.tensor(pair_blocks(np.full(len(_GROUP_SIZES), slot), np.array(_GROUP_SIZES)), device=device)
        kernels.grouped_experts(x, pairs, blocks, weights, own.weights, x.new_zeros(tokens * shape.top_k, shape.hidden))


def check_experts(experts: HybridExperts, dtype: torch.dtype, is_dry: bool) -> None:
    """The router, the hand-off, the pools' kernels, fetches and hot experts together, on a layer of each size class."""
    for size_class in experts.host.shape.classes:
        _check_layer(experts, size_class.layers[0], dtype, is_dry)


def _check_layer(experts: HybridExperts, layer: int, dtype: torch.dtype, is_dry: bool) -> None:
    shape = experts.host.shape
    table = experts.slots.table[layer]
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(_TOKENS, shape.hidden, generator=generator).to(table.device, dtype)
    logits = torch.randn(_TOKENS, shape.layer_counts[layer], generator=generator).to(table.device)
    lanes = table.new_full((_TOKENS,), _LANE)
    router = Router("softmax")
    got, want = torch.zeros(2, _TOKENS, shape.hidden, device=table.device)

    # A wait that expires while a kernel is still being compiled proves nothing, so there is a second try.
    for _ in range(2):
        got.zero_()
        experts.decode.begin_burst()
        experts.decode.start(layer, x, logits, router, Batch([], lanes, lanes, experts.decode))
        experts.decode.finish(got)
        if experts.decode.read(experts.decode.record.cpu().numpy(), _TOKENS) is not None:
            break
        experts.decode.recover()
    experts.decode.end_burst()
    if is_dry:
        return

    chosen, places = table.new_empty(2, _TOKENS, shape.top_k_of(layer))
    routing = Routing(chosen, places, logits.new_empty(chosen.shape))
    route_twin(logits, router, lanes, lanes, table, routing)
    hot = experts.slots.of_layer(layer).weights
    mix_experts_twin(x, places, routing.weights, hot, want)
    single = replace(hot, memory=hot.memory.new_empty(1, hot.memory.shape[1]))
    cold = chosen[places < 0].unique().cpu().numpy()
    if experts.slots.ram:
        experts.slots.ram.require(layer * shape.per_layer + cold)
    for expert in cold.tolist():
        experts.host.upload(layer * shape.per_layer + expert, single.memory[0])
        mix_experts_twin(x, torch.where(chosen == expert, 0, -1).int(), routing.weights, single, want)
    formats = shape.formats[layer]
    require_close(f"The hybrid path, with the pools' {experts.host.tier} kernels for {formats},", got, want)

"""The start-up check of the routed experts: the whole hybrid path, and the tiles that only long prompts reach."""

from dataclasses import replace

import numpy as np
import torch

from gpu_attention.experts.products import mix_experts_twin, pair_blocks
from gpu_attention.experts.router import Router, Routing, route_twin
from gpu_attention.kernels import Kernels
from gpu_attention.tokens import PADDING_LANE
from ktlite.engine.runner.watch import require_close
from ktlite.experts.hybrid import HybridExperts
from ktlite.family.batch import Batch

_LANE = PADDING_LANE + 1
_GROUP_SIZES = (7, 31, 101)


def run_expert_tiles(experts: HybridExperts, kernels: Kernels, dtype: torch.dtype) -> None:
    """One expert on groups of each size that has a tile of its own. A short prompt only makes the smallest."""
    shape, slots = experts.host.shape, experts.slots
    if not len(slots.weights.memory):
        return
    if not slots.staging.start:
        experts.host.upload(0, slots.weights.memory[0])
    device, tokens = slots.table.device, sum(_GROUP_SIZES)
    x = torch.randn(tokens, shape.hidden, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    pairs = shape.top_k * torch.arange(tokens, dtype=torch.int32, device=device)
    blocks = torch.tensor(pair_blocks(np.zeros(len(_GROUP_SIZES)), np.array(_GROUP_SIZES)), device=device)
    weights, out = torch.ones(tokens, shape.top_k, device=device), x.new_zeros(tokens * shape.top_k, shape.hidden)
    kernels.grouped_experts(x, pairs, blocks, weights, slots.weights, out)


def check_experts(experts: HybridExperts, dtype: torch.dtype) -> None:
    """The whole hybrid path on one layer: the router, the hand-off, the pools' kernels, fetches and hot experts."""
    shape, slots, tokens = experts.host.shape, experts.slots, 4
    device, generator = slots.table.device, torch.Generator().manual_seed(0)
    x = torch.randn(tokens, shape.hidden, generator=generator).to(device, dtype)
    logits = torch.randn(tokens, shape.per_layer, generator=generator).to(device)
    lanes, router = torch.full((tokens,), _LANE, dtype=torch.int32, device=device), Router("softmax")
    got, want = torch.zeros(2, tokens, shape.hidden, device=device)

    # A wait that expires while a kernel is still being compiled proves nothing, so there is a second try.
    for _ in range(2):
        got.zero_()
        experts.decode.begin_burst()
        experts.decode.start(0, x, logits, router, Batch([], lanes, lanes, experts.decode))
        experts.decode.finish(got)
        if experts.decode.read(experts.decode.record.cpu().numpy(), tokens) is not None:
            break
        experts.decode.recover()
    experts.decode.end_burst()

    chosen, places = torch.empty(2, tokens, shape.top_k, dtype=torch.int32, device=device)
    routing = Routing(chosen, places, torch.empty(chosen.shape, device=device))
    route_twin(logits, router, lanes, lanes, slots.table[0], routing)
    mix_experts_twin(x, places, routing.weights, slots.weights, want)
    single = replace(slots.weights, memory=slots.weights.memory.new_empty(1, shape.expert_bytes))
    for expert in chosen[places < 0].unique().tolist():
        experts.host.upload(expert, single.memory[0])
        mix_experts_twin(x, (chosen == expert).int() - 1, routing.weights, single, want)
    require_close(f"The hybrid path, with the pools' {experts.host.tier} kernels,", got, want)

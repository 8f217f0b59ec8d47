"""Gated DeltaNet in plain torch. A machine without a GPU runs this, so it too takes a prompt in chunks."""

import torch
from torch import Tensor
from torch.nn.functional import pad, silu, softplus

from gpu_attention.attention.rings import recall, remember_twin
from gpu_attention.dense.norm import rms
from gpu_attention.linear_attention.memory import PENDING_TOKENS, UNIT_EPS, DeltaMemory, DeltaWeights
from gpu_attention.tokens import FEW_TOKENS, STEP_TOKENS, Run, Tokens

_CHUNK = 64
_LEAST_LOG = -40  # smaller factors make no difference, and would give the CPU slow subnormal numbers


def gated_delta_net_twin(projected: Tensor, weights: DeltaWeights, memory: DeltaMemory, tokens: Tokens) -> Tensor:
    """Convolve, apply the delta rule, and norm each head's output under its gate, giving [T, H V].

    A row of `projected` holds all queries, all keys and all values; the gates z; and for each value head b, and then a.
    """
    heads = weights.heads
    inputs, gates, b, a = projected.split([weights.channels, heads * weights.value_dim, heads, heads], 1)
    inputs = inputs.to(memory.inputs.dtype)
    strengths = b.float().sigmoid()
    log_decays = -weights.decay_rates * softplus(a.float() + weights.decay_bias)
    parts = [_run(run, inputs, strengths[run.span], log_decays[run.span], weights, memory) for run in tokens.runs]
    remember_twin(memory.inputs, inputs, tokens)
    normed = rms(torch.cat(parts) * weights.key_dim**-0.5, weights.eps) * weights.norm
    return (normed.flatten(1) * silu(gates.float())).to(projected.dtype)


def _run(
    run: Run, inputs: Tensor, strengths: Tensor, log_decays: Tensor, weights: DeltaWeights, memory: DeltaMemory
) -> Tensor:
    """S q for each of its tokens, [tokens, H, V]."""
    queries, keys, values = _convolve(run, inputs, weights, memory.inputs)
    is_step = run.end - run.start <= FEW_TOKENS
    stored = memory.matrices[run.lane].unflatten(0, (weights.heads, -1))
    folded = int(memory.folded[run.lane, 0, 0]) if run.start else 0
    matrices = stored if folded else torch.zeros_like(stored)
    if is_step and run.end - folded > PENDING_TOKENS:
        settled = max(run.start - STEP_TOKENS, run.end - PENDING_TOKENS)  # the step before may yet be taken back
        matrices = stored.copy_(_with_pending(matrices, range(folded, settled), run.lane, weights, memory))
        folded = settled
    matrices = _with_pending(matrices, range(folded, run.start), run.lane, weights, memory)

    outputs = []
    for first in range(0, len(values), _CHUNK):
        chunk = slice(first, first + _CHUNK)
        chunk_queries = _by_value_head(queries[chunk], weights)
        chunk_keys = _by_value_head(keys[chunk], weights)
        output, updates = _delta_rule(
            matrices, chunk_queries, chunk_keys, values[chunk].transpose(0, 1), strengths[chunk].T, log_decays[chunk].T
        )
        outputs.append(output.transpose(0, 1))
        if not is_step:
            matrices = _moved_on(matrices, chunk_keys, updates, log_decays[chunk].T)

    if is_step:
        slots = torch.arange(run.start, run.end, device=inputs.device) % memory.pending.shape[1]
        rows = torch.cat([keys.flatten(1), updates.transpose(0, 1).flatten(1)], 1)
        memory.pending[run.lane, slots] = rows.to(memory.pending.dtype)
        memory.log_decays[run.lane, slots] = log_decays
        memory.folded[run.lane] = folded
    else:
        stored.copy_(matrices)
        memory.folded[run.lane] = run.end
    return torch.cat(outputs)


def _convolve(run: Run, inputs: Tensor, weights: DeltaWeights, ring: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Queries and keys [tokens, G, K] and values [tokens, H, V]: float32, but rounded to the ring's type."""
    count = run.end - run.start
    earlier = len(weights.convolution) - 1
    rows = recall(ring, inputs, run, max(run.start - earlier, 0)).float()
    rows = pad(rows, (0, 0, count + earlier - len(rows), 0))
    total = rows.new_zeros(count, weights.channels)
    for tap, factors in enumerate(weights.convolution):
        total.addcmul_(rows[tap : tap + count], factors)
    queries_and_keys, values = silu(total).tensor_split([2 * weights.key_heads * weights.key_dim], 1)
    vectors = queries_and_keys.unflatten(1, (2, weights.key_heads, -1))
    vectors = vectors * torch.rsqrt(vectors.square().sum(-1, keepdim=True) + UNIT_EPS)
    queries, keys = vectors.to(ring.dtype).float().unbind(1)
    return queries, keys, values.to(ring.dtype).float().unflatten(1, (weights.heads, -1))


def _by_value_head(vectors: Tensor, weights: DeltaWeights) -> Tensor:
    """[tokens, G, K] as [H, tokens, K]."""
    key_heads = torch.arange(weights.heads, device=vectors.device) // weights.group % weights.key_heads
    return vectors.transpose(0, 1).index_select(0, key_heads)


def _delta_rule(
    matrices: Tensor, queries: Tensor, keys: Tensor, values: Tensor, strengths: Tensor, log_decays: Tensor
) -> tuple[Tensor, Tensor]:
    """A chunk's outputs and updates u, from S before it. All begin with [H, tokens].

    Each update depends on the earlier ones of the chunk, which makes a triangular system.
    """
    totals = log_decays.double().cumsum(1)
    between = _exp((totals[:, :, None] - totals[:, None, :]).clamp_max(0)).tril()
    reads = torch.cat([queries, keys], 1) @ matrices.mT * _exp(totals).repeat(1, 2)[:, :, None]
    outputs, predicted = reads.chunk(2, 1)
    updates = strengths[:, :, None] * (values - predicted)
    if keys.shape[1] > 1:
        system = strengths[:, :, None] * (keys @ keys.mT) * between
        updates = torch.linalg.solve_triangular(system, updates, upper=False, unitriangular=True)
    return torch.baddbmm(outputs, queries @ keys.mT * between, updates), updates


def _with_pending(matrices: Tensor, positions: range, lane: int, weights: DeltaWeights, memory: DeltaMemory) -> Tensor:
    if not positions:
        return matrices
    slots = torch.arange(positions.start, positions.stop, device=matrices.device) % memory.pending.shape[1]
    keys, updates = memory.pending[lane, slots].float().tensor_split([weights.key_heads * weights.key_dim], 1)
    keys = _by_value_head(keys.unflatten(1, (weights.key_heads, -1)), weights)
    updates = updates.unflatten(1, (weights.heads, -1)).transpose(0, 1)
    return _moved_on(matrices, keys, updates, memory.log_decays[lane, slots].T)


def _moved_on(matrices: Tensor, keys: Tensor, updates: Tensor, log_decays: Tensor) -> Tensor:
    """A new S, after tokens whose updates are known."""
    totals = log_decays.double().cumsum(1)
    decayed = updates * _exp(totals[:, -1:] - totals)[:, :, None]
    return (matrices * _exp(totals[:, -1:, None])).baddbmm_(decayed.mT, keys)


def _exp(logs: Tensor) -> Tensor:
    return logs.float().clamp_min(_LEAST_LOG).exp()

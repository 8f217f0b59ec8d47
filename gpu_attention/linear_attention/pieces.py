"""What the kernels of a step and of a prompt share. Both take tokens a chunk at a time.

With γ the decay since the chunk's start, and D the decays between its tokens, the updates U and the outputs O are

    U = (1 + A)⁻¹ β (V - γ K Sᵀ),  where A is the part of β (K Kᵀ ⊙ D) below the diagonal
    O = γ Q Sᵀ + (Q Kᵀ ⊙ D) U
"""

import triton
import triton.language as tl

from gpu_attention.linear_attention.memory import PENDING_TOKENS

_PENDING_TOKENS = tl.constexpr(PENDING_TOKENS)


@triton.jit
def load_early(sources: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Zero where masked. It passes the L1 cache by, which may hold stale lines until `await_inputs`."""
    return tl.load(sources, mask, 0, cache_modifier=".cg")


@triton.jit
def log_decay(a: tl.tensor, rate: tl.tensor, bias: tl.tensor) -> tl.tensor:
    x = a.to(tl.float32) + bias
    small = tl.exp(-tl.abs(x))
    # Heads that remember for long have so small a softplus that 1 + small would round it away.
    log1p = tl.where(small < 0.01, small * (1 - small * (1 / 2 - small / 3)), tl.log(1 + small))
    return -rate * (tl.maximum(x, 0.0) + log1p)


@triton.jit
def with_pending(
    matrix: tl.tensor, first: tl.tensor, last: tl.tensor, key_row: tl.tensor, key_inside: tl.tensor,
    update_row: tl.tensor, value_inside: tl.tensor, decay_row: tl.tensor, WIDTH: tl.constexpr, HEADS: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`matrix` [values, keys], moved on from position `first` to `last`. The pointers are into the rings' first row."""
    steps = tl.arange(0, _PENDING_TOKENS)
    present = first + steps < last
    slots = (first + steps) % ROWS
    log_decays = load_early(decay_row + slots * HEADS, present)
    keys = load_early(key_row[None, :] + slots[:, None] * WIDTH, present[:, None] & key_inside[None, :])
    updates = load_early(update_row[None, :] + slots[:, None] * WIDTH, present[:, None] & value_inside[None, :])
    later = tl.sum(tl.where(steps[None, :] > steps[:, None], log_decays[None, :], 0.0), 1)
    decayed = (updates.to(tl.float32) * tl.exp(later)[:, None]).to(keys.dtype)
    return tl.dot(tl.trans(decayed), keys, matrix * tl.exp(tl.sum(log_decays)), input_precision="ieee")


@triton.jit
def within_chunk(
    queries: tl.tensor, keys: tl.tensor, since_start: tl.tensor, strengths: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Q Kᵀ ⊙ D and A, from log γ."""
    steps = tl.arange(0, keys.shape[0])
    between = tl.exp(tl.minimum(since_start[:, None] - since_start[None, :], 0.0))
    scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * between
    system = tl.dot(keys, tl.trans(keys), input_precision="ieee") * between * strengths[:, None]
    later = steps[:, None]
    earlier = steps[None, :]
    return tl.where(later >= earlier, scores, 0.0), tl.where(later > earlier, system, 0.0)


@triton.jit
def inverted(system: tl.tensor, dtype: tl.constexpr, LEVELS: tl.constexpr) -> tl.tensor:
    """(1 + A)⁻¹, for 2^LEVELS tokens. Each level joins pairs of inverted blocks on the diagonal."""
    # No entry exceeds 1, so float16 will do, and it keeps three more bits than bfloat16.
    operand: tl.constexpr = tl.float32 if dtype == tl.float32 else tl.float16
    steps = tl.arange(0, system.shape[0])
    apart = steps[:, None] ^ steps[None, :]
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -system, 0.0))
    for level in range(1, LEVELS):
        joining = tl.where(apart >> level == 1, system, 0.0).to(operand)
        blocks = inverse.to(operand)
        inverse -= tl.dot(tl.dot(blocks, joining, input_precision="ieee").to(operand), blocks, input_precision="ieee")
    return inverse

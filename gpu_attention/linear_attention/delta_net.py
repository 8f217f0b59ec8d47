"""The operation that a model calls, and what the start-up check tries it on."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import cycle

from torch import Tensor

from gpu_attention.checks.inputs import RandomInputs
from gpu_attention.kernels import Arguments, Check, kernel
from gpu_attention.linear_attention.chunks import CHUNK, run_chunks
from gpu_attention.linear_attention.memory import PENDING_TOKENS, DeltaMemory, DeltaWeights
from gpu_attention.linear_attention.step import run_step
from gpu_attention.linear_attention.twin import gated_delta_net_twin
from gpu_attention.tokens import FEW_TOKENS, STEP_TOKENS, Tokens

_CHECKED_START = 1000


def _examples(
    random: RandomInputs, projected: Tensor, weights: DeltaWeights, memory: DeltaMemory, tokens: Tokens
) -> Iterator[Arguments]:
    """Runs with tokens pending, of which some have to be folded, and a new sequence in a lane that another has used.

    The decay is slow, so that the whole state counts.
    """
    own_weights = replace(
        weights,
        convolution=random.like(weights.convolution) / 2,
        decay_rates=0.02 * random.like(weights.decay_rates).abs(),
        decay_bias=random.like(weights.decay_bias),
        norm=1 + random.like(weights.norm) / 4,
    )
    count = len(tokens) if len(tokens) <= FEW_TOKENS else 2 * CHUNK + 19
    lengths = _step_lengths(count) if count <= FEW_TOKENS else [count]
    for runs in [(_CHECKED_START, _CHECKED_START + length) for length in lengths], [(0, count)]:
        batch = random.tokens(runs, longest=_CHECKED_START + count)
        lanes = len(batch.page_table)
        own_memory = DeltaMemory(
            *(random.normal(lanes, *each.shape[1:]).to(each.dtype) for each in vars(memory).values())
        )
        own_memory.pending.div_(weights.key_dim**0.5)
        own_memory.log_decays.abs_().mul_(-0.02)
        for lane, pending in zip(range(1, lanes), cycle((PENDING_TOKENS, 7, 12, 0))):
            own_memory.folded[lane] = _CHECKED_START - pending
        yield random.like(projected, count), own_weights, own_memory, batch


def _step_lengths(count: int) -> list[int]:
    lengths: list[int] = []
    wanted = cycle((2, 1, STEP_TOKENS))
    while sum(lengths) < count:
        lengths.append(min(next(wanted), count - sum(lengths)))
    return lengths


@kernel(gated_delta_net_twin, Check(writes="memory", paged=True, examples=_examples))
def gated_delta_net(projected: Tensor, weights: DeltaWeights, memory: DeltaMemory, tokens: Tokens) -> Tensor:
    run = run_step if len(tokens) <= FEW_TOKENS else run_chunks
    return run(projected, weights, memory, tokens)

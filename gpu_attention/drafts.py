"""The small steps around a draft head's blocks, each of which would take torch a dozen launches."""

from collections.abc import Iterator

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpu_attention.card import await_inputs, starts_early
from gpu_attention.checks.inputs import RandomInputs
from gpu_attention.dense.hyper_connection import STREAMS, HyperConnection
from gpu_attention.dense.norm import rms
from gpu_attention.kernels import ROUNDING, Arguments, Check, kernel
from gpu_attention.sizes import cdiv, next_power_of_2
from gpu_attention.tokens import FEW_TOKENS

_CHAIN_WEIGHTS = 4096  # for each program. It has one warp, so that its sums need no shared memory
_LOWEST_KEY = -(1 << 63)


def follow_draws_twin(checked: Tensor, drawn: Tensor, inputs: Tensor) -> None:
    """Move a draft pass on to where the step before it ended, so that the host need not read that step first.

    `checked` are that step's inputs and `inputs` the pass's, both int32 [5, FEW_TOKENS]: ids, positions, starts, ends
    and lanes. `drawn` is int32 [FEW_TOKENS]. Each run moves on by its accepted drafts, and begins with the token
    drawn after those.
    """
    ids, positions, starts, ends, lanes = checked
    stops = (drawn != ids.roll(-1)) | (positions + 1 == ends)
    draft_ids, draft_positions, draft_starts, _, draft_lanes = inputs
    last = ((draft_lanes[:, None] == lanes) & stops).int().argmax(1)
    accepted = torch.where(draft_lanes == lanes[last], (positions - starts)[last], 0)
    inputs[0] = torch.where(draft_positions == draft_starts, drawn[last], draft_ids)
    inputs[1:4] += accepted


def chain_drafts_twin(logits: Tensor, first: Tensor, embeddings: Tensor, table: Tensor) -> Tensor:
    """Each run's best tokens, int32 [runs, width], chosen one after another from float32 logits [runs, width, V].

    A token's row of `embeddings` [V, rank] times `table` [V, rank] is added, in place, to the logits after it. `first`
    (int32 [runs]) stands before the first.
    """
    tokens = [first]
    table = table.float()
    for column in logits.unbind(1):
        column += embeddings[tokens[-1]].float() @ table.T
        tokens.append(column.argmax(1).int())
    return torch.stack(tokens[1:], 1)


def draft_confidence_twin(
    streams: Tensor, head: HyperConnection, embeddings: Tensor, weights: Tensor, reads: Tensor | None = None
) -> Tensor:
    """float32 [T]: `weights` [D + rank] times the head's input before its norm, beside `embeddings` [T, rank].

    `reads` [T, 4] take the place of the head's own gates.
    """
    if reads is None:
        logits = rms(streams.flatten(1), head.norm_eps) @ head.projection[:STREAMS].T
        reads = (logits * head.scale[0] + head.base[:STREAMS]).sigmoid() + head.gate_eps
    return torch.cat([(reads[:, :, None] * streams.float()).sum(1), embeddings.float()], 1) @ weights


def _follow_examples(random: RandomInputs, checked: Tensor, drawn: Tensor, inputs: Tensor) -> Iterator[Arguments]:
    """Three runs, of which the first has all its drafts accepted, the second two, and the third none."""

    def table(runs: list[tuple[int, int]]) -> Tensor:
        tokens = random.tokens(runs, longest=max(end for _, end in runs))
        return torch.stack([random.like(tokens.lanes), tokens.positions, tokens.starts, tokens.ends, tokens.lanes])

    step = table([(10, 15), (70, 76), (30, 35)])
    own_drawn = random.like(drawn).copy_(step[0].roll(-1))
    own_drawn[[7, 11]] += 1
    yield step, own_drawn, table([(11, 16), (71, 77), (31, 36)])


def _chain_examples(
    random: RandomInputs, logits: Tensor, first: Tensor, embeddings: Tensor, table: Tensor
) -> Iterator[Arguments]:
    """Two runs, of which the second has only negative logits."""
    own_logits = random.normal(2, *logits.shape[1:])
    own_logits[1] -= 20
    own_table = random.like(table).div_(table.shape[1] ** 0.5)  # so that it moves the logits, whatever the model's does
    yield own_logits, random.integers(0, len(table), 2), random.like(embeddings), own_table


@kernel(follow_draws_twin, Check(writes="inputs", examples=_follow_examples))
def follow_draws(checked: Tensor, drawn: Tensor, inputs: Tensor) -> None:
    _follow_kernel[(1,)](checked, drawn, drawn.stride(0), inputs, FEW_TOKENS, num_warps=1)


@kernel(chain_drafts_twin, Check(writes="logits", examples=_chain_examples, only_examples=True, tolerance=ROUNDING))
def chain_drafts(logits: Tensor, first: Tensor, embeddings: Tensor, table: Tensor) -> Tensor:
    runs, width, vocabulary = logits.shape
    rank = table.shape[1]
    block = next_power_of_2(rank)
    rows = min(max(_CHAIN_WEIGHTS // block, 1), 128)
    keys = torch.full((runs, width), _LOWEST_KEY, device=logits.device)
    tokens = keys.view(torch.int32)[:, ::2]
    for place, before in enumerate([first, *tokens.unbind(1)[:-1]]):
        _chain_kernel[(runs, cdiv(vocabulary, rows))](
            logits[:, place], before, before.stride(0), embeddings, table, keys[:, place], width, vocabulary, rank,
            block, rows, num_warps=1, launch_pdl=starts_early(),
        )  # fmt: skip
    return tokens


@kernel(draft_confidence_twin, Check(tolerance=ROUNDING))
def draft_confidence(
    streams: Tensor, head: HyperConnection, embeddings: Tensor, weights: Tensor, reads: Tensor | None = None
) -> Tensor:
    count, _, width = streams.shape
    rank = embeddings.shape[1]
    out = weights.new_empty(count)
    _confidence_kernel[(count,)](
        streams, head.projection, head.base, head.scale, head.norm_eps, head.gate_eps, reads, embeddings, weights, out,
        width, next_power_of_2(width), rank, next_power_of_2(rank), num_warps=16,
    )  # fmt: skip
    return out


@triton.jit
def _follow_kernel(
    checked: tl.tensor, drawn: tl.tensor, drawn_stride: int, inputs: tl.tensor, ROWS: tl.constexpr
) -> None:
    rows = tl.arange(0, ROWS)
    positions = tl.load(checked + ROWS + rows)
    starts = tl.load(checked + 2 * ROWS + rows)
    ends = tl.load(checked + 3 * ROWS + rows)
    lanes = tl.load(checked + 4 * ROWS + rows)
    stops = (tl.load(drawn + rows * drawn_stride) != tl.load(checked + (rows + 1) % ROWS)) | (positions + 1 == ends)
    own = (tl.load(inputs + 4 * ROWS + rows)[:, None] == lanes[None, :]) & stops[None, :]
    last = tl.min(tl.where(own, rows[None, :], ROWS), 1)
    accepted = tl.sum(tl.where(rows[None, :] == last[:, None], (positions - starts)[None, :], 0), 1)
    begins = tl.load(inputs + ROWS + rows) == tl.load(inputs + 2 * ROWS + rows)
    tl.store(inputs + rows, tl.load(drawn + last % ROWS * drawn_stride), begins)
    for field in tl.static_range(1, 4):
        tl.store(inputs + field * ROWS + rows, tl.load(inputs + field * ROWS + rows) + accepted)


@triton.jit(do_not_specialize=["before_stride"], do_not_specialize_on_alignment=["logits", "before", "keys"])
def _chain_kernel(
    logits: tl.tensor, before: tl.tensor, before_stride: int, embeddings: tl.tensor, table: tl.tensor, keys: tl.tensor,
    WIDTH: tl.constexpr, VOCABULARY: tl.constexpr, RANK: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """A key holds a logit above its token, in bits that sort as integers, so the largest key names the best token."""
    run = tl.program_id(0)
    tokens = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    columns = tl.arange(0, BLOCK)[None, :]
    inside = tokens < VOCABULARY
    # No kernel writes the table, so it can be read while the one before still runs.
    weights = tl.load(table + tokens[:, None] * RANK + columns, inside[:, None] & (columns < RANK), 0.0)
    await_inputs()
    embedding = tl.load(embeddings + tl.load(before + run * before_stride) * RANK + columns, columns < RANK, 0.0)
    logits += run * WIDTH * VOCABULARY + tokens
    sums = tl.load(logits, inside) + tl.sum(weights.to(tl.float32) * embedding.to(tl.float32), 1)
    tl.store(logits, sums, inside)
    bits = sums.to(tl.int32, bitcast=True)
    rising = (bits ^ ((bits >> 31) & 0x7FFFFFFF)).to(tl.int64)
    best = tl.max(tl.where(inside, (rising << 32) | tokens, -(1 << 62) * 2))
    tl.atomic_max(keys + run * WIDTH, best, sem="relaxed")


@triton.jit
def _confidence_kernel(
    streams: tl.tensor, projection: tl.tensor, base: tl.tensor, scale: tl.tensor, norm_eps: float, gate_eps: float,
    reads: tl.tensor, embeddings: tl.tensor, weights: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr,
    BLOCK: tl.constexpr, RANK: tl.constexpr, RANK_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0)
    four = tl.arange(0, 4)
    columns = tl.arange(0, BLOCK)[None, :]
    own_weights = tl.load(weights + columns, columns < WIDTH, 0.0)
    logits = tl.zeros((4,), tl.float32)
    squares = 0.0
    scores = tl.zeros((4,), tl.float32)
    for stream in tl.static_range(4):
        values = tl.load(streams + (token * 4 + stream) * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
        matrix = tl.load(projection + (four[:, None] * 4 + stream) * WIDTH + columns, columns < WIDTH, 0.0)
        logits += tl.sum(matrix * values, 1)
        squares += tl.sum(values * values)
        scores = tl.where(four == stream, tl.sum(values * own_weights), scores)
    if reads is None:
        logits *= tl.rsqrt(squares / (4 * WIDTH) + norm_eps)
        gates = tl.sigmoid(logits * tl.load(scale) + tl.load(base + four)) + gate_eps
    else:
        gates = tl.load(reads + token * 4 + four)
    ranks = tl.arange(0, RANK_BLOCK)
    embedding = tl.load(embeddings + token * RANK + ranks, ranks < RANK, 0.0).to(tl.float32)
    tl.store(
        out + token, tl.sum(gates * scores) + tl.sum(embedding * tl.load(weights + WIDTH + ranks, ranks < RANK, 0.0))
    )

"""Asking the host for rows from inside a CUDA graph, and unpacking rows.

A row arrives as a *record*, laid out as an FP8 row of `scaled_rows`: codes, an E8M0 scale for each 32, and padding.
"""

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpu_attention.attention.scaled_rows import WINDOW_BLOCK, fp8_row, load_fp8_rows
from gpu_attention.checks.inputs import RandomInputs
from gpu_attention.formats.unpacking import expand_scales
from gpu_attention.kernels import Arguments, Check, kernel
from gpu_attention.sizes import cdiv, next_power_of_2
from gpu_attention.tickets import load_acquire, nanoseconds, system_fence
from gpu_attention.tokens import FEW_TOKENS

# The words of `RowBell.state`. EXPIRED stays set, and skips every later ring and wait, until the host clears it.
# From FAULTS on it is [tables, FEW_TOKENS]: the largest fault among each token's rows.
TICKET, EXPIRED, FAULTS = 0, 1, 2
_TICKET, _EXPIRED = tl.constexpr(TICKET), tl.constexpr(EXPIRED)
_SCALE_BLOCK = tl.constexpr(WINDOW_BLOCK)
_ROWS = tl.constexpr(8)  # for each program


@dataclass(frozen=True)
class RowBell:
    """All but `state` is pinned host memory."""

    state: Tensor  # int32
    request: Tensor  # int32 [2]: the ticket of the posted rows, and the number of their tokens
    rows: Tensor  # int64 [FEW_TOKENS, tables, rows per token]
    done: Tensor  # int32 [tables]: the last ticket for which each table's rows have been read
    records: Tensor  # uint8 [tables, FEW_TOKENS, rows per token, bytes]
    faults: Tensor  # int32 [tables, FEW_TOKENS, rows per token]: 0 for a row that was read
    deadline_ms: int


def record_bytes(width: int) -> int:
    return fp8_row(width, packed=True)[1]


def post_rows_twin(rows: Tensor, bell: RowBell) -> None:
    """Ring for rows [T, tables, rows per token], unless all are -1."""
    bell.state[FAULTS:] = 0
    if rows.max() >= 0 and not bell.state[EXPIRED]:
        bell.rows[: len(rows)] = rows
        bell.request[1] = len(rows)
        bell.state[TICKET] += 1
        bell.request[0] = bell.state[TICKET]


def collect_rows_twin(bell: RowBell, table: int, tokens: int, width: int, dtype: torch.dtype) -> Tensor:
    """Wait for one table's rows, note their faults in the state, and unpack them."""
    ticket, expired = bell.state[:FAULTS].tolist()
    deadline = time.monotonic() + bell.deadline_ms / 1000
    while not expired and bell.done.numpy()[table] != ticket:
        expired = int(time.monotonic() > deadline)
        time.sleep(0)
    bell.state[EXPIRED] = expired
    _faults_of(bell, table)[:tokens] = bell.faults[table, :tokens].amax(1)
    return unpack_rows_twin(bell.records[table, :tokens].to(bell.state.device), width, dtype)


def unpack_rows_twin(records: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    """From [T, rows per token, bytes] to [T, rows per token × width]."""
    return load_fp8_rows(records, width).flatten(1).to(dtype)


def _faults_of(bell: RowBell, table: int) -> Tensor:
    return bell.state[FAULTS:].view(-1, FEW_TOKENS)[table]


def _random_records(random: RandomInputs, shape: torch.Size, width: int) -> Tensor:
    records = random.integers(0, 256, *shape, dtype=torch.uint8) & 0xFE  # never NaN
    records[..., width:] = random.integers(120, 128, *shape[:-1], shape[-1] - width, dtype=torch.uint8)
    return records


def _unheard_bell(random: RandomInputs, bell: RowBell) -> RowBell:
    """Like `bell`, but no thread listens to it. Its ticket, 7, has been answered."""
    state = torch.full_like(bell.state, 3)
    state[TICKET] = 7
    state[EXPIRED] = 0
    shared = {
        name: random.on_host(torch.full_like(getattr(bell, name), 7))
        for name in ("request", "rows", "done", "records", "faults")
    }
    return RowBell(state, **shared, deadline_ms=bell.deadline_ms)


def _post_examples(random: RandomInputs, rows: Tensor, bell: RowBell) -> Iterator[Arguments]:
    """Rows beyond 32 bits, and then only padding."""
    yield random.integers(0, 1 << 40, *rows.shape, dtype=torch.int64), _unheard_bell(random, bell)
    yield torch.full_like(rows, -1), _unheard_bell(random, bell)


def _collect_examples(
    random: RandomInputs, bell: RowBell, table: int, tokens: int, width: int, dtype: torch.dtype
) -> Iterator[Arguments]:
    """An answer with faults, and then one that never comes."""
    for answered in 7, 6:
        own = replace(_unheard_bell(random, bell), deadline_ms=1)
        own.done[table] = answered
        own.records.copy_(_random_records(random, own.records.shape, width))
        own.faults.copy_(random.integers(0, 1000, *own.faults.shape))
        yield own, table, tokens, width, dtype


def _unpack_examples(random: RandomInputs, records: Tensor, width: int, dtype: torch.dtype) -> Iterator[Arguments]:
    """A table's own scales may be all alike."""
    yield _random_records(random, records[:FEW_TOKENS].shape, width), width, dtype


@kernel(post_rows_twin, Check(writes="bell", examples=_post_examples, only_examples=True, tolerance=0))
def post_rows(rows: Tensor, bell: RowBell) -> None:
    faults = bell.state[FAULTS:]
    _post_kernel[(1,)](
        rows, bell.state, faults, bell.request, bell.rows, len(rows), rows[0].numel(),
        next_power_of_2(rows.numel()), len(faults), next_power_of_2(len(faults)),
    )  # fmt: skip


@kernel(collect_rows_twin, Check(writes="bell", examples=_collect_examples, only_examples=True, tolerance=1e-6))
def collect_rows(bell: RowBell, table: int, tokens: int, width: int, dtype: torch.dtype) -> Tensor:
    records = bell.records[table]
    per_token = records.shape[1]
    out = bell.state.new_empty((tokens, per_token * width), dtype=dtype)
    # A program is one warp, so that all its threads agree on whether the answer came in time.
    _collect_kernel[(tokens, cdiv(per_token, _ROWS.value))](
        bell.state, bell.done[table:], bell.faults[table], _faults_of(bell, table), bell.deadline_ms, records, out,
        next_power_of_2(per_token), **_record_shape(records, width), num_warps=1,
    )  # fmt: skip
    return out


@kernel(unpack_rows_twin, Check(examples=_unpack_examples, tolerance=1e-6))
def unpack_rows(records: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    tokens, per_token, _ = records.shape
    out = records.new_empty((tokens, per_token * width), dtype=dtype)
    _unpack_kernel[(tokens, cdiv(per_token, _ROWS.value))](records, out, **_record_shape(records, width))
    return out


def _record_shape(records: Tensor, width: int) -> dict[str, int]:
    _, per_token, size = records.shape
    blocks = next_power_of_2(width // WINDOW_BLOCK)
    return {"PER_TOKEN": per_token, "RECORD": size, "WIDTH": width, "BLOCKS": blocks}


@triton.jit(do_not_specialize=["tokens"])
def _post_kernel(
    rows: tl.tensor, state: tl.tensor, faults: tl.tensor, request: tl.tensor, mail_rows: tl.tensor, tokens: int,
    PER_TOKEN: tl.constexpr, SPAN: tl.constexpr, FAULT_WORDS: tl.constexpr, FAULT_SPAN: tl.constexpr,
) -> None:  # fmt: skip
    words = tl.arange(0, FAULT_SPAN)
    tl.store(faults + words, 0, words < FAULT_WORDS)
    at = tl.arange(0, SPAN)
    real = at < tokens * PER_TOKEN
    wanted = tl.load(rows + at, real, -1)
    ticket = tl.load(state + _TICKET) + 1
    if (tl.max(wanted) >= 0) & (tl.load(state + _EXPIRED) == 0):
        tl.store(mail_rows + at, wanted, real)
        tl.store(request + 1, tokens)
        system_fence()
        tl.debug_barrier()
        tl.store(state + _TICKET, ticket)
        tl.store(request, ticket)


@triton.jit(do_not_specialize=["deadline_ms"], do_not_specialize_on_alignment=["done", "mail_faults", "faults"])
def _collect_kernel(
    state: tl.tensor, done: tl.tensor, mail_faults: tl.tensor, faults: tl.tensor, deadline_ms: int,
    records: tl.tensor, out: tl.tensor, SPAN: tl.constexpr, PER_TOKEN: tl.constexpr, RECORD: tl.constexpr,
    WIDTH: tl.constexpr, BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    ticket = tl.load(state + _TICKET)
    if tl.load(state + _EXPIRED) == 0:
        deadline = nanoseconds() + deadline_ms.to(tl.int64) * 1_000_000  # type: ignore[attr-defined]
        answered = load_acquire(done)
        while (answered != ticket) & (nanoseconds() < deadline):
            answered = load_acquire(done)
        tl.store(state + _EXPIRED, 1, answered != ticket)
    rows = tl.arange(0, SPAN)
    own_faults = tl.load(mail_faults + tl.program_id(0) * PER_TOKEN + rows, rows < PER_TOKEN, 0, volatile=True)
    tl.store(faults + tl.program_id(0), tl.max(own_faults))
    _unpack_kernel(records, out, PER_TOKEN, RECORD, WIDTH, BLOCKS)


@triton.jit
def _unpack_kernel(
    records: tl.tensor, out: tl.tensor, PER_TOKEN: tl.constexpr, RECORD: tl.constexpr, WIDTH: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    """Some of one token's records. They may lie in host memory, for which no cache may answer."""
    own = tl.program_id(1) * _ROWS + tl.arange(0, _ROWS)[:, None, None]
    rows = tl.program_id(0).to(tl.int64) * PER_TOKEN + own
    blocks = tl.arange(0, BLOCKS)[None, :, None]
    channels = blocks * _SCALE_BLOCK + tl.arange(0, _SCALE_BLOCK)[None, None, :]
    present = (own < PER_TOKEN) & (blocks < WIDTH // _SCALE_BLOCK)
    codes = tl.load(records + rows * RECORD + channels, present, 0, volatile=True).to(tl.int32)
    scales = tl.load(records + rows * RECORD + WIDTH + blocks, present, 0, volatile=True)
    # As float16's bits, a code is 256 times too small.
    halves = ((codes & 0x80) << 8 | (codes & 0x7F) << 7).to(tl.int16).to(tl.float16, bitcast=True)
    tl.store(out + rows * WIDTH + channels, halves.to(tl.float32) * 256 * expand_scales(scales), present)

"""One batch of tokens through one slice of the experts, shared among any number of threads.

The choices are sorted into a group for each expert, so that an expert is read once. Threads then claim work in three
stages: pack the tokens; expand (gate, up and SwiGLU) 32 rows of one expert at a time; contract (down) a range of
output columns over all experts. There is no barrier: a thread waits only for the data that it needs next. Each output
has one writer, who adds experts in the order of their indexes, so the result does not depend on who did what.
"""

from typing import NamedTuple

import numpy as np

from cpu_experts.compiling.intrinsics import address_of, await_value, call, fetch_add, load
from cpu_experts.compiling.native import inner
from cpu_experts.compiling.simd import CACHE_LINE
from cpu_experts.kernels import activations, amx
from cpu_experts.kernels.products import MAX_TOKENS, ROW_UNIT
from cpu_experts.kernels.routines import compile_routines
from cpu_experts.layout import BLOCK, ExpertLayout
from cpu_experts.tiers import Tier

WORD_PITCH = 32  # int32 words that threads contend for lie this far apart

# As numpy integers, constants do not make numba compile a function again for each value.
_GATE, _UP, _DOWN = np.arange(3)
_NEXT_PACK, _PACKED, _NEXT_EXPAND, _NEXT_CONTRACT = np.arange(4) * WORD_PITCH
_EXPANDED = 4 * WORD_PITCH  # and on: the finished blocks of each group
_LEAST_CLAIM_BYTES = 8192  # of one expert; shorter runs read slowly
_IDLE_PREFETCH_BYTES = 128 << 10
_NEVER = 1 << 62  # as the size from which a group goes to AMX's tiles

_ROUTINES, _TILE_ROUTINES = "pack expand activate contract", "gather_x expand_tiles gather_h contract_tiles"
_CONSTANTS = "base pitch count hidden width threads x_pitch h_pitch block_bytes has_tiles"
_PLAN = "tokens active groups crowd x"
_FACTS = np.dtype([(name, np.int64) for name in f"{_ROUTINES} {_TILE_ROUTINES} {_CONSTANTS} {_PLAN}".split()])


class Job(NamedTuple):
    """The state that the threads share. It is reused from batch to batch."""

    facts: np.ndarray  # one record: the slice, its routines, and the batch in hand
    progress: np.ndarray  # atomic words
    chosen: np.ndarray  # a copy of the batch's experts, which their sender cannot change under us
    cursors: np.ndarray  # for sorting
    active: np.ndarray  # the tokens that chose any expert
    experts: np.ndarray  # of each group
    starts: np.ndarray  # each group's first choice, and the end of the last
    tokens: np.ndarray  # of each sorted choice
    weights: np.ndarray  # of each sorted choice
    identity: np.ndarray  # 0, 1, 2, ...
    x: np.ndarray  # a packed row for each token
    h: np.ndarray  # a packed row for each sorted choice
    sums: np.ndarray  # [threads, gate or up, choices of one group, 32]
    panels: np.ndarray  # [threads, bytes] for AMX


def create_job(
    slices: np.ndarray, layout: ExpertLayout, part: int, tier: Tier, threads: int, tokens: int, top_k: int
) -> Job:
    """`slices` is uint8 [experts, slice bytes] with any row stride, and the caller keeps it alive."""
    hidden, width, choices = layout.hidden, layout.widths[part], tokens * top_k
    routines = compile_routines(tier, hidden, width, layout.limit)
    x_pitch, h_pitch = activations.row_bytes(tier, hidden), activations.row_bytes(tier, width)
    facts = np.zeros(1, _FACTS)
    facts[["base", "pitch", "count"]] = slices.ctypes.data, slices.strides[0], len(slices)
    facts[["hidden", "width", "threads"]] = hidden, width, threads
    facts[["x_pitch", "h_pitch", "block_bytes"]] = x_pitch, h_pitch, activations.block_bytes(tier)
    tiles = facts["has_tiles"] = tier is Tier.AMX
    for name in _ROUTINES.split() + _TILE_ROUTINES.split() * tiles:
        facts[name] = routines.get_function_address(name)
    return Job(
        facts=facts,
        progress=aligned_zeros(_EXPANDED + choices, np.int32),
        chosen=np.zeros(choices, np.int32),
        cursors=np.zeros(len(slices), np.int32),
        active=np.zeros(tokens, np.int32),
        experts=np.zeros(choices, np.int32),
        starts=np.zeros(choices + 1, np.int32),
        tokens=np.zeros(choices, np.int32),
        weights=np.zeros(choices, np.float32),
        identity=np.arange(choices, dtype=np.int32),
        x=aligned_zeros(tokens * x_pitch, np.uint8),
        h=aligned_zeros(choices * h_pitch, np.uint8),
        sums=aligned_zeros(threads * 2 * choices * BLOCK, np.float32).reshape(threads, 2, choices, BLOCK),
        panels=aligned_zeros(threads * tiles * amx.panel_bytes(max(hidden, width)), np.uint8).reshape(threads, -1),
    )


def aligned_zeros(count: int, dtype: type) -> np.ndarray:
    size = count * np.dtype(dtype).itemsize
    room = np.zeros(size + 2 * CACHE_LINE, np.uint8)
    return room[-room.ctypes.data % (2 * CACHE_LINE) :][:size].view(dtype)


@inner
def plan(job: Job, x: np.ndarray, experts: np.ndarray, weights: np.ndarray) -> bool:
    """Set the job up while no thread is in `work`. False if an expert is out of range."""
    facts, (tokens, top_k) = job.facts[0], experts.shape
    lowest, highest, active = facts.count, -1, 0
    for token in range(tokens):
        any_chosen = False
        for k in range(top_k):
            expert = job.chosen[token * top_k + k] = experts[token, k]
            if not -1 <= expert < facts.count:
                return False
            if expert >= 0:
                lowest, highest, any_chosen = min(lowest, expert), max(highest, expert), True
        job.active[active] = token
        active += any_chosen
    facts.tokens, facts.active, facts.x = tokens, active, address_of(x, 0)
    facts.groups = _sort_choices(job, weights, lowest, highest)
    for word in range(0, _EXPANDED, WORD_PITCH):
        job.progress[word] = 0
    for group in range(facts.groups):
        job.progress[_EXPANDED + group] = 0
    facts.crowd = amx.CROWD if facts.has_tiles and _is_crowded(job) else _NEVER
    return True


@inner
def _sort_choices(job: Job, weights: np.ndarray, lowest: int, highest: int) -> int:
    """A counting sort. Returns the number of groups."""
    tokens, top_k = weights.shape
    for expert in range(lowest, highest + 1):
        job.cursors[expert] = 0
    for expert in job.chosen[: tokens * top_k]:
        if expert >= 0:
            job.cursors[expert] += 1
    groups = 0
    for expert in range(lowest, highest + 1):
        if job.cursors[expert]:
            job.experts[groups], job.starts[groups + 1] = expert, job.starts[groups] + job.cursors[expert]
            job.cursors[expert] = job.starts[groups]
            groups += 1
    for token in range(tokens):
        for k in range(top_k):
            expert = job.chosen[token * top_k + k]
            if expert >= 0:
                job.tokens[job.cursors[expert]], job.weights[job.cursors[expert]] = token, weights[token, k]
                job.cursors[expert] += 1
    return groups


@inner
def _is_crowded(job: Job) -> bool:
    """Whether most choices are in large groups. A few such groups do not repay the coarser sharing that tiles need."""
    balance = 0
    for group in range(job.facts[0].groups):
        count = job.starts[group + 1] - job.starts[group]
        balance += count if count >= amx.CROWD else -count
    return balance > 0


@inner
def work(job: Job, thread: int, out: np.ndarray) -> None:
    """Returns when nothing is left to claim. The job is done when every thread that entered has returned."""
    _pack(job)
    _expand(job, thread)
    _contract(job, thread, out)


@inner
def _claim(job: Job, word: int, total: int, least: int) -> tuple[int, int]:
    """A range of units, empty when none is left. Long ranges come first, and short ones even out the finish."""
    left, threads = total - load(job.progress, word), job.facts[0].threads
    if left <= 0:
        return total, total
    size = max(least, left // (2 * threads - 1))
    start: int = fetch_add(job.progress, word, size)
    return min(start, total), min(start + size, total)


@inner
def _locate(job: Job, group: int, matrix: int, row: int) -> tuple[int, int]:
    """The addresses of a row's codes and scales."""
    facts = job.facts[0]
    start, size = facts.base + job.experts[group] * facts.pitch, facts.hidden * facts.width
    before = matrix * size + row * (facts.width if matrix == _DOWN else facts.hidden)
    return start + before // 2, start + 3 * size // 2 + before // BLOCK


@inner
def _multiply(routine: int, rows: int, matrices: tuple, inputs: tuple, outputs: tuple, count: int) -> None:
    """Inputs and outputs are each the address of some rows, and that of an int32 list of which to use."""
    for first in range(0, count, MAX_TOKENS):
        lists = (inputs[0], inputs[1] + 4 * first, outputs[0], outputs[1] + 4 * first)
        call(routine, (*matrices, rows, *lists, min(count - first, MAX_TOKENS)))


@inner
def _pack(job: Job) -> None:
    facts = job.facts[0]
    while True:
        start, end = _claim(job, _NEXT_PACK, facts.active, 1)
        if start == end:
            return
        for token in job.active[start:end]:
            call(facts.pack, (facts.x + 4 * token * facts.hidden, address_of(job.x, token * facts.x_pitch)))
        fetch_add(job.progress, _PACKED, end - start)


@inner
def _expand(job: Job, thread: int) -> None:
    facts = job.facts[0]
    blocks = facts.width // BLOCK
    total = facts.groups * blocks
    gates, ups = address_of(job.sums[thread, _GATE], 0), address_of(job.sums[thread, _UP], 0)
    identity = address_of(job.identity, 0)
    unit, end = _claim(job, _NEXT_EXPAND, total, 1)
    while unit < end:
        group, block = divmod(unit, blocks)
        first, count = job.starts[group], np.int64(job.starts[group + 1] - job.starts[group])
        gate, up = _locate(job, group, _GATE, block * BLOCK), _locate(job, group, _UP, block * BLOCK)
        inputs = address_of(job.x, 0), address_of(job.tokens, first)
        await_value(job.progress, _PACKED, facts.active, gate[0], BLOCK * facts.hidden // 2)
        if count >= facts.crowd:
            run = min(end - unit, blocks - block)
            _expand_on_tiles(job, thread, group, block, run)
            unit, end = (unit + run, end) if unit + run < end else _claim(job, _NEXT_EXPAND, total, 1)
            continue
        _multiply(facts.expand, BLOCK, (*gate, *up), inputs, (gates, identity), count)
        # The next unit is claimed before this one ends, so that its first rows can be prefetched.
        unit, end = (unit + 1, end) if unit + 1 < end else _claim(job, _NEXT_EXPAND, total, 1)
        following = _locate(job, unit // blocks, _GATE, unit % blocks * BLOCK) if unit < end else up
        _multiply(facts.expand, BLOCK, (*up, *following), inputs, (ups, identity), count)
        packed = address_of(job.h, first * facts.h_pitch + block * facts.block_bytes)
        call(facts.activate, (gates, ups, address_of(job.weights, first), packed, count))
        fetch_add(job.progress, _EXPANDED + group, 1)


@inner
def _expand_on_tiles(job: Job, thread: int, group: int, start: int, blocks: int) -> None:
    facts, panel, identity = job.facts[0], address_of(job.panels[thread], 0), address_of(job.identity, 0)
    gates, ups = address_of(job.sums[thread, _GATE], 0), address_of(job.sums[thread, _UP], 0)
    for first in range(job.starts[group], job.starts[group + 1], amx.PANEL_TOKENS):
        count = min(job.starts[group + 1] - first, amx.PANEL_TOKENS)
        call(facts.gather_x, (address_of(job.x, 0), address_of(job.tokens, first), count, panel))
        for block in range(start, start + blocks):
            gate, up = _locate(job, group, _GATE, block * BLOCK), _locate(job, group, _UP, block * BLOCK)
            following = _locate(job, group, _GATE, (block + 1) * BLOCK)
            call(facts.expand_tiles, (*gate, *up, BLOCK, panel, gates, identity, count))
            call(facts.expand_tiles, (*up, *following, BLOCK, panel, ups, identity, count))
            packed = address_of(job.h, first * facts.h_pitch + block * facts.block_bytes)
            call(facts.activate, (gates, ups, address_of(job.weights, first), packed, count))
    fetch_add(job.progress, _EXPANDED + group, blocks)


@inner
def _contract_on_tiles(job: Job, thread: int, group: int, rows: int, matrices: tuple, outputs: int) -> None:
    facts, panel = job.facts[0], address_of(job.panels[thread], 0)
    for first in range(job.starts[group], job.starts[group + 1], amx.PANEL_TOKENS):
        count = min(job.starts[group + 1] - first, amx.PANEL_TOKENS)
        call(facts.gather_h, (address_of(job.h, 0), address_of(job.identity, first), count, panel))
        call(facts.contract_tiles, (*matrices, rows, panel, outputs, address_of(job.tokens, first), count))


@inner
def _contract(job: Job, thread: int, out: np.ndarray) -> None:
    facts = job.facts[0]
    total, unit_bytes = facts.hidden // ROW_UNIT, ROW_UNIT * facts.width // 2
    least = max(1, min(_LEAST_CLAIM_BYTES // unit_bytes, total // facts.threads))
    if facts.crowd != _NEVER:  # every claim gathers every panel, so each thread makes only one
        least = -(-total // facts.threads)
    start, end = _claim(job, _NEXT_CONTRACT, total, least)
    while start < end:
        row, rows = start * ROW_UNIT, (end - start) * ROW_UNIT
        for token in range(facts.tokens):
            out[token, row : row + rows] = 0
        if facts.groups == 0:
            start, end = _claim(job, _NEXT_CONTRACT, total, total)
        for group in range(facts.groups):
            first, count = job.starts[group], np.int64(job.starts[group + 1] - job.starts[group])
            down = _locate(job, group, _DOWN, row)
            idle_bytes = min(rows * facts.width // 2, _IDLE_PREFETCH_BYTES)
            await_value(job.progress, _EXPANDED + group, facts.width // BLOCK, down[0], idle_bytes)
            if group + 1 < facts.groups:
                following = _locate(job, group + 1, _DOWN, row)
            else:
                start, end = _claim(job, _NEXT_CONTRACT, total, least)
                following = _locate(job, 0, _DOWN, start * ROW_UNIT) if start < end else down
            if count >= facts.crowd:
                _contract_on_tiles(job, thread, group, rows, (*down, *following), address_of(out, row))
            else:
                inputs = address_of(job.h, 0), address_of(job.identity, first)
                outputs = address_of(out, row), address_of(job.tokens, first)
                _multiply(facts.contract, rows, (*down, *following), inputs, outputs, count)

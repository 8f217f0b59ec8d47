"""One batch of tokens through one slice of the experts, shared among any number of threads.

The choices are sorted into a group for each expert, so that an expert is read once. Threads then claim work in three
stages: pack the tokens; expand (gate, up and SwiGLU) 32 rows of one expert at a time; contract (down) a range of
output columns over all experts. There is no barrier: a thread waits only for the data that it needs next. Each output
has one writer, who adds experts in the order of their ranks, so the result depends neither on who did what, nor on
where an expert lies.

Experts that were guessed are expanded first, each thread taking the rows that it has in its cache (`warming.py`).
"""

from typing import Any

import numpy as np

from cpu_experts.compiling.intrinsics import address_of, await_value, call, fetch_add, load, store
from cpu_experts.compiling.native import inner
from cpu_experts.formats.format import SUB_BLOCK
from cpu_experts.kernels import amx
from cpu_experts.kernels.job import (
    DOWN,
    EXPANDED,
    GATE,
    MOST_GUESSES,
    NEXT_CONTRACT,
    NEXT_EXPAND,
    NEXT_PACK,
    PACKED,
    UP,
    WORD_PITCH,
    PoolJob,
)
from cpu_experts.kernels.products import MAX_TOKENS, ROW_UNIT
from cpu_experts.kernels.warming import share_of

_LEAST_CLAIM_BYTES = 8192  # of one expert; shorter runs read slowly
_IDLE_PREFETCH_BYTES = 128 << 10
_NEVER = 1 << 62  # as the size from which a group goes to AMX's tiles


@inner
def plan(job: PoolJob, x: np.ndarray, experts: np.ndarray, weights: np.ndarray) -> bool:
    """Set the job up while no thread is in `work`. False if experts are out of range, or of several size classes."""
    batch = job.batch[0]
    tokens, top_k = experts.shape
    lowest, highest = len(job.cursors), -1
    active = 0
    for token in range(tokens):
        any_chosen = False
        for k in range(top_k):
            expert = job.chosen[token * top_k + k] = experts[token, k]
            if not -1 <= expert < len(job.cursors):
                return False
            if expert >= 0:
                lowest, highest = min(lowest, expert), max(highest, expert)
                any_chosen = True
        if any_chosen:
            job.active[active] = token
            active += 1
    size_class = 0
    while highest >= job.classes[size_class].end:
        size_class += 1
    if lowest < job.classes[size_class].first:
        return False
    batch.x = address_of(x, 0)
    batch.tokens = tokens
    batch.active = active
    batch.size_class = size_class
    batch.groups = _sort_choices(job, weights)
    gate, up, down = _matrices(job)
    batch.large_group = max(gate.large_group, up.large_group, down.large_group)
    if not (job.sizes[0].has_tiles and _is_mostly_large_groups(job)):
        batch.large_group = _NEVER
    for word in range(0, EXPANDED, WORD_PITCH):
        job.progress[word] = 0
    for group in range(batch.groups):
        job.progress[EXPANDED + group] = 0
    _put_guessed_first(job)
    return True


@inner
def _put_guessed_first(job: PoolJob) -> None:
    """By the guesses that the leader last saw. Their units are shared out beforehand, so claims begin behind them."""
    batch = job.batch[0]
    batch.guessed = 0
    for group in range(batch.groups):
        job.order[group] = group
        is_guessed = False
        for guess in job.warming[0, :MOST_GUESSES]:
            is_guessed |= job.experts[group] == guess
        if is_guessed and batch.large_group == _NEVER:  # tiles need runs of one group's blocks
            job.order[group] = job.order[batch.guessed]
            job.order[batch.guessed] = group
            batch.guessed += 1
    if batch.guessed:
        job.progress[NEXT_EXPAND] = batch.guessed * (job.sizes[0].width // SUB_BLOCK)
        for thread in range(job.sizes[0].threads):
            job.shares_taken[thread] = 0


@inner
def _sort_choices(job: PoolJob, weights: np.ndarray) -> int:
    """A counting sort. Returns the number of groups."""
    tokens, top_k = weights.shape
    size_class = job.classes[job.batch[0].size_class]
    for expert in job.chosen[: tokens * top_k]:
        if expert >= 0:
            job.cursors[expert] = 0
    groups = 0
    for expert in job.chosen[: tokens * top_k]:
        if expert >= 0:
            if job.cursors[expert] == 0:
                _insert_by_rank(job, groups, expert)
                groups += 1
            job.cursors[expert] += 1
    for group in range(groups):
        expert = job.experts[group]
        job.slices[group] = size_class.base + (expert - size_class.first) * size_class.pitch
        job.starts[group + 1] = job.starts[group] + job.cursors[expert]
        job.cursors[expert] = job.starts[group]
    for token in range(tokens):
        for k in range(top_k):
            expert = job.chosen[token * top_k + k]
            if expert >= 0:
                job.tokens[job.cursors[expert]] = token
                job.weights[job.cursors[expert]] = weights[token, k]
                job.cursors[expert] += 1
    return groups


@inner
def _insert_by_rank(job: PoolJob, groups: int, expert: int) -> None:
    """Among the experts of the `groups` found so far."""
    group = groups
    while group and job.ranks[job.experts[group - 1]] > job.ranks[expert]:
        job.experts[group] = job.experts[group - 1]
        group -= 1
    job.experts[group] = expert


@inner
def _is_mostly_large_groups(job: PoolJob) -> bool:
    """Whether most choices are in large groups. A few such groups do not repay the coarser sharing that tiles need."""
    balance = 0
    for group in range(job.batch[0].groups):
        count = job.starts[group + 1] - job.starts[group]
        balance += count if count >= job.batch[0].large_group else -count
    return balance > 0


@inner
def work(job: PoolJob, thread: int, out: np.ndarray) -> None:
    """Returns when nothing is left to claim. The job is done when every thread that entered has returned."""
    _pack(job)
    _expand(job, thread)
    _contract(job, thread, out)


@inner
def _claim(job: PoolJob, word: int, total: int, least: int) -> tuple[int, int]:
    """A range of units, empty when none is left. Long ranges come first, and short ones even out the finish."""
    left = total - load(job.progress, word)
    if left <= 0:
        return total, total
    size = max(least, left // (2 * job.sizes[0].threads - 1))
    start: int = fetch_add(job.progress, word, size)
    return min(start, total), min(start + size, total)


@inner
def _claim_to_expand(job: PoolJob, thread: int, total: int) -> tuple[int, int]:
    """The thread's own share of the guessed groups, then the other groups, then the shares of threads that are late."""
    if job.batch[0].guessed == 0:
        return _claim(job, NEXT_EXPAND, total, 1)
    start, end = _claim_share(job, thread)
    if start == end:
        start, end = _claim(job, NEXT_EXPAND, total, 1)
    for owner in range(job.sizes[0].threads):
        if start < end:
            break
        start, end = _claim_share(job, owner)
    return start, end


@inner
def _claim_share(job: PoolJob, owner: int) -> tuple[int, int]:
    if load(job.shares_taken, owner) or store(job.shares_taken, owner, 1):
        return 0, 0
    start, end = share_of(job, owner)
    return start * job.batch[0].guessed, end * job.batch[0].guessed


@inner
def _group_and_block(job: PoolJob, unit: int, blocks: int) -> tuple[int, int]:
    """The guessed groups take turns, so that a thread's share of them all is one range of units."""
    if unit < job.batch[0].guessed * blocks:
        block, rank = divmod(unit, job.batch[0].guessed)
    else:
        rank, block = divmod(unit, blocks)
    return job.order[rank], block


@inner
def _matrices(job: PoolJob) -> tuple[Any, Any, Any]:
    """The records of gate, up and down in the batch's size class."""
    size_class = job.batch[0].size_class
    return job.matrices[size_class, GATE], job.matrices[size_class, UP], job.matrices[size_class, DOWN]


@inner
def _locate(job: PoolJob, group: int, matrix: Any, row: int) -> tuple[int, int]:
    """A row as the products take it: the address of its matrix, and its number."""
    return job.slices[group] + matrix.start, row


@inner
def _multiply(matrix: Any, rows: int, weights: tuple, inputs: tuple, outputs: tuple, count: int) -> None:
    """Inputs and outputs are each the address of some rows, and that of an int32 list of which to use."""
    for first in range(0, count, MAX_TOKENS):
        lists = (inputs[0], inputs[1] + 4 * first, outputs[0], outputs[1] + 4 * first)
        call(matrix.multiply, (*weights, rows, *lists, min(count - first, MAX_TOKENS)))


@inner
def _pack(job: PoolJob) -> None:
    sizes = job.sizes[0]
    gate, up, _ = _matrices(job)
    while True:
        start, end = _claim(job, NEXT_PACK, job.batch[0].active, 1)
        if start == end:
            return
        for token in job.active[start:end]:
            floats = job.batch[0].x + 4 * token * sizes.hidden
            call(gate.pack, (floats, address_of(job.x[gate.form], token * sizes.x_pitch)))
            if up.form != gate.form:
                call(up.pack, (floats, address_of(job.x[up.form], token * sizes.x_pitch)))
        fetch_add(job.progress, PACKED, end - start)


@inner
def _expand(job: PoolJob, thread: int) -> None:
    batch = job.batch[0]
    gate, up, _ = _matrices(job)
    blocks = job.sizes[0].width // SUB_BLOCK
    total = batch.groups * blocks
    gates = address_of(job.sums[thread, GATE], 0), address_of(job.identity, 0)
    ups = address_of(job.sums[thread, UP], 0), address_of(job.identity, 0)
    unit, end = _claim_to_expand(job, thread, total)
    while unit < end:
        group, block = _group_and_block(job, unit, blocks)
        first = np.int64(job.starts[group])
        count = job.starts[group + 1] - first
        row = block * SUB_BLOCK
        gate_rows = _locate(job, group, gate, row)
        up_rows = _locate(job, group, up, row)
        await_value(job.progress, PACKED, batch.active, gate_rows[0] + row * gate.pitch, SUB_BLOCK * gate.pitch)
        if count >= batch.large_group:
            run = min(end - unit, blocks - block)
            _expand_on_tiles(job, thread, group, block, run)
            unit, end = (unit + run, end) if unit + run < end else _claim_to_expand(job, thread, total)
            continue
        tokens = address_of(job.tokens, first)
        _multiply(gate, SUB_BLOCK, (*gate_rows, *up_rows), (address_of(job.x[gate.form], 0), tokens), gates, count)
        # The next unit is claimed before this one ends, so that its first rows can be prefetched.
        unit, end = (unit + 1, end) if unit + 1 < end else _claim_to_expand(job, thread, total)
        next_group, next_block = _group_and_block(job, unit, blocks) if unit < end else (group, block)
        following = _locate(job, next_group, gate, next_block * SUB_BLOCK)
        _multiply(up, SUB_BLOCK, (*up_rows, *following), (address_of(job.x[up.form], 0), tokens), ups, count)
        _activate(job, thread, block, first, count)
        fetch_add(job.progress, EXPANDED + group, 1)


@inner
def _expand_on_tiles(job: PoolJob, thread: int, group: int, start: int, blocks: int) -> None:
    gate, up, _ = _matrices(job)
    gate_panel = address_of(job.panels[thread, gate.form], 0)
    up_panel = address_of(job.panels[thread, up.form], 0)
    gates = address_of(job.sums[thread, GATE], 0), address_of(job.identity, 0)
    ups = address_of(job.sums[thread, UP], 0), address_of(job.identity, 0)
    for first in range(np.int64(job.starts[group]), job.starts[group + 1], amx.PANEL_TOKENS):
        count = min(job.starts[group + 1] - first, amx.PANEL_TOKENS)
        tokens = address_of(job.tokens, first)
        call(gate.gather, (address_of(job.x[gate.form], 0), tokens, count, gate_panel))
        if up.form != gate.form:
            call(up.gather, (address_of(job.x[up.form], 0), tokens, count, up_panel))
        for block in range(start, start + blocks):
            gate_rows = _locate(job, group, gate, block * SUB_BLOCK)
            up_rows = _locate(job, group, up, block * SUB_BLOCK)
            following = _locate(job, group, gate, (block + 1) * SUB_BLOCK)
            call(gate.multiply_tiles, (*gate_rows, *up_rows, SUB_BLOCK, gate_panel, *gates, count))
            call(up.multiply_tiles, (*up_rows, *following, SUB_BLOCK, up_panel, *ups, count))
            _activate(job, thread, block, first, count)
    fetch_add(job.progress, EXPANDED + group, blocks)


@inner
def _activate(job: PoolJob, thread: int, block: int, first: int, count: int) -> None:
    """From the thread's sums, one block of `h` for `count` sorted choices."""
    _, _, down = _matrices(job)
    sums = address_of(job.sums[thread, GATE], 0), address_of(job.sums[thread, UP], 0)
    packed = address_of(job.h, first * job.sizes[0].h_pitch + block * job.sizes[0].block_bytes)
    call(down.activate, (*sums, address_of(job.weights, first), packed, count))


@inner
def _contract(job: PoolJob, thread: int, out: np.ndarray) -> None:
    sizes = job.sizes[0]
    batch = job.batch[0]
    _, _, down = _matrices(job)
    total = sizes.hidden // ROW_UNIT
    least = max(1, min(_LEAST_CLAIM_BYTES // (ROW_UNIT * down.pitch), total // sizes.threads))
    if batch.large_group != _NEVER:  # every claim gathers every panel, so each thread makes only one
        least = -(-total // sizes.threads)
    start, end = _claim(job, NEXT_CONTRACT, total, least)
    while start < end:
        row = start * ROW_UNIT
        rows = (end - start) * ROW_UNIT
        for token in range(batch.tokens):
            out[token, row : row + rows] = 0
        if batch.groups == 0:
            start, end = _claim(job, NEXT_CONTRACT, total, total)
        for group in range(batch.groups):
            first = np.int64(job.starts[group])
            count = job.starts[group + 1] - first
            own = _locate(job, group, down, row)
            idle_bytes = min(rows * down.pitch, _IDLE_PREFETCH_BYTES)
            await_value(job.progress, EXPANDED + group, sizes.width // SUB_BLOCK, own[0] + row * down.pitch, idle_bytes)
            if group + 1 < batch.groups:
                following = _locate(job, group + 1, down, row)
            else:
                start, end = _claim(job, NEXT_CONTRACT, total, least)
                following = _locate(job, 0, down, start * ROW_UNIT) if start < end else own
            if count >= batch.large_group:
                _contract_on_tiles(job, thread, group, rows, (*own, *following), address_of(out, row))
            else:
                inputs = address_of(job.h, 0), address_of(job.identity, first)
                outputs = address_of(out, row), address_of(job.tokens, first)
                _multiply(down, rows, (*own, *following), inputs, outputs, count)


@inner
def _contract_on_tiles(job: PoolJob, thread: int, group: int, rows: int, weights: tuple, outputs: int) -> None:
    _, _, down = _matrices(job)
    panel = address_of(job.panels[thread], 0)
    for first in range(job.starts[group], job.starts[group + 1], amx.PANEL_TOKENS):
        count = min(job.starts[group + 1] - first, amx.PANEL_TOKENS)
        call(down.gather, (address_of(job.h, 0), address_of(job.identity, first), count, panel))
        call(down.multiply_tiles, (*weights, rows, panel, outputs, address_of(job.tokens, first), count))

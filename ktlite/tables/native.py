"""Reading many small rows at once, in compiled code that holds no GIL.

Files are read with Linux's `io_submit`, which keeps a deep queue from one thread and, unlike io_uring, is allowed in
Docker's default profile. All compiled code is in this one file, since numba's cache would miss a change in another.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import types

from cpu_experts.compiling.intrinsics import address_of, emitted, fetch_add, load, sleep_while, spin, store, wake_all
from cpu_experts.compiling.native import entry, inner
from cpu_experts.compiling.simd import I8
from cpu_experts.linux import IS_X86

IO_SETUP, IO_DESTROY, _IO_SUBMIT, _IO_GETEVENTS = (206, 207, 209, 208) if IS_X86 else (0, 1, 2, 4)
PAGE = 4096  # direct reads are whole blocks, and no drive's are larger

# A table is two planes: its codes and its scales. A row's *record* is its part of both, end to end.
CODES, SCALES = range(2)
PLANE = np.dtype(
    [
        ("descriptor", np.int64),  # of its file, or -1 if it is in RAM
        ("start", np.int64),  # the offset in that file, or the address
        ("rows", np.int64),
        ("row_bytes", np.int64),
        ("place", np.int64),  # in a record
        ("may_have_holes", np.int64),  # its file has not matched a checksum
    ]
)
# A row's fault is 0, or twice one of these causes plus the plane. From ERRNO on, the rest of a cause is an errno.
CUT_SHORT, NOT_FINITE, HOLE, REFUSED, ERRNO = range(1, 6)
# The words of the doorbell thread's signals.
EXPECTED_TICKET, CLOSED = range(2)

_SHORTEST_HOLE = 2048  # several rows, which a hash has put side by side, are never all dead
# The words of Linux's `struct iocb` and `struct io_event`.
_TAG, _OPERATION, _BUFFER, _LENGTH, _OFFSET = 0, 2, 3, 4, 5
_RESULT = 2

_syscall = types.ExternalFunction("syscall", types.int64(*[types.int64] * 6))
_memcpy = types.ExternalFunction("memcpy", types.int64(*[types.int64] * 3))
_byte_at = emitted(lambda e, address: e.read(address, I8), types.uint8)

Bytes = tuple[int, int]  # the addresses at which they start and end


class Queue(NamedTuple):
    """One thread's reads. Each array has a row for each that may be in flight."""

    context: int
    requests: np.ndarray  # int64 [depth, 8]
    events: np.ndarray  # int64 [depth, 4]
    to_submit: np.ndarray  # int64: addresses of requests
    free: np.ndarray  # int64: a stack of numbers of requests
    serves: np.ndarray  # int64 [depth, 3]: a request's plane, and its range among the wanted rows
    buffers: np.ndarray  # uint8 [depth, whole pages]


class Mailbox(NamedTuple):
    """The host's side of `RowBell`."""

    request: np.ndarray
    rows: np.ndarray
    done: np.ndarray
    records: np.ndarray  # [tables, tokens × rows per token, bytes]
    faults: np.ndarray  # [tables, tokens × rows per token]
    held: np.ndarray  # like `faults`: the rows that `records` holds


@entry
def read_rows(queue: Queue, planes: np.ndarray, rows: np.ndarray, records: np.ndarray, faults: np.ndarray) -> None:
    """Fill each row's record and its fault. The record of -1 is zeros, and so is that of a row with a fault."""
    faults[:] = 0
    for number in range(len(planes)):
        if planes[number].descriptor < 0:
            _copy_from_ram(planes, number, rows, records, faults)
    _read_from_files(queue, planes, rows, records, faults)
    for index in range(len(rows)):
        if rows[index] >= 0:
            faults[index] = _judge(planes, records[index], faults[index])
        if rows[index] < 0 or faults[index]:
            records[index] = 0


@inner
def _copy_from_ram(planes: np.ndarray, number: int, rows: np.ndarray, records: np.ndarray, faults: np.ndarray) -> None:
    plane = planes[number]
    memory = plane.start, plane.start + plane.rows * plane.row_bytes
    for index in range(len(rows)):
        if rows[index] >= plane.rows:
            faults[index] = 2 * CUT_SHORT + number
        elif rows[index] >= 0:
            _keep(plane, memory, plane.start + rows[index] * plane.row_bytes, records[index], faults[index:])


@inner
def _read_from_files(
    queue: Queue, planes: np.ndarray, rows: np.ndarray, records: np.ndarray, faults: np.ndarray
) -> None:
    depth = len(queue.free)
    for slot in range(depth):
        queue.free[slot] = slot
    free = depth
    task = np.int64(0)  # counts through the rows, once for each plane
    while task < len(planes) * len(rows) or free < depth:
        prepared = np.int64(0)
        while task < len(planes) * len(rows) and free:
            number, index = divmod(task, len(rows))
            if planes[number].descriptor < 0 or rows[index] < 0:
                task += 1
                continue
            free -= 1
            task += _prepare(queue, queue.free[free], planes, number, rows, index)
            queue.to_submit[prepared] = address_of(queue.requests[queue.free[free]], 0)
            prepared += 1

        submitted = np.int64(0)
        while submitted < prepared:
            count = _syscall(
                _IO_SUBMIT, queue.context, prepared - submitted, address_of(queue.to_submit, submitted), 0, 0
            )
            if count <= 0:  # the first was refused, and the others not looked at
                slot = (queue.to_submit[submitted] - address_of(queue.requests, 0)) // queue.requests.strides[0]
                faults[queue.serves[slot, 1] : queue.serves[slot, 2]] = 2 * REFUSED + queue.serves[slot, 0]
                queue.free[free] = slot
                free += 1
            submitted += max(count, 1)

        if free < depth:
            count = _syscall(_IO_GETEVENTS, queue.context, 1, depth, address_of(queue.events, 0), 0)  # -1 on a signal
            for event in range(count):
                slot = queue.events[event, _TAG]
                _complete(queue, slot, queue.events[event, _RESULT], planes, rows, records, faults)
                queue.free[free] = slot
                free += 1


@inner
def _prepare(queue: Queue, slot: int, planes: np.ndarray, number: int, rows: np.ndarray, first: int) -> int:
    """A request for the pages of one row. Returns how many rows it serves, since the next ones may lie there too."""
    plane = planes[number]
    start = (plane.start + rows[first] * plane.row_bytes) // PAGE * PAGE
    end = (plane.start + (rows[first] + 1) * plane.row_bytes + PAGE - 1) // PAGE * PAGE
    stop = first + 1
    while stop < len(rows) and rows[stop] >= rows[first] and plane.start + (rows[stop] + 1) * plane.row_bytes <= end:
        stop += 1
    request = queue.requests[slot]
    request[_TAG] = slot
    request[_OPERATION] = plane.descriptor << 32  # beside the opcode, which is 0 for a read
    request[_BUFFER] = address_of(queue.buffers[slot], 0)
    request[_LENGTH] = end - start
    request[_OFFSET] = start
    queue.serves[slot, 0] = number
    queue.serves[slot, 1] = first
    queue.serves[slot, 2] = stop
    return stop - first


@inner
def _complete(
    queue: Queue, slot: int, result: int, planes: np.ndarray, rows: np.ndarray, records: np.ndarray, faults: np.ndarray
) -> None:
    """`result` is the number of bytes read, or minus an errno."""
    buffer = queue.requests[slot, _BUFFER]
    number = queue.serves[slot, 0]
    plane = planes[number]
    for index in range(queue.serves[slot, 1], queue.serves[slot, 2]):
        at = plane.start + rows[index] * plane.row_bytes - queue.requests[slot, _OFFSET]
        if result < 0:
            faults[index] = 2 * (ERRNO - result) + number
        elif at + plane.row_bytes > result or rows[index] >= plane.rows:
            faults[index] = 2 * CUT_SHORT + number
        else:
            _keep(plane, (buffer, buffer + result), buffer + at, records[index], faults[index:])


@inner
def _keep(plane: Any, data: Bytes, at: int, record: np.ndarray, fault: np.ndarray) -> None:
    """Copy a row's part of a plane from the address `at`, and note whether codes touch a long run of zeros."""
    _memcpy(address_of(record, plane.place), at, plane.row_bytes)
    is_suspect = plane.place == 0 and plane.may_have_holes and not fault[0]
    if is_suspect and (_lies_in_hole(data, at) or _lies_in_hole(data, at + plane.row_bytes - 1)):
        fault[0] = 2 * HOLE + CODES


@inner
def _lies_in_hole(data: Bytes, at: int) -> bool:
    if _byte_at((at,)):
        return False
    start = at
    end = at
    while start > data[0] and not _byte_at((start - 1,)) and end - start < _SHORTEST_HOLE:
        start -= 1
    while end < data[1] and not _byte_at((end,)) and end - start < _SHORTEST_HOLE:
        end += 1
    return end - start == _SHORTEST_HOLE


@inner
def _judge(planes: np.ndarray, record: np.ndarray, fault: int) -> int:
    """A row that is zero in both planes is taken as the model's own. No quantiser writes one without the other."""
    if fault and fault != 2 * HOLE + CODES:
        return fault
    largest_code = np.uint8(0)
    for byte in range(planes[CODES].row_bytes):
        largest_code = max(largest_code, np.uint8(record[byte] & 0x7F))
    largest_scale = np.uint8(0)
    for byte in range(planes[SCALES].row_bytes):
        largest_scale = max(largest_scale, record[planes[SCALES].place + byte])
    if largest_code == 0x7F:
        return 2 * NOT_FINITE + CODES
    if largest_scale == 0xFF:
        return 2 * NOT_FINITE + SCALES
    if largest_scale:
        return fault
    return 2 * HOLE + SCALES if largest_code and planes[SCALES].may_have_holes else 0


@entry
def answer_doorbell(signals: np.ndarray, queue: Queue, tables: np.ndarray, mailbox: Mailbox) -> None:
    """The doorbell thread's whole life. It spins only while a pass has been queued that has not rung yet."""
    answered = np.int32(0)
    spins = np.int64(0)
    while True:
        expected = load(signals, EXPECTED_TICKET)
        ticket = load(mailbox.request, 0)
        if load(signals, CLOSED):
            return
        if ticket != answered:
            tokens = min(load(mailbox.request, 1), len(mailbox.rows))
            for table in range(len(tables)):
                _answer(queue, tables[table], mailbox, table, tokens)
                store(mailbox.done, table, ticket)
            answered = ticket
        elif expected != answered:
            spins = spin(spins)
        else:
            sleep_while(signals, EXPECTED_TICKET, expected)


@inner
def _answer(queue: Queue, planes: np.ndarray, mailbox: Mailbox, table: int, tokens: int) -> None:
    """A step that is replayed finds its rows here, so it gets on however slow the disk is."""
    per_token = mailbox.rows.shape[2]
    held = mailbox.held[table, : tokens * per_token]
    is_held = True
    for index in range(len(held)):
        row = mailbox.rows[index // per_token, table, index % per_token]
        is_held = is_held and row == held[index] and not mailbox.faults[table, index]
        held[index] = row
    if not is_held:
        read_rows(queue, planes, held, mailbox.records[table], mailbox.faults[table, : len(held)])


@entry
def signal(signals: np.ndarray, more_tickets: int) -> None:
    fetch_add(signals, EXPECTED_TICKET, more_tickets)
    wake_all(signals, EXPECTED_TICKET)

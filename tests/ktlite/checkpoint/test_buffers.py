from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from ktlite.checkpoint.buffers import Buffers


@pytest.fixture(params=[False, True], ids=["small pages", "huge pages"])
def buffers(request):
    return Buffers(huge_pages=request.param)


def test_memory_that_was_dropped_is_used_again_as_far_as_it_reaches(buffers):
    buffers.take(8192)[:] = 7
    assert buffers.take(100).tolist() == [7] * 100
    assert buffers.take(8193).tolist() == [0] * 8193


@pytest.mark.parametrize(
    "keep",
    [
        lambda buffer: buffer,
        lambda buffer: buffer[16:].reshape(-1, 16).view("int8")[3],
        lambda buffer: buffer[16:].data,
        lambda buffer: torch.from_numpy(buffer[16:]).view(torch.int8)[5:],
    ],
    ids=["the array", "a view", "a memoryview", "a tensor"],
)
def test_whatever_still_refers_to_it_is_not_overwritten(buffers, keep):
    kept = keep(buffers.take(4096))
    buffers.take(4096)[:] = 7
    assert set(kept.tolist()) == {0}


def test_several_that_were_held_at_once_are_all_used_again(buffers):
    held = [buffers.take(size) for size in (300, 100, 200)]
    for buffer in held:
        buffer[:] = len(buffer) // 100
    del held, buffer
    again = [buffers.take(size) for size in (100, 200, 300)]
    assert [set(buffer.tolist()) for buffer in again] == [{1}, {2}, {3}]


def test_threads_never_get_the_same_memory(buffers):
    def fill_and_read(number):
        held = [buffers.take(1 << 18) for _ in range(3)]
        for buffer in held:
            buffer[:] = number
        return all((buffer == number).all() for buffer in held)

    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(fill_and_read, range(256)))

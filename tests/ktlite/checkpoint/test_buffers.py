import pytest
import torch

from ktlite.checkpoint.buffers import Buffers


def test_memory_that_was_dropped_is_used_again_as_far_as_it_reaches():
    buffers = Buffers()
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
def test_whatever_still_refers_to_it_is_not_overwritten(keep):
    buffers = Buffers()
    kept = keep(buffers.take(4096))
    buffers.take(4096)[:] = 7
    assert set(kept.tolist()) == {0}

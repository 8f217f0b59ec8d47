"""Time each matrix product at DeepSeek-V4-Flash's shapes, beside the card's copy bandwidth.

Calls run back to back inside a CUDA graph, over enough copies of their weights to defeat the L2 cache.
"""

import argparse
import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from gpu_attention.experts import ExpertSlots, grouped_experts, mix_experts, pair_blocks, sum_pairs
from gpu_attention.linear import Matrix, gated_linear, linear

HIDDEN, EXPERT_WIDTH, CHOICES, LIMIT = 4096, 2048, 6, 10.0
EXPERT_VALUES = 3 * HIDDEN * EXPERT_WIDTH
EXPERT_BYTES = EXPERT_VALUES // 32 * 17
COLD_BYTES = 300_000_000


class Dense(NamedTuple):
    rows: int
    width: int
    fp8: bool = True
    dtype: torch.dtype | None = None
    groups: int = 1
    gated: bool = False


DENSE = {
    "wq_a and wkv": Dense(1536, 4096),
    "wq_b": Dense(32768, 1024),
    "wq_b and the indexer's": Dense(40960, 1024),
    "wo_a": Dense(8192, 4096, groups=8),
    "wo_b": Dense(4096, 8192),
    "shared gate and up": Dense(4096, 4096, gated=True),
    "shared down": Dense(4096, 2048, dtype=torch.float32),
    "compressors, ratio 4": Dense(2624, 4096, False, torch.float32),
    "compressor, ratio 128": Dense(1024, 4096, False, torch.float32),
    "router": Dense(256, 4096, False, torch.float32),
    "head": Dense(129280, 4096, False, torch.float32),
}


class Case(NamedTuple):
    name: str
    calls: Sequence[Callable[[], object]]
    size: int  # the bytes that a call cannot avoid moving
    operations: int = 0


def random_bytes(low: int, high: int, *shape: int) -> torch.Tensor:
    return torch.randint(low, high, shape, dtype=torch.uint8, device="cuda")


def random_values(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(shape, dtype=dtype, device="cuda")


@cache
def matrices(shape: Dense) -> list[Matrix]:
    def matrix() -> Matrix:
        values = random_values(shape.rows, shape.width)
        if not shape.fp8:
            return Matrix(values)
        return Matrix(values.to(torch.float8_e4m3fn), random_bytes(120, 122, shape.rows // 128, shape.width // 128))

    first = matrix()
    return [first, *(matrix() for _ in range(COLD_BYTES // first.values.nbytes))]


@cache
def expert_slots(widths: tuple[int, ...]) -> ExpertSlots:
    memory = random_bytes(0, 256, 192, EXPERT_BYTES)
    for part in memory.split([EXPERT_BYTES * width // EXPERT_WIDTH for width in widths], 1):
        part[:, part.shape[1] // 17 * 16 :] = 120
    return ExpertSlots(memory, HIDDEN, widths, LIMIT)


def copy_case() -> Case:
    """By an elementwise kernel, because a graph's own copies are slower."""
    source, target = random_values(2, COLD_BYTES // 4, dtype=torch.float32)
    return Case("copy, read and write", [partial(torch.neg, source, out=target)] * 4, 2 * COLD_BYTES)


def dense_case(name: str, count: int) -> Case:
    shape = DENSE[name]
    x, copies = random_values(count, shape.groups * shape.width), matrices(shape)
    call = (
        partial(gated_linear, limit=LIMIT) if shape.gated else partial(linear, dtype=shape.dtype, groups=shape.groups)
    )
    calls = [partial(call, x, matrix) for matrix in copies * -(-16 // len(copies))]
    title = f"{name} [{shape.rows}, {shape.width}], {count} tokens"
    return Case(title, calls, copies[0].values.nbytes, 2 * count * shape.rows * shape.width)


def mix_case(count: int, distinct: int, widths: tuple[int, ...] = (EXPERT_WIDTH,)) -> Case:
    """A single token skips the rest of its places, and several tokens share the distinct experts."""
    slots, x = expert_slots(widths), random_values(count, HIDDEN)
    weights, out = random_values(count, CHOICES, dtype=torch.float32), torch.zeros_like(x, dtype=torch.float32)
    choices = torch.arange(count * CHOICES, dtype=torch.int32, device="cuda").view(count, CHOICES)
    calls = []
    for turn in range(16):
        places = (turn * distinct + choices % max(distinct, CHOICES)) % len(slots.memory)
        calls.append(
            partial(mix_experts, x, places.masked_fill(choices % CHOICES >= distinct, -1), weights, slots, out)
        )
    return Case(f"mix_experts, {count} tokens, {distinct} experts {widths}", calls, distinct * EXPERT_BYTES)


def grouped_case(experts: int, each: int, widths: tuple[int, ...] = (EXPERT_WIDTH,)) -> Case:
    slots, count = expert_slots(widths), experts * each
    x, out = random_values(count, HIDDEN), random_values(count * CHOICES, HIDDEN)
    weights = random_values(count, CHOICES, dtype=torch.float32)
    pairs = torch.randperm(count * CHOICES, dtype=torch.int32, device="cuda")
    calls = []
    for turn in range(3):
        blocks = pair_blocks((turn * experts + np.arange(experts)) % len(slots.memory), np.full(experts, each))
        calls.append(partial(grouped_experts, x, pairs, torch.from_numpy(blocks).cuda(), weights, slots, out))
    title = f"grouped_experts, {experts} experts {widths} of {each} pairs"
    return Case(title, calls, experts * EXPERT_BYTES, 2 * count * EXPERT_VALUES)


def sum_case(count: int) -> Case:
    rows, out = random_values(count * CHOICES, HIDDEN), random_values(count, HIDDEN, dtype=torch.float32)
    written = torch.ones(count, CHOICES, dtype=torch.int32, device="cuda")
    return Case(
        f"sum_pairs, {count} tokens", [partial(sum_pairs, rows, written, out)] * 4, rows.nbytes + 2 * out.nbytes
    )


def cases(counts: Sequence[int]) -> Iterator[Case]:
    yield copy_case()
    for count in counts:
        yield from (dense_case(name, count) for name in DENSE if name != "head" or count <= 16)
    for count, distinct in (1, 6), (1, 3), (1, 0), (2, 12), (8, 40), (8, 0), (16, 72):
        yield mix_case(count, distinct)
    for experts, each in (16, 2), (16, 20), (16, 48), (16, 800), (192, 12):
        yield grouped_case(experts, each)
    sliced = (EXPERT_WIDTH // 4,) * 4
    yield from (mix_case(1, 6, sliced), mix_case(8, 40, sliced), grouped_case(16, 800, sliced), sum_case(8192))


def microseconds(calls: Sequence[Callable[[], object]]) -> float:
    calls[0]()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        graph.capture_begin()
        for call in calls:
            call()
        graph.capture_end()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(7)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    times = [start.elapsed_time(end) for start, end in pairwise(events)]
    return 1000 * statistics.median(times) / len(calls)


def report(case: Case) -> str:
    took = microseconds(case.calls)
    return (
        f"{case.name:72} {took:8.1f} us {case.size / took / 1e3:6.0f} GB/s {case.operations / took / 1e6:5.0f} TFLOP/s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 8, 16, 128, 512, 2048], help="for dense products")
    counts = parser.parse_args().tokens
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA device")
    print(torch.cuda.get_device_name())
    for case in cases(counts):
        print(report(case), flush=True)


if __name__ == "__main__":
    main()

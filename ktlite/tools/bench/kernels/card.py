"""Timing on the GPU, against its memory's and its link's speed."""

import statistics
from collections.abc import Callable, Iterator
from functools import partial

import torch

from gpu_attention.experts.transfer import fetch_experts
from ktlite.errors import KtliteError
from ktlite.tools.bench.kernels.cases import COLD_BYTES, FLASH, Cases, Work, row

_REPLAYS = 5
_FETCHED = 4  # experts at once


def time_cases(device: torch.device, title: str, limit: Callable[[], Work], cases: Cases) -> Iterator[str]:
    if not cases:
        return
    seconds, work = _measure(device, limit)
    rate = work.size / seconds
    yield f"{title}: {rate / 1e9:.1f} GB/s"
    for name, case in cases.items():
        seconds, work = _measure(device, case)
        yield row(name, seconds, work.size, rate, work.operations)


def copy() -> Work:
    """By an elementwise kernel, because a graph's own copies are slower."""
    source, target = torch.randn(2, COLD_BYTES // 4)
    return Work([partial(torch.neg, source, out=target)] * 4, 2 * COLD_BYTES)


def upload() -> Work:
    store, slots = _store_and_slots()
    return Work([partial(slots.view(-1).copy_, store, non_blocking=True)], store.nbytes)


def fetch() -> Work:
    store, slots = _store_and_slots()
    regions = torch.tensor([[0, FLASH.mean_bytes]])
    orders = torch.tensor([_FETCHED, *range(_FETCHED)], dtype=torch.int32)
    return Work([partial(fetch_experts, store, regions, orders, slots)], store.nbytes)


def _store_and_slots() -> tuple[torch.Tensor, torch.Tensor]:
    slots = torch.empty(_FETCHED, FLASH.mean_bytes, dtype=torch.uint8)
    return torch.ones(slots.numel(), dtype=torch.uint8, device="cpu", pin_memory=slots.is_cuda), slots


def _measure(device: torch.device, case: Callable[[], Work]) -> tuple[float, Work]:
    """The seconds of one call. They run back to back in a CUDA graph, as in decode, and begin with L2 cold."""
    try:
        with device:
            work = case()
            filler = torch.zeros(COLD_BYTES // 4)
        work.calls[0]()  # compiles
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin()
            for call in work.calls:
                call()
            graph.capture_end()
    except torch.OutOfMemoryError:
        raise KtliteError("The GPU is out of memory. Stop what else uses it, or lower --tokens or --context.") from None
    spans = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(_REPLAYS)]
    for start, end in spans:
        filler.sum()  # a write would leave lines for the timed kernels to write back
        start.record()
        graph.replay()
        end.record()
    torch.cuda.synchronize()
    milliseconds = statistics.median(start.elapsed_time(end) for start, end in spans)
    return milliseconds / 1000 / len(work.calls), work._replace(calls=())

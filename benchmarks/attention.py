"""Time the attention kernels at DeepSeek-V4-Flash's shapes, and paged attention at Granite's. Needs a GPU.

    python benchmarks/attention.py

Each operation runs inside a CUDA graph, once for each of many layers, so that little of its data is still in L2.
"""

import argparse
from collections.abc import Callable
from functools import partial

import torch
import triton
from torch import Tensor

from gpu_attention.cache_rows import key_row, store_keys, store_vectors, vector_row
from gpu_attention.compressor import Compressor, compress, window_rows
from gpu_attention.hyper_connection import HyperConnection, Streams, hyper_connect
from gpu_attention.indexer import select_entries
from gpu_attention.norm import add_rms_norm, rms_norm
from gpu_attention.paged_attention import paged_attention
from gpu_attention.rings import remember
from gpu_attention.sparse_attention import Memory, sparse_attention
from gpu_attention.tokens import FEW_TOKENS, PAGE_TOKENS, Tokens

Operations = dict[str, Callable[[], object]]

CONTEXT_LIMIT = 2**20
GRANITE_CONTEXT_LIMIT = 2**17
CASES = [(1, 512), (1, 2**15), (1, 2**20), (8, 512), (8, 2**15), (8, 2**20), (2048, 2**15)]
HIDDEN, HEADS, WIDTH, KEY_WIDTH, ROTARY, WINDOW, CHOSEN = 4096, 64, 512, 128, 64, 128, 512
EPS = 1e-6


class Layer:
    """Random inputs for `count` tokens that end a context: each in a sequence of its own, unless they are many."""

    def __init__(self, count: int, context: int, dtype: torch.dtype = torch.bfloat16, device: str = "cuda") -> None:
        self.count, self.context, self.dtype, self.device = count, context, dtype, device
        self.packed, self.lanes = dtype != torch.float32, count if count <= FEW_TOKENS else 1
        self.frequencies = 10000 ** -torch.linspace(0, 1, ROTARY // 2, device=device)
        self.tokens = self._tokens(CONTEXT_LIMIT)

    def operations(self) -> Operations:
        return self._streams() | self._stores() | self._attention() | self._granite()

    def _streams(self) -> Operations:
        weights = HyperConnection(
            self._floats(24, 4 * HIDDEN) / 128, self._floats(24), self._floats(3), self._floats(HIDDEN), EPS, EPS, 20
        )
        streams = Streams(self._activations(4, HIDDEN), self._floats(self.count, 20))
        return {
            "rms_norm": partial(rms_norm, self._activations(1024), self._floats(1024), EPS),
            "hyper_connect": partial(hyper_connect, streams, self._activations(HIDDEN), weights),
        }

    def _stores(self) -> Operations:
        rows = self._vectors(self.count)
        x, pending = self._activations(WIDTH), self._floats(self.count, 4 * (WIDTH + KEY_WIDTH))
        return {
            "window_rows": partial(window_rows, x, self._floats(WIDTH), EPS, self.frequencies, self.tokens, rows.dtype),
            "remember window": partial(remember, self._vectors(self.lanes, 140), rows, self.tokens),
            "remember pending": partial(remember, self._floats(self.lanes, 20, pending.shape[1]), pending, self.tokens),
            "compress 4": self._compress(4, makes_keys=False),
            "compress keys": self._compress(4, makes_keys=True),
            "compress 128": self._compress(128, makes_keys=False),
        }

    def _compress(self, ratio: int, makes_keys: bool) -> Callable[[], object]:
        width = KEY_WIDTH if makes_keys else WIDTH
        channels, length = (2 * width, 20) if ratio == 4 else (width, 140)
        weights = Compressor(self._floats(ratio, channels), self._floats(width), EPS, makes_keys)
        fresh, ring = self._floats(self.count, 2 * channels), self._floats(self.lanes, length, 2 * channels)
        dtype, row = key_row(width, self.packed) if makes_keys else vector_row(width, ROTARY, self.packed)
        pages = torch.empty(self._pages(), PAGE_TOKENS // ratio, row, dtype=dtype, device=self.device)
        return partial(compress, fresh, ring, weights, self.frequencies, self.tokens, pages)

    def _attention(self) -> Operations:
        keys = store_keys(self._floats(self._pages(), 32, KEY_WIDTH), key_row(KEY_WIDTH, self.packed)[0])
        queries, weights = self._activations(HEADS, KEY_WIDTH), self._floats(self.count, HEADS)
        visible = (self.context - self.count // self.lanes + 1) // 4
        selected = torch.full((self.count, CHOSEN), -1, dtype=torch.int32, device=self.device)
        selected[:, :visible] = self._floats(self.count, visible).argsort()[:, :CHOSEN].sort().values
        return {
            "select_entries": partial(select_entries, queries, weights, keys, self.frequencies, self.tokens, CHOSEN),
            "sparse_attention 0": self._attend(None, None),
            "sparse_attention 4": self._attend(self._vectors(self._pages(), 32), selected),
            "sparse_attention 128": self._attend(self._vectors(self._pages(), 1), None),
        }

    def _attend(self, entries: Tensor | None, selected: Tensor | None) -> Callable[[], object]:
        memory = Memory(WINDOW, self._vectors(self.count), self._vectors(self.lanes, 140), entries, selected)
        queries, sinks = self._activations(HEADS, WIDTH), self._floats(HEADS)
        return partial(sparse_attention, queries, memory, sinks, EPS, self.frequencies, self.tokens)

    def _granite(self) -> Operations:
        if self.context > GRANITE_CONTEXT_LIMIT:
            return {}
        pages = self._floats(self._pages(), PAGE_TOKENS, 1024).to(self.dtype)
        heads, tokens = self._activations(32, 64), self._tokens(GRANITE_CONTEXT_LIMIT)
        residual, update = self._floats(self.count, 1024), self._activations(1024)
        return {
            "add_rms_norm": partial(add_rms_norm, residual, update, 0.22, self._floats(1024), EPS, self.dtype),
            "paged_attention": partial(paged_attention, heads, pages, 1 / 64, self.frequencies, tokens),
        }

    def _tokens(self, limit: int) -> Tokens:
        """The sequences share their pages, each in an order of its own."""
        numbers = torch.arange(self.count, dtype=torch.int32, device=self.device)
        length = self.count // self.lanes
        ends = torch.full_like(numbers, self.context)
        table = self._floats(self.lanes, self._pages()).argsort().int()
        longest = limit if self.count <= FEW_TOKENS else self.context
        return Tokens(ends - length + numbers % length, ends - length, ends, numbers // length, table, longest)

    def _pages(self) -> int:
        return triton.cdiv(self.context, PAGE_TOKENS)

    def _vectors(self, *shape: int) -> Tensor:
        return store_vectors(self._floats(*shape, WIDTH), ROTARY, vector_row(WIDTH, ROTARY, self.packed)[0])

    def _activations(self, *shape: int) -> Tensor:
        return self._floats(self.count, *shape).to(self.dtype)

    def _floats(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device)


def microseconds(calls: list[Callable[[], object]]) -> float:
    """The mean time of a call. L2 is flushed before each replay of them all."""
    calls[0]()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    return 1000 * triton.testing.do_bench(graph.replay, warmup=1, rep=5, return_mode="median") / len(calls)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=20, help="copies of each decode operation's inputs")
    layers = parser.parse_args().layers
    table: dict[str, dict[tuple[int, int], float]] = {}
    for case in CASES:
        copies = [Layer(*case).operations() for _ in range(layers if case[0] <= FEW_TOKENS else 4)]
        for name in copies[0]:
            table.setdefault(name, {})[case] = microseconds([operations[name] for operations in copies])
    print(f"{torch.cuda.get_device_name()}: microseconds, by tokens @ context")
    print(" " * 22 + "".join(f"{f'{count} @ {context}':>14}" for count, context in CASES))
    for name, times in table.items():
        print(f"{name:22}" + "".join(f"{times[case]:14.1f}" if case in times else f"{'-':>14}" for case in CASES))


if __name__ == "__main__":
    main()

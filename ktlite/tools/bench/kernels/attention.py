"""The GPU's attention kernels and their helpers. Paged attention has Granite's shapes."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from gpu_attention.attention.cache_rows import key_row, store_keys, store_vectors, vector_row
from gpu_attention.attention.compressor import Compressor, compress, window_rows
from gpu_attention.attention.indexer import select_entries
from gpu_attention.attention.paged_attention import paged_attention
from gpu_attention.attention.rings import remember
from gpu_attention.attention.sparse_attention import Memory, sparse_attention
from gpu_attention.dense.hyper_connection import HyperConnection, Streams, hyper_connect
from gpu_attention.dense.norm import add_rms_norm, rms_norm
from gpu_attention.sizes import cdiv
from gpu_attention.tokens import FEW_TOKENS, PAGE_TOKENS, Tokens
from ktlite.tools.bench.kernels.cases import Cases, Work

Call = Callable[[], object]
Sized = tuple[Call, int]  # with the bytes that it cannot avoid moving; a page that sequences share counts once

CONTEXT_LIMIT = 2**20
GRANITE_CONTEXT_LIMIT = 2**17
HIDDEN = 4096
HEADS = 64
WIDTH = 512
KEY_WIDTH = 128
ROTARY = 64
WINDOW = 128
CHOSEN = 512
EPS = 1e-6


def attention_cases(counts: Sequence[int], contexts: Sequence[int], layer: "type[Layer]") -> Cases:
    cases: Cases = {}
    for count, context in itertools.product(counts, contexts):
        context = max(context, count)
        for name in layer(count, context, device="meta").builders():
            cases[f"{name}, {count} tokens at {context}"] = partial(_work, layer, name, count, context)
    return cases


def _work(layer: "type[Layer]", name: str, count: int, context: int) -> Work:
    build = layer(count, context, device=str(torch.get_default_device())).builders()[name]
    calls, sizes = zip(*(build() for _ in range(20 if count <= FEW_TOKENS else 4)), strict=True)
    return Work(calls, sizes[0])


class Layer:
    """Random inputs for `count` tokens that end a context: each in a sequence of its own, unless they are many."""

    def __init__(self, count: int, context: int, dtype: torch.dtype = torch.bfloat16, device: str = "cuda") -> None:
        self.count = count
        self.context = context
        self.dtype = dtype
        self.device = device
        self.packed = dtype != torch.float32
        self.lanes = count if count <= FEW_TOKENS else 1
        self.frequencies = 10000 ** -torch.linspace(0, 1, ROTARY // 2, device=device)
        self.tokens = self._tokens(CONTEXT_LIMIT)

    def operations(self) -> dict[str, Call]:
        return {name: build()[0] for name, build in self.builders().items()}

    def builders(self) -> dict[str, Callable[[], Sized]]:
        granite = {"add_rms_norm": self._add_norm, "paged_attention": self._paged_attention}
        return {
            "rms_norm": self._norm,
            "hyper_connect": self._hyper_connect,
            "window_rows": self._window_rows,
            "remember window": partial(self._remember, self._vectors, 140),
            "remember pending": partial(self._remember, self._pending, 20),
            "compress 4": partial(self._compress, 4, makes_keys=False),
            "compress keys": partial(self._compress, 4, makes_keys=True),
            "compress 128": partial(self._compress, 128, makes_keys=False),
            "select_entries": self._select,
            **{f"sparse_attention {ratio}": partial(self._attend, ratio) for ratio in (0, 4, 128)},
            **(granite if self.context <= GRANITE_CONTEXT_LIMIT else {}),
        }

    def _norm(self) -> Sized:
        x = self._activations(1024)
        return partial(rms_norm, x, self._floats(1024), EPS), 2 * x.nbytes

    def _hyper_connect(self) -> Sized:
        weights = HyperConnection(
            self._floats(24, 4 * HIDDEN) / 128, self._floats(24), self._floats(3), self._floats(HIDDEN), EPS, EPS, 20
        )
        streams = Streams(self._activations(4, HIDDEN), self._floats(self.count, 20))
        update = self._activations(HIDDEN)
        size = weights.projection.nbytes + 2 * (streams.values.nbytes + update.nbytes)
        return partial(hyper_connect, streams, update, weights), size

    def _window_rows(self) -> Sized:
        x = self._activations(WIDTH)
        rows = self._vectors(self.count)
        call = partial(window_rows, x, self._floats(WIDTH), EPS, self.frequencies, self.tokens, rows.dtype)
        return call, x.nbytes + rows.nbytes

    def _remember(self, make_rows: Callable[..., Tensor], length: int) -> Sized:
        ring = make_rows(self.lanes, length)
        rows = make_rows(self.count)
        return partial(remember, ring, rows, self.tokens), 2 * min(ring.nbytes, rows.nbytes)

    def _compress(self, ratio: int, makes_keys: bool) -> Sized:
        width = KEY_WIDTH if makes_keys else WIDTH
        channels, length = (2 * width, 20) if ratio == 4 else (width, 140)
        weights = Compressor(self._floats(ratio, channels), self._floats(width), EPS, makes_keys)
        fresh = self._floats(self.count, 2 * channels)
        ring = self._floats(self.lanes, length, 2 * channels)
        dtype, row = key_row(width, self.packed) if makes_keys else vector_row(width, ROTARY, self.packed)
        pages = torch.empty(self._pages(), PAGE_TOKENS // ratio, row, dtype=dtype, device=self.device)
        entries = self.lanes * (self.context // ratio - (self.context - self.count // self.lanes) // ratio)
        return partial(compress, fresh, ring, weights, self.frequencies, self.tokens, pages), entries * ratio * fresh[
            0
        ].nbytes

    def _select(self) -> Sized:
        keys = store_keys(self._floats(self._pages(), 32, KEY_WIDTH), key_row(KEY_WIDTH, self.packed)[0])
        queries = self._activations(HEADS, KEY_WIDTH)
        weights = self._floats(self.count, HEADS)
        call = partial(select_entries, queries, weights, keys, self.frequencies, self.tokens, CHOSEN)
        return call, queries.nbytes + keys.nbytes

    def _attend(self, ratio: int) -> Sized:
        entries = self._vectors(self._pages(), PAGE_TOKENS // ratio) if ratio else None
        selected = None
        read = self.context // ratio if ratio else 0
        if ratio == 4:
            visible = (self.context - self.count // self.lanes + 1) // 4
            read = min(read, self.count * CHOSEN)
            selected = torch.full((self.count, CHOSEN), -1, dtype=torch.int32, device=self.device)
            selected[:, :visible] = self._floats(self.count, visible).argsort()[:, :CHOSEN].sort().values
        fresh = self._vectors(self.count)
        queries = self._activations(HEADS, WIDTH)
        memory = Memory(WINDOW, fresh, self._vectors(self.lanes, 140), entries, selected)
        call = partial(sparse_attention, queries, memory, self._floats(HEADS), EPS, self.frequencies, self.tokens)
        return call, 2 * queries.nbytes + (self.count + self.lanes * WINDOW + read) * fresh[0].nbytes

    def _add_norm(self) -> Sized:
        residual = self._floats(self.count, 1024)
        update = self._activations(1024)
        call = partial(add_rms_norm, residual, update, 0.22, self._floats(1024), EPS, self.dtype)
        return call, 2 * (residual.nbytes + update.nbytes)

    def _paged_attention(self) -> Sized:
        pages = self._floats(self._pages(), PAGE_TOKENS, 1024).to(self.dtype)
        queries = self._activations(16, 64)
        tokens = self._tokens(GRANITE_CONTEXT_LIMIT)
        return partial(paged_attention, queries, pages, None, 1 / 64, tokens), pages.nbytes + 2 * queries.nbytes

    def _tokens(self, limit: int) -> Tokens:
        """The sequences share their pages, each in an order of its own."""
        numbers = torch.arange(self.count, dtype=torch.int32, device=self.device)
        length = self.count // self.lanes
        ends = torch.full_like(numbers, self.context)
        table = self._floats(self.lanes, self._pages()).argsort().int()
        longest = limit if self.count <= FEW_TOKENS else self.context
        return Tokens(ends - length + numbers % length, ends - length, ends, numbers // length, table, longest)

    def _pages(self) -> int:
        return cdiv(self.context, PAGE_TOKENS)

    def _vectors(self, *shape: int) -> Tensor:
        return store_vectors(self._floats(*shape, WIDTH), ROTARY, vector_row(WIDTH, ROTARY, self.packed)[0])

    def _pending(self, *shape: int) -> Tensor:
        return self._floats(*shape, 4 * (WIDTH + KEY_WIDTH))

    def _activations(self, *shape: int) -> Tensor:
        return self._floats(self.count, *shape).to(self.dtype)

    def _floats(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device)

"""The GPU's kernels for what differs in DeepSeek-V4.1, with its shapes."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from gpu_attention.attention.cache_rows import key_row, store_keys
from gpu_attention.attention.candidates import select_among_candidates, select_candidates
from gpu_attention.attention.compressor import window_rows
from gpu_attention.attention.indexer import select_entries
from gpu_attention.attention.scaled_rows import store_fp4_rows, store_fp8_rows
from gpu_attention.attention.selected_attention import selected_attention
from gpu_attention.attention.shared_entries import Norm, pool_pairs, store_entries
from gpu_attention.attention.sparse_attention import Memory
from gpu_attention.dense.hyper_connection import HyperConnection, Streams, hyper_connect
from gpu_attention.tokens import PAGE_TOKENS
from ktlite.tools.bench.kernels.attention import CHOSEN, EPS, HEADS, KEY_WIDTH, WIDTH, WINDOW, Layer, Sized

HIDDEN = 5120
INDEX_HEADS = 32
TOP_BLOCKS = 2048
BLOCK_SIZE = 8


class V41Layer(Layer):
    def builders(self) -> dict[str, Callable[[], Sized]]:
        return {
            "V4.1 hyper_connect": self._hyper_connect,
            "V4.1 window_rows": self._window_rows,
            "V4.1 pool_pairs": self._pool,
            "V4.1 store_entries": self._store,
            "V4.1 select_entries": self._select,
            "V4.1 select_candidates": self._select_candidates,
            "V4.1 select_among_candidates": self._select_among,
            **{f"V4.1 selected_attention {ratio}": partial(self._attend, ratio) for ratio in (0, 1)},
        }

    def _hyper_connect(self) -> Sized:
        projection = self._floats(24, 4 * HIDDEN) / 128
        weights = HyperConnection(projection, self._floats(24), self._floats(3), self._floats(HIDDEN), EPS, EPS, 20)
        streams = Streams(self._activations(4, HIDDEN), self._floats(self.count, 20), self._floats(self.count, 4))
        update = self._activations(HIDDEN)
        size = projection.nbytes + 2 * (streams.values.nbytes + update.nbytes)
        return partial(hyper_connect, streams, update, weights), size

    def _window_rows(self) -> Sized:
        x = self._activations(WIDTH)
        call = partial(window_rows, x, self._floats(WIDTH), EPS, self.frequencies, self.tokens, self._stored, True)
        return call, x.nbytes + self._vectors(self.count).nbytes

    def _pool(self) -> Sized:
        fresh = self._floats(self.count, 2 * WIDTH)
        ring = self._floats(self.lanes, 14, 2 * WIDTH)
        return partial(pool_pairs, fresh, ring, Norm(self._floats(WIDTH), EPS), self.tokens, self.dtype), fresh.nbytes

    def _store(self) -> Sized:
        latents = self._activations(WIDTH)
        inputs = latents, self._floats(self.count, KEY_WIDTH), Norm(self._floats(KEY_WIDTH), EPS), self.frequencies
        return partial(store_entries, *inputs, self.tokens, self._entries(1), self._keys(1)), latents.nbytes

    def _select(self) -> Sized:
        keys = self._keys(2)
        return self._indexer(select_entries, keys, False), keys.nbytes

    def _select_candidates(self) -> Sized:
        keys = self._keys(1)
        return self._indexer(select_candidates, keys, TOP_BLOCKS, BLOCK_SIZE), keys.nbytes

    def _select_among(self) -> Sized:
        keys = self._keys(1)
        blocks = self._choices((self.context - 1) // BLOCK_SIZE, TOP_BLOCKS - 1)
        read = min(keys.nbytes, self.count * TOP_BLOCKS * BLOCK_SIZE * keys[0, 0].nbytes)
        return self._indexer(select_among_candidates, keys, blocks, BLOCK_SIZE), read

    def _attend(self, ratio: int) -> Sized:
        fresh = self._vectors(self.count)
        memory = Memory(WINDOW, fresh, self._vectors(self.lanes, 140))
        size = (self.count + self.lanes * WINDOW) * fresh[0].nbytes
        if ratio:
            entries = self._entries(ratio)
            memory = Memory(WINDOW, fresh, memory.ring, entries, self._choices(self.context // ratio, CHOSEN))
            size += min(entries.nbytes, self.count * CHOSEN * entries[0, 0].nbytes)
        queries = self._activations(HEADS, WIDTH)
        call = partial(selected_attention, queries, memory, self._floats(HEADS), self.frequencies, self.tokens)
        return call, size + 2 * queries.nbytes

    def _indexer(self, select: Callable[..., object], keys: Tensor, *rest: object) -> Callable[[], object]:
        inputs = self._activations(INDEX_HEADS, KEY_WIDTH), self._floats(self.count, INDEX_HEADS), keys
        return partial(select, *inputs, self.frequencies, self.tokens, CHOSEN, *rest)

    def _choices(self, among: int, count: int) -> Tensor:
        """For each token, `count` rising numbers below `among`, or all of those and then -1."""
        chosen = torch.full((self.count, count), -1, dtype=torch.int32, device=self.device)
        chosen[:, :among] = self._floats(self.count, among).topk(min(count, among)).indices.sort().values
        return chosen

    @property
    def _stored(self) -> torch.dtype:
        return key_row(KEY_WIDTH, self.packed)[0]

    def _vectors(self, *shape: int) -> Tensor:
        return store_fp8_rows(self._floats(*shape, WIDTH), self._stored)

    def _entries(self, ratio: int) -> Tensor:
        page = store_fp4_rows(self._floats(1, PAGE_TOKENS // ratio, WIDTH), self._stored)
        return page.repeat(self._pages(), 1, 1)

    def _keys(self, ratio: int) -> Tensor:
        keys = self._floats(self._pages(), PAGE_TOKENS // ratio, KEY_WIDTH)
        return store_keys(keys, self._stored, with_hadamard=False)

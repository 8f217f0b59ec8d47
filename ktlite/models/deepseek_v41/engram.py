"""Engram: some layers begin by adding what huge tables hold for the n-grams that end in each token."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from gpu_attention.dense.hyper_connection import STREAMS, Streams
from gpu_attention.kernels import Kernels
from gpu_attention.tables.ngrams import NgramHash
from ktlite.checkpoint import Checkpoint
from ktlite.checkpoint.checkpoint import Expected
from ktlite.errors import CheckpointError
from ktlite.family.batch import Batch, Tile
from ktlite.family.contract import Numerics
from ktlite.family.state import Ring, State
from ktlite.family.tables import Table
from ktlite.family.weights import WeightReader
from ktlite.models.deepseek_v41 import engram_hash
from ktlite.models.deepseek_v41.config import TextConfig
from ktlite.models.deepseek_v41.engram_tensors import engram_tensors, rows_per_token, table_names

_HISTORY = "engram_history"
_HISTORY_LAYER = -1  # all tiles are hashed before the first layer, so no layer's snapshot could include this ring
_ONE_RELEASE = "Use the publisher's own files, all from one release."


class EngramDescription:
    """From the headers and the tokenizer alone. A model without Engram layers gets an empty one."""

    def __init__(self, checkpoint: Checkpoint, config: TextConfig) -> None:
        self._checkpoint = checkpoint
        self._config = config
        self.tensors: dict[str, Expected] = engram_tensors(config)
        self.table_names = {name for layer in config.engram_layer_ids for name in table_names(layer)}
        self.rings: dict[str, Ring] = {}
        self._classes: np.ndarray | None = None
        if config.engram_layer_ids:
            earlier = config.engram_max_ngram_size - 1
            self.rings[_HISTORY] = Ring((_HISTORY_LAYER,), earlier, torch.int32, 1, reach=earlier)
            self._classes = self._read_classes()

    def tables(self) -> tuple[Table, ...]:
        """Once the checkpoint has been verified."""
        config = self._config
        if config.engram_layer_ids:
            _ = self._primes  # it refuses sizes that do not belong together
        stored = self._checkpoint.tensors
        return tuple(
            Table(layer, rows_per_token(config), {name: stored[name] for name in table_names(layer)})
            for layer in config.engram_layer_ids
        )

    def scratch_bytes(self, numerics: Numerics) -> int:
        """For each token of a tile: its rows, packed and not, their keys and value, and two generations of streams."""
        config = self._config
        size = numerics.activations.itemsize
        looked_up = rows_per_token(config) * config.engram_head_dim
        return looked_up * (2 + size) + (3 * STREAMS + 1) * config.hidden_size * size

    def load(self, weights: WeightReader, kernels: Kernels, state: State) -> "Engram":
        hashing = self._hashing(state.pages.device) if self._config.engram_layer_ids else None
        return Engram(self._config, hashing, weights, kernels, state)

    def _read_classes(self) -> np.ndarray | None:
        """None without a tokenizer, which a plan can do without."""
        config = self._config
        if (tokenizer := self._checkpoint.tokenizer()) is None:
            return None
        classes = engram_hash.token_classes(tokenizer)
        if (count := len(np.unique(classes))) != config.engram_compressed_vocab_size:
            raise CheckpointError(
                f"The tokenizer of {self._checkpoint.path} has {count} classes of tokens, where "
                f"engram_compressed_vocab_size is {config.engram_compressed_vocab_size}. {_ONE_RELEASE}"
            )
        # Ids that only pad the vocabulary have no text.
        padded = np.pad(classes, (0, config.vocab_size))[: config.vocab_size]
        padded[len(classes) :] = padded[config.engram_pad_token_id]
        return padded

    @cached_property
    def _primes(self) -> np.ndarray:
        config = self._config
        columns = rows_per_token(config)
        if columns * config.engram_vocab_size <= min(config.engram_num_embeddings):  # or the search could take years
            primes = engram_hash.primes(config.engram_vocab_size, len(config.engram_layer_ids), columns)
            if tuple(primes.sum(1)) == config.engram_num_embeddings:
                return primes
        raise CheckpointError(
            f"In {self._checkpoint.config_origin}, engram_num_embeddings does not follow from engram_vocab_size, "
            f"engram_n_heads and engram_max_ngram_size. {_ONE_RELEASE}"
        )

    def _hashing(self, device: torch.device) -> NgramHash:
        config = self._config
        if self._classes is None:
            raise CheckpointError(f"{self._checkpoint.path} has no tokenizer, which Engram needs. Download it.")
        primes = self._primes
        is_in_ngram = np.arange(config.engram_max_ngram_size)[:, None, None] < engram_hash.ngram_sizes(config)
        multipliers = np.where(is_in_ngram, engram_hash.multipliers(config).T[:, :, None], 0)
        return NgramHash(
            classes=torch.tensor(self._classes, device=device),
            padding_class=int(self._classes[config.engram_pad_token_id]),
            multipliers=torch.tensor(multipliers, device=device).contiguous(),
            primes=torch.tensor(primes, device=device),
            offsets=torch.tensor(primes.cumsum(1) - primes, device=device),
        )


class Engram:
    """An image ends the history, as a sequence's start does. Its tokens count as padding, and no n-gram spans them."""

    def __init__(
        self, config: TextConfig, hashing: NgramHash | None, weights: WeightReader, kernels: Kernels, state: State
    ) -> None:
        self.layers = config.engram_layer_ids
        self._eps = config.rms_norm_eps
        self._padding_id = config.engram_pad_token_id
        self._hashing = hashing
        self._kernels = kernels
        self._state = state
        names = [f"layers.{layer}.engram" for layer in self.layers]
        self._projections = [weights.matrix(f"{name}.wkv") for name in names]
        self._weights = [weights.floats(f"{name}.q_weight") * weights.floats(f"{name}.k_weight") for name in names]

    def start(self, batch: Batch) -> None:
        """Order the whole pass's rows, which depend on token ids alone."""
        if self._hashing is None:
            return
        history = self._state.ring(_HISTORY, _HISTORY_LAYER)
        rows = []
        for tile in batch.tiles:
            ids, own_rows = self._hash(tile, history, self._hashing)
            rows.append(own_rows)
            self._kernels.remember(history, ids[:, None], tile.tokens)
            if tile.snapshot:
                self._state.save(tile.snapshot, _HISTORY_LAYER)
        assert batch.look_up
        batch.look_up.start(batch.join(rows))
        if batch.upcoming:
            tile, look_up = batch.upcoming
            look_up.start(self._hash(tile, history, self._hashing)[1])

    def update(self, layer: int, streams: Streams, update: Tensor | None, batch: Batch, first: int) -> Tensor:
        """The streams' values after `update` and the Engram, for the batch's tokens from number `first` on."""
        table = self.layers.index(layer)
        assert batch.look_up
        rows = batch.look_up.take(table, first, len(streams.values), streams.values.dtype)
        looked_up = self._kernels.linear(rows, self._projections[table])
        return self._kernels.add_engram(streams, update, looked_up, self._weights[table], self._eps)

    def _hash(self, tile: Tile, history: Tensor, hashing: NgramHash) -> tuple[Tensor, Tensor]:
        """The ids to remember, and the rows. An image's tokens get none, so nothing is added to their streams."""
        images = tile.image_rows()
        ids = tile.ids.clone() if images else tile.ids
        for image in images:
            ids[image] = self._padding_id
        rows = self._kernels.hash_ngrams(ids, history, tile.tokens, hashing)
        for image in images:
            rows[image] = -1
        return ids, rows

"""The first release's draft head: one block, which guesses token t + 2 from the streams at t and token t + 1."""

from dataclasses import replace

import torch
from torch import Tensor

from gpu_attention.dense.hyper_connection import STREAMS, Streams
from gpu_attention.tokens import Tokens
from ktlite.family.batch import Batch, Tile
from ktlite.family.contract import Drafts
from ktlite.models.deepseek.layer import Layer, Residual, Vocabulary
from ktlite.models.deepseek.parts import Parts
from ktlite.models.deepseek_v4.attention import Attention


class Mtp:
    """Its window runs one position behind the main model's, since the row of position t needs token t + 1."""

    width = 1
    tapped_layers: tuple[int, ...] = ()

    def __init__(self, parts: Parts, vocabulary: Vocabulary) -> None:
        self._kernels = parts.kernels
        self._state = parts.state
        self._vocabulary = vocabulary
        self._number = parts.config.draft_layers[0]
        self._eps = parts.config.rms_norm_eps
        self._enorm = parts.weights.floats("mtp.0.enorm.weight")
        self._e_proj = parts.weights.matrix("mtp.0.e_proj")
        self._hnorm = parts.weights.floats("mtp.0.hnorm.weight")
        self._h_proj = parts.weights.matrix("mtp.0.h_proj")
        self.window = parts.config.sliding_window
        self._block = Layer(parts, self._number, Attention(parts, self._number))
        self._to_head = parts.hyper_connection("mtp.0.hc_head", "mtp.0.norm")
        self._streams = parts.state.ring("streams", self._number)
        self._window_length = parts.state.ring("window", self._number).shape[1]

    def inputs(self, token: int) -> list[int]:
        return [token]

    def absorb(self, tile: Tile, means: list[Tensor], streams: Tensor) -> None:
        tokens = tile.tokens
        fresh = streams.flatten(1)
        before = torch.where((tokens.positions == tokens.starts)[:, None], self._before(tokens), fresh.roll(1, 0))
        self._kernels.remember(self._streams, fresh, tokens)
        _, x = self._kernels.hyper_connect(self._joined(tile.ids, before), None, self._block.to_attention)
        # One ring length later, so that the first token's row, which nothing reads, has a place too.
        self._block.attention.absorb(x, _shifted(tokens, -1), _shifted(tokens, self._window_length - 1))
        if tile.snapshot:
            self._state.save(tile.snapshot, self._number)

    def draft(self, batch: Batch) -> Drafts:
        (tile,) = batch.tiles
        residuals = [Residual(self._joined(tile.ids, self._before(tile.tokens)))]
        behind = _shifted(tile.tokens, -tile.tokens.positions.sign())  # padding stays at position 0
        self._block(residuals, replace(batch, tiles=[Tile(tile.ids, behind)]))
        _, x = self._kernels.hyper_connect(*residuals[0], self._to_head)
        logits = self._vocabulary.logits(x)
        probability, tokens = logits.softmax(1).max(1)
        return Drafts(tokens, probability.logit(), logits)

    def _before(self, tokens: Tokens) -> Tensor:
        """The main model's streams at the position before each token, from the ring."""
        return self._streams[tokens.lanes, (tokens.positions - 1) % self._streams.shape[1]]

    def _joined(self, ids: Tensor, streams: Tensor) -> Streams:
        kernels = self._kernels
        embeddings = self._vocabulary.embed(ids)
        streams = streams.view(len(ids) * STREAMS, -1)
        from_token = kernels.linear(kernels.rms_norm(embeddings, self._enorm, self._eps), self._e_proj)
        from_streams = kernels.linear(kernels.rms_norm(streams, self._hnorm, self._eps), self._h_proj)
        return Streams(from_token[:, None] + from_streams.unflatten(0, (-1, STREAMS)))


def _shifted(tokens: Tokens, by: int | Tensor) -> Tokens:
    return replace(tokens, positions=tokens.positions + by, starts=tokens.starts + by, ends=tokens.ends + by)

"""V4's forward pass."""

from collections.abc import Generator

import torch
from torch import Tensor

from ktlite.family.batch import Batch
from ktlite.models.deepseek.dspark import DSpark
from ktlite.models.deepseek.layer import Layer, Residual, Vocabulary
from ktlite.models.deepseek.parts import Parts
from ktlite.models.deepseek_v4.attention import Attention
from ktlite.models.deepseek_v4.config import DraftKind
from ktlite.models.deepseek_v4.mtp import Mtp
from ktlite.models.deepseek_v4.tensors import MARKOV_TABLES


class Network:
    def __init__(self, parts: Parts, dtype: torch.dtype, draft: DraftKind | None) -> None:
        self._kernels = parts.kernels
        self._vocabulary = Vocabulary(parts, dtype)
        self._layers = [Layer(parts, layer, Attention(parts, layer)) for layer in range(parts.config.num_hidden_layers)]
        self._to_head = parts.hyper_connection("hc_head", "norm")
        self.draft_head: DSpark | Mtp | None = None
        if draft == "dspark":
            self.draft_head = DSpark(parts, self._vocabulary, Attention, MARKOV_TABLES, has_head_gates=True)
        elif draft == "mtp":
            self.draft_head = Mtp(parts, self._vocabulary)

    def forward(self, batch: Batch) -> Generator[None, None, Tensor]:
        draft = self.draft_head if batch.for_drafts else None
        residuals = [Residual(self._vocabulary.streams(tile.ids)) for tile in batch.tiles]
        tapped: list[list[Tensor]] = [[] for _ in batch.tiles]  # for the draft head: some layers' mean streams

        def tap(tile: int, streams: Tensor) -> None:
            tapped[tile].append(streams.mean(1))

        for number, layer in enumerate(self._layers):
            # A layer's output reaches the streams only as the next layer begins.
            layer(residuals, batch, tap if draft and number - 1 in draft.tapped_layers else None)
            yield

        hidden = []
        for tile, (streams, update), means in zip(batch.tiles, residuals, tapped, strict=True):
            streams, x = self._kernels.hyper_connect(streams, update, self._to_head)
            hidden.append(x)
            if draft:
                draft.absorb(tile, means, streams.values)
        return batch.join(hidden)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._vocabulary.logits(hidden)

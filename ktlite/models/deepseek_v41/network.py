"""V4.1's forward pass."""

from collections.abc import Generator
from dataclasses import replace

import torch
from torch import Tensor

from gpu_attention.dense.hyper_connection import Streams
from ktlite.family.batch import Batch, Tile
from ktlite.family.vision.encoder import Encoder
from ktlite.models.deepseek.dspark import DSpark
from ktlite.models.deepseek.layer import Layer, Residual, Vocabulary
from ktlite.models.deepseek.parts import Parts
from ktlite.models.deepseek_v41.attention import Attention, Choices, CompressedAttention
from ktlite.models.deepseek_v41.config import TextConfig
from ktlite.models.deepseek_v41.engram import Engram
from ktlite.models.deepseek_v41.short_prefill import last_of, needed_tokens, run_of, tapped_tokens
from ktlite.models.deepseek_v41.tensors import MARKOV_TABLES
from ktlite.models.deepseek_v41.vision import image_bias_name


class _Vocabulary(Vocabulary):
    def __init__(self, parts: Parts, dtype: torch.dtype) -> None:
        super().__init__(parts, dtype)
        self._first_reads = torch.tensor([1.0, 0.0, 0.0, 0.0], device=parts.state.pages.device)

    def streams(self, ids: Tensor) -> Streams:
        return super().streams(ids)._replace(reads=self._first_reads.repeat(len(ids), 1))


class _Passage:
    """A tile on its way through the layers. In a short prefill it loses ever more of its first tokens."""

    def __init__(self, tile: Tile, end: int, streams: Streams) -> None:
        self.whole = tile
        self.end = end  # its place in the batch
        self.tile = tile  # the tokens that are left
        self.residual = Residual(streams)
        self.choices = Choices()
        self.means: list[Tensor] = []  # of some layers' streams, for the draft head
        self.stand_ins: Tensor | None = None  # [T, 1], the outputs of dropped tokens

    def __len__(self) -> int:
        return len(self.tile.ids)

    def keep_last(self, count: int, x: Tensor) -> Tensor:
        """`x` is a layer's input for all tokens that are left. Returns it for those that are kept."""
        if count == len(self):
            return x
        if self.stand_ins is None:
            self.stand_ins = x.sum(1, keepdim=True)  # by now every entry is made, so this shows any NaN in them
        first = len(self) - count

        def kept(rows: Tensor | None) -> Tensor | None:
            if rows is None:
                return None
            return rows[first:] if count else rows[first:].clone()  # an empty view would keep the memory

        self.tile = last_of(self.tile, count)
        self.residual = Residual(Streams._make(map(kept, self.residual.streams)))
        self.choices = Choices(kept(self.choices.entries), kept(self.choices.blocks))
        return x[first:]


class Network:
    def __init__(
        self,
        parts: Parts,
        config: TextConfig,
        engram: Engram,
        encoder: Encoder | None,
        dtype: torch.dtype,
        with_drafts: bool,
    ) -> None:
        self.encoder = encoder
        self._config = config
        self._kernels = parts.kernels
        self._engram = engram
        self._vocabulary = _Vocabulary(parts, dtype)
        self._layers = [
            Layer(parts, layer, _attention_of(parts, config, layer), _image_bias(encoder, layer))
            for layer in range(config.num_hidden_layers)
        ]
        self._to_head = parts.hyper_connection(None, "norm")
        self.draft_head: DSpark | None = None
        if with_drafts:
            self.draft_head = DSpark(parts, self._vocabulary, Attention, MARKOV_TABLES, has_head_gates=False)

    def forward(self, batch: Batch) -> Generator[None, None, Tensor]:
        draft = self.draft_head if batch.for_drafts else None
        self._engram.start(batch)
        passages = []
        end = 0
        for tile in batch.tiles:
            end += len(tile.ids)
            passages.append(_Passage(tile, end, self._vocabulary.streams(tile.ids)))
            tile.put_images(passages[-1].residual.streams.values)

        for number in range(len(self._layers)):
            is_tapped = draft is not None and number in draft.tapped_layers
            self._run_layer(number, [each for each in passages if len(each)], batch, is_tapped)
            yield

        for passage in passages:
            if draft and passage.means:
                draft.absorb(last_of(passage.whole, len(passage.means[0])), passage.means)
        return batch.join([self._output(passage) for passage in passages])

    def logits(self, hidden: Tensor) -> Tensor:
        return self._vocabulary.logits(hidden)

    def _run_layer(self, number: int, passages: list[_Passage], batch: Batch, is_tapped: bool) -> None:
        layer = self._layers[number]
        inputs = []
        for passage in passages:
            x = self._enter(number, passage, batch, is_tapped)
            if len(passage):
                attention = layer.attention
                if isinstance(attention, CompressedAttention):
                    update = attention.with_entries(x, passage.tile, passage.choices)
                else:
                    update = attention(x, passage.tile)
                streams, x = self._kernels.hyper_connect(passage.residual.streams, update, layer.to_experts)
                passage.residual = Residual(streams)
                inputs.append(x)
        if not inputs:
            return
        passages = [passage for passage in passages if len(passage)]
        batch = _batch_of([passage.tile for passage in passages], batch)
        x = batch.join(inputs)
        del inputs
        for passage, update in zip(passages, batch.split(layer.experts(x, batch)), strict=True):
            passage.residual = Residual(passage.residual.streams, update)

    def _enter(self, number: int, passage: _Passage, batch: Batch, is_tapped: bool) -> Tensor:
        """All that a layer does for tokens that it need not finish. Returns attention's input for the others."""
        layer = self._layers[number]
        streams, update = passage.residual
        if number in self._engram.layers:
            values = self._engram.update(number, streams, update, batch, passage.end - len(passage))
            streams = Streams(values, reads=streams.reads)
            update = None
        streams, x = self._kernels.hyper_connect(streams, update, layer.to_attention)
        passage.residual = Residual(streams)
        if is_tapped and (count := tapped_tokens(self._config, passage.tile)):
            passage.means.append(streams.values[-count:].mean(1))
        if isinstance(layer.attention, CompressedAttention):
            layer.attention.store_entries(x, passage.tile.tokens)
        with_rows, finished = needed_tokens(self._config, number, passage.tile)
        if with_rows > finished:
            first = len(x) - with_rows
            stop = len(x) - finished
            layer.attention.absorb(x[first:stop], run_of(passage.tile.tokens, first, stop))
        return passage.keep_last(finished, x)

    def _output(self, passage: _Passage) -> Tensor:
        if passage.stand_ins is None:
            return self._kernels.hyper_connect(*passage.residual, self._to_head)[1]
        hidden = passage.stand_ins.repeat(1, self._config.hidden_size)
        if len(passage):
            hidden[-len(passage) :] = self._kernels.hyper_connect(*passage.residual, self._to_head)[1]
        return hidden


def _attention_of(parts: Parts, config: TextConfig, layer: int) -> Attention:
    owner = config.owner_of(layer)
    return Attention(parts, layer) if owner is None else CompressedAttention(parts, config, layer, owner)


def _image_bias(encoder: Encoder | None, layer: int) -> Tensor | None:
    if encoder is None:
        return None
    return encoder.weights.in_ram[image_bias_name(layer)].to(encoder.weights.device, torch.float32)


def _batch_of(tiles: list[Tile], whole: Batch) -> Batch:
    """Of the tokens that are left."""
    if sum(len(tile.ids) for tile in tiles) == len(whole.ids):
        return whole
    ids = torch.cat([tile.ids for tile in tiles])
    return replace(whole, tiles=tiles, ids=ids, lanes=torch.cat([tile.tokens.lanes for tile in tiles]))

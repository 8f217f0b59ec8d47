"""Qwen3.5's forward pass, and its MTP head."""

from collections.abc import Generator
from dataclasses import replace

import torch
from torch import Tensor

from gpu_attention.tokens import Tokens
from ktlite.family.batch import Batch, Tile
from ktlite.family.blocks.attention import Attention
from ktlite.family.blocks.decoder import Decoder, DecoderLayer, Mixer
from ktlite.family.blocks.moe import Moe
from ktlite.family.blocks.norm import Norm
from ktlite.family.blocks.parts import Parts
from ktlite.family.blocks.vocabulary import Vocabulary
from ktlite.family.contract import Drafts
from ktlite.family.vision.encoder import Encoder
from ktlite.models.qwen3_5.delta_net import DeltaNet
from ktlite.models.qwen3_5.positions import Positions
from ktlite.models.qwen3_5.tensors import MTP_NORMS, Shapes
from ktlite.models.qwen3_5.vision import QwenTower


class Network(Decoder):
    def __init__(self, parts: Parts, shapes: Shapes, encoder: Encoder | None, with_mtp: bool) -> None:
        layers = [_layer(parts, shapes, layer, _mixer(parts, shapes, layer)) for layer in range(shapes.mtp_layer)]
        final_norm = Norm(parts, shapes.norm, f"{shapes.prefix}.norm")
        super().__init__(Vocabulary(parts, shapes.vocabulary), layers, final_norm, encoder)
        self._positions = None
        if encoder and isinstance(encoder.tower, QwenTower):
            self._positions = Positions(encoder.tower, shapes.config.rope.channels // 2, parts.state)
        self.draft_head: Mtp | None = Mtp(parts, shapes, self.vocabulary, self._positions) if with_mtp else None

    def forward(self, batch: Batch) -> Generator[None, None, Tensor]:
        if self._positions:
            batch = self._positions.with_lags(batch)
        hidden = yield from super().forward(batch)
        # Also while drafting pauses: the head attends over all positions, so it cannot catch up later.
        if self.draft_head:
            for tile, own_hidden in zip(batch.tiles, batch.split(hidden), strict=True):
                self.draft_head.absorb(tile, own_hidden)
        return hidden


class Mtp:
    """One more layer, which guesses token t + 2 from token t + 1 and the model's normed output at t.

    That row lies at position t + 1, which makes no difference to RoPE. So a page depends only on its own tokens and can
    be shared, while the output at its last position goes into the snapshot.
    """

    width = 3  # each further draft costs a pass through the vocabulary, and survives less than half the time
    window = 0

    def __init__(self, parts: Parts, shapes: Shapes, vocabulary: Vocabulary, positions: Positions | None) -> None:
        self._positions = positions
        self._kernels = parts.kernels
        self._state = parts.state
        self._vocabulary = vocabulary
        self._number = number = shapes.mtp_layer
        self._token_norm, self._hidden_norm, self._final_norm = (Norm(parts, shapes.norm, name) for name in MTP_NORMS)
        self._fc = parts.weights.matrix("mtp.fc")
        self._attention = Attention(parts, shapes.mtp_attention, f"{shapes.name_of(number)}.self_attn", number)
        self._block = _layer(parts, shapes, number, self._attention)
        self._outputs = parts.state.ring("outputs", number)

    def inputs(self, token: int) -> list[int]:
        return [token] * self.width

    def absorb(self, tile: Tile, hidden: Tensor) -> None:
        """Write the tile's keys and values, over those that drafting left there."""
        tokens = tile.tokens
        hidden = hidden.to(self._outputs.dtype)
        before = torch.where((tokens.positions == tokens.starts)[:, None], self._before(tokens), hidden.roll(1, 0))
        self._kernels.remember(self._outputs, hidden, tokens)
        embedded = self._vocabulary.embed(tile.ids)
        tile.put_images(embedded)
        self._attention.store(self._block.mixer_norm(self._joined(embedded, before)), tile)
        if tile.snapshot:
            self._state.save(tile.snapshot, self._number)

    def draft(self, batch: Batch) -> Drafts:
        """A pass for each draft, on the draft before it and the head's own output."""
        (tile,) = batch.tiles
        ids = tile.ids[:: self.width].contiguous()
        lanes = batch.lanes[:: self.width].contiguous()
        # Drafts beyond the context are never checked, but must stay inside the page table.
        positions = tile.tokens.positions.view(-1, self.width).T.contiguous().clamp(max=tile.tokens.longest - 1)
        passes = [replace(tile.tokens, positions=row, starts=row, ends=row + 1, lanes=lanes) for row in positions]
        hidden = self._before(passes[0])
        lags = self._positions.after_prompts(lanes) if self._positions else None
        drafts = []
        for place, tokens in enumerate(passes):
            x = self._joined(self._vocabulary.embed(ids), hidden).float()
            own_batch = Batch(
                [Tile(ids, tokens, rope_lags=lags)], ids, lanes, batch.experts, first_row=place * len(ids)
            )
            _, hidden = self._final_norm.add(*self._block(torch.zeros_like(x), x, own_batch))
            logits = self._vocabulary.logits(hidden)
            best, ids = logits.max(1)
            ids = ids.int()
            drafts.append(Drafts(ids, (best - logits.logsumexp(1)).exp().logit(), logits))
        return Drafts(*(torch.stack(column, 1).flatten(0, 1) for column in zip(*drafts, strict=True)))

    def _before(self, tokens: Tokens) -> Tensor:
        """The model's output at the position before each token. Before position 0 the ring has another sequence's."""
        rows = self._outputs[tokens.lanes, (tokens.positions - 1) % self._outputs.shape[1]]
        return rows.masked_fill_((tokens.positions == 0)[:, None], 0)

    def _joined(self, embedded: Tensor, hidden: Tensor) -> Tensor:
        from_token = self._token_norm(embedded).to(hidden.dtype)
        return self._kernels.linear(torch.cat([from_token, self._hidden_norm(hidden)], 1), self._fc)


def _mixer(parts: Parts, shapes: Shapes, layer: int) -> Mixer:
    name = shapes.name_of(layer)
    if layer in shapes.config.linear_layers:
        return DeltaNet(parts, shapes.config, f"{name}.linear_attn", layer)
    return Attention(parts, shapes.attention, f"{name}.self_attn", layer)


def _layer(parts: Parts, shapes: Shapes, layer: int, mixer: Mixer) -> DecoderLayer:
    name = shapes.name_of(layer)
    return DecoderLayer(parts, shapes.norm, name, mixer, Moe(parts, shapes.moe, f"{name}.mlp", layer))

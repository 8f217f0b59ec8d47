"""0731's draft head: three blocks that guess five tokens in one pass, and a Markov table that makes them agree."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import embedding

from gpu_attention.kernels import Kernels
from gpu_attention.rotary import rotate_tail
from gpu_attention.sparse_attention import Memory
from gpu_attention.tokens import Tokens
from ktlite.checkpoint.weights import WeightReader
from ktlite.layers.batch import Batch, Tile
from ktlite.layers.family import Drafts
from ktlite.layers.state import State
from ktlite.models.deepseek_v4.attention import Attention
from ktlite.models.deepseek_v4.config import Config
from ktlite.models.deepseek_v4.layer import Carried, Layer, Parts, Vocabulary


class DSpark:
    def __init__(self, parts: Parts, vocabulary: Vocabulary) -> None:
        config, weights = parts.config, parts.weights
        self._config, self._kernels, self._state, self._vocabulary = config, parts.kernels, parts.state, vocabulary
        self.width, self.tapped_layers = config.dspark_block_size, config.dspark_target_layer_ids
        self._project, self._norm = weights.matrix("mtp.0.main_proj"), weights.floats("mtp.0.main_norm.weight")
        self._blocks = [Layer(parts, layer, _BlockAttention) for layer in config.draft_layers]
        last = config.name_of(config.draft_layers[-1])
        self._to_head = parts.hyper_connection(f"{last}.hc_head", f"{last}.norm")
        self._markov_in = weights.tensor(f"{last}.markov_head.markov_w1.weight")
        self._markov_out = weights.matrix(f"{last}.markov_head.markov_w2")
        self._confidence = weights.floats(f"{last}.confidence_head.proj.weight")[0]

    def inputs(self, token: int) -> list[int]:
        return [token, *[self._config.dspark_noise_token_id] * (self.width - 1)]

    def absorb(self, tile: Tile, means: list[Tensor], streams: Tensor) -> None:
        """The blocks' windows are made from the main model's streams: `means` of earlier layers', and the last's."""
        if len(means) < len(self.tapped_layers):
            means = [*means, streams.mean(1)]
        joined = self._kernels.linear(torch.cat(means, 1), self._project)
        x = self._kernels.rms_norm(joined, self._norm, self._config.rms_norm_eps)
        for number, block in zip(self._config.draft_layers, self._blocks, strict=True):
            block.attention.absorb(x, tile.tokens)
            if tile.snapshot:
                self._state.save(tile.snapshot, number)

    def draft(self, batch: Batch) -> Drafts:
        carried: Carried = [(self._vocabulary.streams(batch.ids), None)]
        for block in self._blocks:
            block(carried, batch)
        streams, x = self._kernels.hyper_connect(*carried[0], self._to_head)
        logits = self._vocabulary.logits(x).unflatten(0, (-1, self.width))

        tokens, hints = [batch.ids[:: self.width].long()], []
        for column in logits.unbind(1):
            hints.append(embedding(tokens[-1], self._markov_in).to(x.dtype))
            column += self._kernels.linear(hints[-1], self._markov_out, torch.float32)
            tokens.append(column.argmax(1))
        features = torch.cat([self._collapsed(streams.values), torch.stack(hints, 1).flatten(0, 1)], 1)
        return Drafts(torch.stack(tokens[1:], 1).flatten(), (features * self._confidence).sum(1), logits.flatten(0, 1))

    def _collapsed(self, streams: Tensor) -> Tensor:
        """The head's input before its norm, which the fused hyper-connection does not give."""
        head, streams = self._to_head, streams.float()
        flat = torch.nn.functional.rms_norm(streams.flatten(1), (head.projection.shape[1],), eps=head.norm_eps)
        count = streams.shape[1]
        gates = (flat[:, None] * head.projection[:count]).sum(2) * head.scale[0] + head.base[:count]
        return ((gates.sigmoid() + head.gate_eps)[:, :, None] * streams).sum(1)


class _BlockAttention(Attention):
    """Every draft sees the same rows: the window, and all the drafts. So each attends as if it were the last one.

    The drafts' rows go into the ring's slack, where the main model's replace them before they could be read again.
    """

    def __init__(self, config: Config, layer: int, weights: WeightReader, kernels: Kernels, state: State) -> None:
        super().__init__(config, layer, weights, kernels, state)
        width, channels, device = config.dspark_block_size, config.qk_rope_head_dim, self._frequencies.device
        # For each draft, the matrix that turns a vector from the last draft's position back to its own.
        units = torch.eye(channels, device=device).expand(width, -1, -1)
        self._turns = rotate_tail(units, torch.arange(1 - width, 1, device=device), self._frequencies)

    def _attend(self, x: Tensor, queries: Tensor, fresh: Tensor, tokens: Tokens) -> Tensor:
        config, width = self._config, len(self._turns)
        self._kernels.remember(self._window, fresh, tokens)
        last, last_rows = tokens.ends - 1, fresh[width - 1 :: width].repeat_interleave(width, 0)
        memory = Memory(config.sliding_window + width, last_rows, self._window)
        queries = _turn(queries.unflatten(1, (-1, config.head_dim)), self._turns)
        return _turn(self._read(queries, memory, replace(tokens, positions=last, starts=last)), self._turns.mT)


def _turn(heads: Tensor, turns: Tensor) -> Tensor:
    """In place: heads [sequences × width, H, d] by matrices [width, c, c], on the last c channels."""
    tails = heads.unflatten(0, (-1, len(turns)))[..., -turns.shape[1] :]
    tails.copy_((tails[..., None] * turns[:, None]).sum(-2))
    return heads

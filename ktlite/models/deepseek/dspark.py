"""DSpark, a draft head: blocks that guess several tokens in one pass, and a Markov table that makes them agree."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import embedding

from ktlite.family.batch import Batch, Tile
from ktlite.family.contract import Drafts
from ktlite.models.deepseek.attention import WindowAttention
from ktlite.models.deepseek.layer import Layer, Residual, Vocabulary
from ktlite.models.deepseek.parts import Parts


class DSpark:
    def __init__(
        self,
        parts: Parts,
        vocabulary: Vocabulary,
        attention: Callable[..., WindowAttention],
        markov_tables: tuple[str, str],
        has_head_gates: bool,
    ) -> None:
        """`attention` is the family's class, and `markov_tables` its names for the embedding and the head."""
        config = parts.config
        weights = parts.weights
        self._config = config
        self._kernels = parts.kernels
        self._state = parts.state
        self._vocabulary = vocabulary
        self.width = config.dspark_block_size
        self.window = config.sliding_window
        self.tapped_layers = config.dspark_target_layer_ids
        self._main_proj = weights.matrix("mtp.0.main_proj")
        self._main_norm = weights.floats("mtp.0.main_norm.weight")
        self._blocks = [Layer(parts, layer, attention(parts, layer, sees_ahead=True)) for layer in config.draft_layers]
        last = config.name_of(config.draft_layers[-1])
        self._to_head = parts.hyper_connection(f"{last}.hc_head" if has_head_gates else None, f"{last}.norm")
        self._markov_embedding = weights.tensor(f"{last}.markov_head.{markov_tables[0]}.weight")
        self._markov_head = weights.tensor(f"{last}.markov_head.{markov_tables[1]}.weight")
        self._confidence = weights.floats(f"{last}.confidence_head.proj.weight")[0]

    def inputs(self, token: int) -> list[int]:
        return [token, *[self._config.dspark_noise_token_id] * (self.width - 1)]

    def absorb(self, tile: Tile, means: list[Tensor], streams: Tensor | None = None) -> None:
        """The blocks' windows are made from `means` of the tapped layers' streams, and from the last layer's own."""
        if streams is not None and len(means) < len(self.tapped_layers):
            means = [*means, streams.mean(1)]
        joined = self._kernels.linear(torch.cat(means, 1), self._main_proj)
        x = self._kernels.rms_norm(joined, self._main_norm, self._config.rms_norm_eps)
        for number, block in zip(self._config.draft_layers, self._blocks, strict=True):
            block.attention.absorb(x, tile.tokens)
            if tile.snapshot:
                self._state.save(tile.snapshot, number)

    def draft(self, batch: Batch) -> Drafts:
        kernels = self._kernels
        residuals = [Residual(self._vocabulary.streams(batch.ids))]
        for block in self._blocks:
            block(residuals, batch)
        streams, x = kernels.hyper_connect(*residuals[0], self._to_head)
        logits = self._vocabulary.logits(x)

        first = batch.ids[:: self.width]
        by_sequence = logits.unflatten(0, (-1, self.width))
        tokens = kernels.chain_drafts(by_sequence, first, self._markov_embedding, self._markov_head)
        previous = torch.cat([first[:, None], tokens[:, :-1]], 1).flatten()
        embeddings = embedding(previous, self._markov_embedding)
        reads = residuals[0].streams.reads
        confidence = kernels.draft_confidence(streams.values, self._to_head, embeddings, self._confidence, reads)
        return Drafts(tokens.flatten(), confidence, logits)

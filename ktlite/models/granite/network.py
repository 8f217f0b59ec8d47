"""Granite MoE's forward pass."""

from collections.abc import Generator
from functools import partial

import torch
from torch import Tensor

from gpu_attention.attention.kv_cache import HeadTransform
from gpu_attention.experts.router import Router
from ktlite.family.batch import Batch, Gate
from ktlite.family.blocks.parts import Parts
from ktlite.family.blocks.vocabulary import Vocabulary, VocabularyShape
from ktlite.family.state import State
from ktlite.family.weights import WeightReader
from ktlite.models.granite.config import Config


class Layer:
    def __init__(self, layer: int, weights: WeightReader, state: State) -> None:
        name = f"model.layers.{layer}"
        self.attention_norm = weights.floats(f"{name}.input_layernorm.weight")
        self.heads = weights.matrix(*(f"{name}.self_attn.{part}_proj" for part in "qkv"))
        self.pages = state.paged("keys_and_values", layer)
        self.out = weights.matrix(f"{name}.self_attn.o_proj")
        self.experts_norm = weights.floats(f"{name}.post_attention_layernorm.weight")
        self.gate = weights.matrix(f"{name}.block_sparse_moe.router.layer")


class Network:
    draft_head = None

    def __init__(self, config: Config, parts: Parts, vocabulary: VocabularyShape) -> None:
        weights = parts.weights
        self._config = config
        self._kernels = kernels = parts.kernels
        self._vocabulary = Vocabulary(parts, vocabulary)
        self._layers = [Layer(layer, weights, parts.state) for layer in range(config.num_hidden_layers)]
        self._head_norm = weights.floats("model.norm.weight") / config.logits_scaling
        exponents = torch.arange(0, config.head_dim, 2, dtype=torch.float32) / config.head_dim
        frequencies = (1 / config.rope_base**exponents).to(self._head_norm.device)
        self._transform = HeadTransform(config.num_attention_heads, config.num_key_value_heads, frequencies)
        self._router = Router("softmax")
        self._add_and_norm = partial(kernels.add_rms_norm, eps=config.rms_norm_eps, dtype=parts.numerics.activations)

    def forward(self, batch: Batch) -> Generator[None, None, Tensor]:
        return (yield from self.run_layers(self.embed(batch.ids), batch))

    def embed(self, ids: Tensor) -> Tensor:
        return self._vocabulary.embed(ids)

    def run_layers(self, update: Tensor, batch: Batch) -> Generator[None, None, Tensor]:
        """The embeddings are the first `update`, to an empty residual."""
        kernels = self._kernels
        multiplier = self._config.residual_multiplier
        scale = self._config.embedding_multiplier
        residual = torch.zeros_like(update)
        for index, layer in enumerate(self._layers):
            residual, x = self._add_and_norm(residual, update, scale, layer.attention_norm)
            residual, x = self._add_and_norm(residual, self._attend(layer, x, batch), multiplier, layer.experts_norm)
            batch.start_experts(index, x, Gate(layer.gate, self._router), kernels)
            update = torch.zeros_like(residual)
            scale = multiplier
            batch.experts.finish(update)
            yield
        return self._add_and_norm(residual, update, scale, self._head_norm)[1]

    def logits(self, hidden: Tensor) -> Tensor:
        return self._vocabulary.logits(hidden)

    def _attend(self, layer: Layer, x: Tensor, batch: Batch) -> Tensor:
        config = self._config
        kernels = self._kernels
        heads = kernels.linear(x, layer.heads).view(x.shape[0], -1, config.head_dim)
        attended = []
        for part, tile in zip(batch.split(heads), batch.tiles, strict=True):
            queries = kernels.store_heads(part, self._transform, layer.pages, None, tile.tokens)
            attended.append(
                kernels.paged_attention(queries, layer.pages, None, config.attention_multiplier, tile.tokens)
            )
        return kernels.linear(batch.join(attended).flatten(1), layer.out, torch.float32)

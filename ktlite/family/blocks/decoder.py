"""The pre-norm transformer. Its residual is float32, and each update is added by the norm that follows it."""

from collections.abc import Callable, Generator, Sequence

import torch
from torch import Tensor

from ktlite.family.batch import Batch, Tile
from ktlite.family.blocks.norm import Norm, NormShape
from ktlite.family.blocks.parts import Parts, Tensors
from ktlite.family.blocks.vocabulary import Vocabulary
from ktlite.family.contract import DraftHead, Numerics
from ktlite.family.vision.encoder import Encoder

Mixer = Callable[[Tensor, Tile], Tensor]  # attention of any kind. It is given one tile after another
Mlp = Callable[[Tensor, Batch], Tensor]

_NORMS = ("input_layernorm", "post_attention_layernorm")


def layer_norms(shape: NormShape, hidden: int, name: str) -> Tensors:
    """The tensors that a `DecoderLayer` has beside those of its mixer and its MLP."""
    return {f"{name}.{norm}.weight": shape.expected(hidden) for norm in _NORMS}


class DecoderLayer:
    def __init__(self, parts: Parts, norm: NormShape, name: str, mixer: Mixer, mlp: Mlp) -> None:
        self.mixer_norm, self._mlp_norm = (Norm(parts, norm, f"{name}.{each}") for each in _NORMS)
        self.mixer = mixer
        self.mlp = mlp

    def __call__(self, residual: Tensor, update: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """The residual and the MLP's update, which is still to be added."""
        residuals = []
        inputs = []
        for tile, own_residual, own_update in zip(batch.tiles, batch.split(residual), batch.split(update), strict=True):
            own_residual, x = self.mixer_norm.add(own_residual, own_update)
            own_residual, x = self._mlp_norm.add(own_residual, self.mixer(x, tile))
            residuals.append(own_residual)
            inputs.append(x)
        residual = batch.join(residuals)
        x = batch.join(inputs)
        del residuals, inputs
        return residual, self.mlp(x, batch)


class Decoder:
    """A whole model, as the engine asks for one."""

    draft_head: DraftHead | None = None

    def __init__(
        self, vocabulary: Vocabulary, layers: Sequence[DecoderLayer], final_norm: Norm, encoder: Encoder | None = None
    ) -> None:
        self.encoder = encoder
        self.vocabulary = vocabulary
        self.layers = layers
        self.final_norm = final_norm

    def forward(self, batch: Batch) -> Generator[None, None, Tensor]:
        update = self.vocabulary.embed(batch.ids)
        if self.encoder:
            for tile, embedded in zip(batch.tiles, batch.split(update), strict=True):
                tile.put_images(embedded)
            del embedded  # or this view would keep all the embeddings through the pass
        residual = torch.zeros_like(update)
        for layer in self.layers:
            residual, update = layer(residual, update, batch)
            yield
        return self.final_norm.add(residual, update)[1]

    def logits(self, hidden: Tensor) -> Tensor:
        return self.vocabulary.logits(hidden)


def chunk_token_bytes(hidden: int, widest_mlp: int, numerics: Numerics) -> int:
    """For a `Footprint`: a layer's residual and update, and its new residual and input, by tile and joined."""
    return hidden * 16 + (2 * hidden + widest_mlp) * numerics.activations.itemsize

"""From tokens to vectors, and from vectors to logits."""

from collections.abc import Container
from dataclasses import dataclass

import torch
from torch import Tensor

from ktlite.checkpoint import Checkpoint
from ktlite.checkpoint.checkpoint import Expected
from ktlite.family.blocks.parts import Parts, Tensors
from ktlite.family.weights import embedding_bytes


@dataclass(frozen=True)
class VocabularyShape:
    size: int
    hidden: int
    embedding: str = "model.embed_tokens"
    head: str | None = "lm_head"  # None if it is tied to the embedding

    def tensors(self) -> Tensors:
        return {f"{name}.weight": Expected((self.size, self.hidden)) for name in (self.embedding, self.head) if name}

    def untied_bytes(self, checkpoint: Checkpoint) -> int:
        """For a `Footprint`."""
        return embedding_bytes(checkpoint, self.embedding) if self.head else 0


def head_unless_tied(name: str, is_tied: bool, stored: Container[str]) -> str | None:
    """As in transformers, a head that is `stored` counts whatever the config says: a fine-tune may have untied it."""
    return None if is_tied and f"{name}.weight" not in stored else name


class Vocabulary:
    def __init__(self, parts: Parts, shape: VocabularyShape) -> None:
        self._kernels = parts.kernels
        self._embedding = parts.weights.embedding(shape.embedding)
        self._head = parts.weights.matrix(shape.head) if shape.head else self._embedding

    def embed(self, ids: Tensor) -> Tensor:
        return self._kernels.look_up(ids, self._embedding).float()

    def logits(self, hidden: Tensor) -> Tensor:
        return self._kernels.linear(hidden, self._head, torch.float32)

"""What the engine asks of a model family. Its `model` module has `describe(checkpoint, speculate)`."""

from collections.abc import Generator
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from gpu_attention.kernels import Kernels
from ktlite.errors import ConfigError
from ktlite.family.batch import Batch
from ktlite.family.state import State, StateLayout
from ktlite.family.weights import WeightReader

Kind = TypeVar("Kind", bound=str)


class Numerics(NamedTuple):
    activations: torch.dtype
    rounded_cache: bool  # as the model was trained, where it was


PRECISIONS = {"fast": Numerics(torch.bfloat16, True), "reference": Numerics(torch.float32, False)}


@dataclass(frozen=True)
class ExpertShape:
    layers: int
    per_layer: int
    top_k: int
    hidden: int
    inter: int
    limit: float  # SwiGLU's clamp, or infinity
    table_layers: int = 0  # the first of the layers, which route by a table on the token id
    draft_layers: int = 0  # the last of the layers, which belong to a draft head

    @property
    def count(self) -> int:
        return self.layers * self.per_layer

    @property
    def expert_bytes(self) -> int:
        """Three matrices of 4-bit codes, with a byte of scale for each 32."""
        return 3 * self.hidden * self.inter * 17 // 32


class Footprint(NamedTuple):
    """Device memory, in bytes, beside the routed experts and the state."""

    weights: int
    per_chunk_token: int  # activations that last a whole layer
    per_tile_token: int  # attention's scratch


class Drafts(NamedTuple):
    """Each has a row for each token of the draft head's input."""

    tokens: Tensor
    confidence: Tensor  # the log-odds that a draft is right if those before it are
    logits: Tensor


class DraftHead(Protocol):
    """It keeps up with the model by itself, in each forward pass that is `for_drafts`."""

    width: int  # drafts for each sequence
    window: int  # how many of the latest tokens it must have kept up with, to draft well

    def inputs(self, token: int) -> list[int]:
        """What to feed, from the position of a sequence's newest token, which the model has not yet seen."""

    def draft(self, batch: Batch) -> Drafts: ...


class Model(Protocol):
    @property
    def draft_head(self) -> DraftHead | None: ...

    def forward(self, batch: Batch) -> Generator[None, None, Tensor]:
        """Pauses after each layer, and returns the head's input [T, D]."""

    def logits(self, hidden: Tensor) -> Tensor:
        """float32 [T, vocabulary]"""


def choose_draft_head(available: Kind | None, speculate: str) -> Kind | None:
    """The checkpoint's own head, if the `speculate` setting wants it."""
    if speculate not in ("auto", "off", "lookup", available):
        raise ConfigError(f"This checkpoint has no draft head for --speculate {speculate}. Use --speculate auto.")
    return available if speculate in ("auto", available) else None


class Architecture(Protocol):
    """A verified checkpoint, of which only the headers have been read."""

    name: str
    vocab_size: int
    max_positions: int
    experts: ExpertShape
    draft_head: str | None  # the kind that will be loaded
    notices: tuple[str, ...]  # what the user should know about how it is run

    def state_layout(self, numerics: Numerics) -> StateLayout: ...

    def footprint(self, numerics: Numerics) -> Footprint: ...

    def read_expert(self, layer: int, expert: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """MXFP4 codes and scales of the gate, up and down matrices. Many threads call this at once."""

    def load(self, weights: WeightReader, kernels: Kernels, state: State, numerics: Numerics) -> Model: ...

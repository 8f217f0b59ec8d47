"""What the engine asks of a model family. Its `model` module has `describe(checkpoint, speculate)`."""

from collections.abc import Generator
from typing import NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from cpu_experts.formats import Quantized
from gpu_attention.attention.kv_cache import FP8_PAGES
from gpu_attention.kernels import Kernels
from ktlite.errors import ConfigError
from ktlite.family.batch import Batch
from ktlite.family.experts import ExpertShape
from ktlite.family.state import State, StateLayout
from ktlite.family.weights import WeightReader

Kind = TypeVar("Kind", bound=str)


class Numerics(NamedTuple):
    activations: torch.dtype
    rounded_cache: bool  # as the model was trained, where it was
    fp8_cache: bool = False  # keys and values in FP8, which the user chose

    @property
    def kv_dtype(self) -> torch.dtype:
        """Of the pages of grouped-query attention."""
        return FP8_PAGES if self.fp8_cache else self.activations


PRECISIONS = {"fast": Numerics(torch.bfloat16, True), "reference": Numerics(torch.float32, False)}


class Footprint(NamedTuple):
    """Device memory, in bytes, beside the routed experts and the state."""

    weights: int
    per_chunk_token: int  # activations that last a whole layer
    per_tile_token: int  # attention's scratch
    embedding: int  # the part of `weights` that is only looked up, and so can stay in RAM. 0 if it is the head too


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
        """Pauses after each layer, and returns the head's input [T, D].

        A row that its tile does not need may hold anything that is finite only if the token's pages are.
        """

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
    conversion: str  # a sentence about the weights that are not used as stored; empty if all are

    def state_layout(self, numerics: Numerics) -> StateLayout: ...

    def footprint(self, numerics: Numerics) -> Footprint: ...

    def read_expert(self, layer: int, expert: int) -> list[Quantized]:
        """The gate, up and down matrices, in the formats that `experts` gives the layer. Called by many threads."""

    def load(self, weights: WeightReader, kernels: Kernels, state: State, numerics: Numerics) -> Model: ...

"""The shape of a model's routed experts, and the size classes into which their formats sort them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from cpu_experts.activation import Activation
from cpu_experts.layout import ExpertFormats, ExpertLayout

_LEAST_SLICE = 32  # channels; the products take no fewer at a time


@dataclass(frozen=True)
class SizeClass:
    """The layers whose experts have the same formats, and so can take each other's slots."""

    formats: ExpertFormats
    layers: tuple[int, ...]
    count: int  # of experts
    expert_bytes: int


@dataclass(frozen=True)
class ExpertShape:
    """Across layers an expert is numbered layer × `per_layer` + its number in the layer.

    A draft head's layers may have fewer experts, and then leave some of those numbers unused.
    """

    formats: tuple[ExpertFormats, ...]  # of each layer
    per_layer: int
    top_k: int
    hidden: int
    inter: int
    activation: Activation
    table_layers: int = 0  # the first of the layers, which route by a table on the token id
    draft_layers: int = 0  # the last of the layers, which belong to a draft head
    draft_per_layer: int | None = None  # where those layers differ from the others
    draft_top_k: int | None = None
    dense_layers: tuple[int, ...] = ()  # the model's layers without experts, which no other field counts
    slices: int = 1  # the pools that an expert is cut between. The plan and the store set it

    @property
    def layers(self) -> int:
        return len(self.formats)

    @property
    def layer_numbers(self) -> tuple[int, ...]:
        """By which users know the layers, since the dense ones count for those too."""
        return tuple(layer for layer in range(self.layers + len(self.dense_layers)) if layer not in self.dense_layers)

    @property
    def main_layers(self) -> int:
        return self.layers - self.draft_layers

    @property
    def count(self) -> int:
        return sum(self.layer_counts)

    @cached_property
    def layer_counts(self) -> tuple[int, ...]:
        """How many experts each layer has."""
        return (self.per_layer,) * self.main_layers + (self.draft_per_layer or self.per_layer,) * self.draft_layers

    def top_k_of(self, layer: int) -> int:
        return self.top_k if layer < self.main_layers else self.draft_top_k or self.top_k

    @property
    def most_choices(self) -> int:
        """The largest top-k of any layer."""
        return max(self.top_k, self.top_k_of(self.layers - 1))

    @cached_property
    def classes(self) -> tuple[SizeClass, ...]:
        """In the order of their first layers."""
        classes = []
        for formats in dict.fromkeys(self.formats):
            layers = tuple(layer for layer, own in enumerate(self.formats) if own == formats)
            size = formats.expert_bytes(self.hidden, self.inter, self.slices)
            classes.append(SizeClass(formats, layers, sum(self.layer_counts[layer] for layer in layers), size))
        return tuple(classes)

    @cached_property
    def class_of_layer(self) -> tuple[int, ...]:
        """Indexes into `classes`."""
        return tuple(map([each.formats for each in self.classes].index, self.formats))

    def class_of_expert(self) -> np.ndarray:
        """For each number, an index into `classes`, or -1 if no expert has it."""
        exists = np.arange(self.per_layer) < np.array(self.layer_counts)[:, None]
        return np.where(exists, np.array(self.class_of_layer)[:, None], -1).reshape(-1)

    @cached_property
    def total_bytes(self) -> int:
        return self.bytes_of([each.count for each in self.classes])

    @cached_property
    def mean_bytes(self) -> int:
        """Of one expert. A draft head's are left out, so that this does not depend on whether it is loaded."""
        sizes = [self.classes[index].expert_bytes for index in self.class_of_layer[: self.main_layers]]
        return sum(sizes) // len(sizes)

    @property
    def slice_unit(self) -> int:
        """A pool's slice is a multiple of this many channels, because no block of a down matrix can be cut."""
        return math.lcm(_LEAST_SLICE, *(each.formats.down.block for each in self.classes))

    def bytes_of(self, counts: Sequence[int]) -> int:
        """Of so many experts of each class."""
        return sum(count * each.expert_bytes for count, each in zip(counts, self.classes, strict=True))

    def slot_bytes(self, hot: Sequence[int], staging: int) -> int:
        """The device memory for so many hot slots of each class, and for staging slots that any class can use."""
        if staging and len(self.classes) > 1:
            staging += 1  # each class rounds their start up to a whole slot of its own
        return self.bytes_of(hot) + staging * max(each.expert_bytes for each in self.classes)

    def in_slices(self, widths: Sequence[int]) -> "ExpertShape":
        """With the sizes that experts have once they are cut, since each slice has its own copy of any row scales."""
        return replace(self, slices=len(widths))

    def layouts(self, widths: tuple[int, ...]) -> list[ExpertLayout]:
        """Of each class, cut into slices of these widths."""
        return [ExpertLayout(self.hidden, widths, self.activation, each.formats) for each in self.classes]

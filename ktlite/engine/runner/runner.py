"""The device's side of the engine, in one place."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from gpu_attention.kernels import Kernels
from gpu_attention.tokens import FEW_TOKENS, PADDING_LANE, PAGE_TOKENS
from ktlite.engine.runner.decode import Decoder, exhaust
from ktlite.engine.runner.drafting import Drafting
from ktlite.engine.runner.graphs import Graphs
from ktlite.engine.runner.images import Images
from ktlite.engine.runner.inputs import Inputs
from ktlite.engine.runner.prefill import SCORED_ROWS, Chunk, Prefiller
from ktlite.engine.runner.sampler import Sampler
from ktlite.experts.hybrid import HybridExperts
from ktlite.family.batch import SnapshotOrder
from ktlite.family.contract import Model
from ktlite.family.state import State
from ktlite.family.transfer import Uploader
from ktlite.family.vision import encoder_of
from ktlite.tables.look_ups import LookUps


class Runner:
    def __init__(
        self,
        model: Model,
        state: State,
        experts: HybridExperts,
        kernels: Kernels,
        uploader: Uploader,
        look_ups: LookUps | None,
        *,
        vocabulary: int,
        max_sequences: int,
        tile_tokens: int,
        speculate: str,
        reload: Callable[["Runner"], None],
    ) -> None:
        """`reload` fills the lasting tensors, and gives `load` a model."""
        self.state = state
        self.experts = experts
        self._uploader = uploader
        self.speculate = speculate
        self._reload = reload
        self._kernels = kernels
        self._look_ups = look_ups
        self._vocabulary = vocabulary
        self._tile_tokens = tile_tokens
        step_tokens = min(max_sequences, FEW_TOKENS) if speculate == "off" else FEW_TOKENS
        self._sizes = _batch_sizes(step_tokens, uploader.device)
        encoder = encoder_of(model)
        self.images = Images(encoder) if encoder else None
        self.load(model)

    def load(self, model: Model) -> None:
        """Nothing else may keep these parts, or they could not be unloaded."""
        state = self.state
        experts = self.experts
        uploader = self._uploader
        sizes = self._sizes
        graphs = Graphs()
        self.sampler = Sampler(self._vocabulary, sizes, len(state.page_table), uploader, graphs)
        head = model.draft_head
        inputs = partial(Inputs, state.page_table, experts.decode, uploader)
        self.drafting = Drafting(head, experts, self._kernels, inputs(), sizes, graphs) if head else None
        look_up = self._look_ups.decode if self._look_ups else None
        self.decoder = Decoder(model, experts, look_up, self.sampler, self.drafting, inputs(), sizes, graphs)
        self.prefiller = Prefiller(model, state, experts, self._look_ups, self.images, uploader, self._tile_tokens)

    def unload(self) -> None:
        """Wait for all queued work, and drop the model and its graphs, or what a failed `reload` has made of them."""
        self.experts.decode.end_burst()
        self.experts.slots.wait_until_queued()
        torch.get_device_module(self._uploader.device).synchronize()
        for part in ("sampler", "drafting", "decoder", "prefiller"):
            vars(self).pop(part, None)

    def reload(self) -> None:
        self._reload(self)

    @property
    def lasting_tensors(self) -> list[Tensor]:
        """The large ones that `unload` leaves, and that `reload` fills again."""
        return [self.experts.slots.memory, *self.state.tensors]

    def map_pages(self, lane: int, first: int, pages: Sequence[int]) -> None:
        """Page 0 follows them, so that a draft head that writes beyond a sequence's pages spoils no other's."""
        entries = np.zeros(self.state.page_table.shape[1] - first, np.int32)
        entries[: len(pages)] = pages
        self._uploader.send(entries, self.state.page_table[lane, first:])

    def save(self, order: SnapshotOrder) -> None:
        self.state.save(order)

    def restore(self, order: SnapshotOrder) -> None:
        self.state.restore(order)

    def warm_up(self) -> None:
        """On a GPU, before any request: compile every variant of every kernel."""
        self.decoder.warm_up(capture=False)
        if self.images:
            self.images.warm_up()
        # Any lane will do, for none has pages yet: all its writes go to page 0.
        lane = PADDING_LANE + 1
        longest = min(self.prefiller.tile_tokens, self.state.page_table.shape[1] * PAGE_TOKENS)
        vocabulary = self.sampler.logits.shape[1]
        for length in sorted({min(length, longest) for length in (1, 2, 4, 8, 16, 17, 128, longest)}):
            # So far from a prompt's end, its routing teaches the placement nothing.
            chunk = Chunk(lane, 0, [token % vocabulary for token in range(length)], following=1 << 30)
            hidden = exhaust(self.prefiller.forward([chunk]))[0]
            self.prefiller.score(hidden, [0] * min(length, SCORED_ROWS), 0)


def _batch_sizes(most: int, device: torch.device) -> list[int]:
    """A GPU pads to a power of two, which keeps graphs and kernel variants few. A CPU would pay for the padding."""
    if device.type == "cpu":
        return list(range(1, most + 1))
    return [1 << power for power in range((most - 1).bit_length() + 1)]

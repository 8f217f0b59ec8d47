"""DeepSeek-V4.1 as the engine sees it."""

from dataclasses import replace

from gpu_attention.attention.top_entries import SEGMENT
from gpu_attention.kernels import Kernels
from ktlite.checkpoint import Checkpoint
from ktlite.family.contract import Architecture, Footprint, Model, Numerics, choose_draft_head
from ktlite.family.state import State, StateLayout
from ktlite.family.vision import Vision
from ktlite.family.weights import WeightReader
from ktlite.models.deepseek.model import CommonArchitecture, unscaled_tensors
from ktlite.models.deepseek.parts import Parts
from ktlite.models.deepseek.tensors import DRAFT_PREFIX
from ktlite.models.deepseek_v41.config import Config, TextConfig
from ktlite.models.deepseek_v41.engram import EngramDescription
from ktlite.models.deepseek_v41.layout import state_layout
from ktlite.models.deepseek_v41.network import Network
from ktlite.models.deepseek_v41.tensors import draft_tensors, expected_tensors
from ktlite.models.deepseek_v41.vision import VISION, V41Tower, image_prefixes


class DeepSeekV41(CommonArchitecture):
    name = "DeepSeek-V4.1"

    def __init__(self, checkpoint: Checkpoint, speculate: str) -> None:
        self._config = config = checkpoint.settings(Config).text_config
        draft = choose_draft_head(_stored_head(checkpoint, config), speculate)
        self._engram = EngramDescription(checkpoint, config)
        unscaled = unscaled_tensors(checkpoint)
        expected = expected_tensors(config, unscaled) | self._engram.tensors
        if draft:
            expected |= draft_tensors(config, unscaled)
        checkpoint.verify(expected, skipped=(DRAFT_PREFIX, *image_prefixes(config)))
        super().__init__(checkpoint, config, draft, expected.keys() - self._engram.table_names)
        self.tables = self._engram.tables()
        self.vision = Vision(checkpoint, VISION, V41Tower)
        if draft:
            self.experts = replace(
                self.experts,
                draft_per_layer=config.dspark_n_routed_experts,
                draft_top_k=config.dspark_num_experts_per_tok,
            )

    def state_layout(self, numerics: Numerics) -> StateLayout:
        layout = state_layout(self._config, numerics, with_drafts=self.draft_head is not None)
        return replace(layout, rings={**layout.rings, **self._engram.rings})

    def footprint(self, numerics: Numerics) -> Footprint:
        config = self._config
        common = self._footprint(numerics, further_states=0)
        choices = 4 * (2 * config.index_topk + config.candidate_topk_blocks)
        selection = 8 * SEGMENT + 16 * config.candidate_topk_blocks  # the blocks' scores and shortlists
        return common._replace(
            per_chunk_token=common.per_chunk_token + choices,
            per_tile_token=max(common.per_tile_token + selection, self._engram.scratch_bytes(numerics)),
        )

    def load(self, weights: WeightReader, kernels: Kernels, state: State, numerics: Numerics) -> Model:
        parts = Parts(self._config, weights, kernels, state)
        engram = self._engram.load(weights, kernels, state)
        encoder = self.vision.load(state.pages.device, numerics)
        with_drafts = self.draft_head is not None
        return Network(parts, self._config, engram, encoder, numerics.activations, with_drafts)


def _stored_head(checkpoint: Checkpoint, config: TextConfig) -> str | None:
    """The engine can number a draft block's experts only if a layer has as many."""
    is_stored = bool(config.draft_layers) and "mtp.0.main_proj.weight" in checkpoint.tensors
    return "dspark" if is_stored and config.dspark_n_routed_experts <= config.n_routed_experts else None


def describe(checkpoint: Checkpoint, speculate: str = "off") -> Architecture:
    return DeepSeekV41(checkpoint, speculate)

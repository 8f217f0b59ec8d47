"""Qwen3.5 MoE as the engine sees it."""

from cpu_experts.formats import Quantized
from gpu_attention.kernels import Kernels
from ktlite.checkpoint import Checkpoint
from ktlite.family.blocks.decoder import chunk_token_bytes
from ktlite.family.blocks.parts import Parts
from ktlite.family.contract import Architecture, Footprint, Model, Numerics, choose_draft_head
from ktlite.family.state import Ring, State, StateLayout
from ktlite.family.vision import Vision
from ktlite.family.weights import WeightReader
from ktlite.models.qwen3_5.config import Config
from ktlite.models.qwen3_5.network import Network
from ktlite.models.qwen3_5.tensors import TEXT_PREFIX, Shapes
from ktlite.models.qwen3_5.vision import VISUAL, QwenTower


class Qwen:
    name = "Qwen3.5 MoE"

    def __init__(self, checkpoint: Checkpoint, speculate: str) -> None:
        self._checkpoint = checkpoint
        tensors = checkpoint.tensors
        prefix = TEXT_PREFIX if any(name.startswith(TEXT_PREFIX) for name in tensors) else "model"
        self._shapes = shapes = Shapes(checkpoint.settings(Config), prefix, tensors)
        config = shapes.config
        has_mtp = "mtp.fc.weight" in tensors and config.mtp_num_hidden_layers in (None, 1)
        self.draft_head: str | None = choose_draft_head("mtp" if has_mtp else None, speculate)
        self._with_mtp = self.draft_head is not None
        self._routed = shapes.routed(self._with_mtp)
        dense = shapes.dense_tensors(self._with_mtp)
        expected = dense | self._routed.tensors(checkpoint)
        checkpoint.verify(expected, skipped=(VISUAL,) if self._with_mtp else (VISUAL, "mtp."))
        self._dense_bytes = sum(tensors[name].size for name in dense)
        self.vision = Vision(checkpoint, (VISUAL,), QwenTower)
        self.full_attention_width = len(config.full_layers) * config.num_attention_heads * config.head_dim
        self.vocab_size = config.vocab_size
        self.max_positions = config.rope.context(config.max_position_embeddings)
        self.experts = self._routed.describe(checkpoint)
        self.conversion = self._routed.conversion(checkpoint)

    def state_layout(self, numerics: Numerics) -> StateLayout:
        shapes = self._shapes
        paged_layers = shapes.config.full_layers
        rings = shapes.delta_net.rings(numerics)
        if self._with_mtp:
            paged_layers += (shapes.mtp_layer,)
            rings["outputs"] = Ring((shapes.mtp_layer,), 1, numerics.activations, shapes.config.hidden_size, reach=1)
        return StateLayout(shapes.attention.pages(paged_layers, numerics), rings, shapes.delta_net.running())

    def footprint(self, numerics: Numerics) -> Footprint:
        shapes = self._shapes
        config = shapes.config
        per_token = chunk_token_bytes(config.hidden_size, config.shared_expert_intermediate_size, numerics)
        scratch = max(shapes.delta_net.scratch_bytes(numerics), shapes.attention.scratch_bytes(numerics))
        return Footprint(self._dense_bytes, per_token, scratch, shapes.vocabulary.untied_bytes(self._checkpoint))

    def read_expert(self, layer: int, expert: int) -> list[Quantized]:
        return self._routed.read(self._checkpoint, layer, expert)

    def load(self, weights: WeightReader, kernels: Kernels, state: State, numerics: Numerics) -> Model:
        encoder = self.vision.load(state.pages.device, numerics)
        return Network(Parts(weights, kernels, state, numerics), self._shapes, encoder, self._with_mtp)


def describe(checkpoint: Checkpoint, speculate: str = "off") -> Architecture:
    return Qwen(checkpoint, speculate)

"""DeepSeek-V4 as the engine sees it."""

from cpu_experts.activation import Activation
from cpu_experts.formats import FORMATS, Quantized
from gpu_attention.kernels import Kernels
from ktlite.checkpoint import Checkpoint
from ktlite.checkpoint.checkpoint import FLOATS
from ktlite.family.contract import Architecture, Footprint, Model, Numerics, choose_draft_head
from ktlite.family.expert_weights import conversion_of, formats_of, read_matrix
from ktlite.family.experts import ExpertShape
from ktlite.family.state import State, StateLayout
from ktlite.family.weights import WeightReader
from ktlite.models.deepseek_v4.config import Config, DraftKind
from ktlite.models.deepseek_v4.layer import Parts
from ktlite.models.deepseek_v4.layout import state_layout
from ktlite.models.deepseek_v4.network import Network
from ktlite.models.deepseek_v4.tensors import DRAFT_PREFIX, EXPERT_MATRICES, draft_tensors, expected_tensors


class DeepSeekV4:
    name = "DeepSeek-V4"

    def __init__(self, checkpoint: Checkpoint, speculate: str) -> None:
        self._checkpoint = checkpoint
        self._config = config = checkpoint.settings(Config)
        self._draft = draft = choose_draft_head(_stored_head(checkpoint, config), speculate)
        self.draft_head: str | None = draft
        unscaled = {name for name, stored in checkpoint.tensors.items() if stored.dtype in (*FLOATS, *FORMATS)}
        expected = expected_tensors(config, unscaled)
        if draft:
            expected |= draft_tensors(config, draft, unscaled)
        checkpoint.verify(expected, skipped=(DRAFT_PREFIX,))
        dense = (name for name in expected.keys() & checkpoint.tensors.keys() if ".experts." not in name)
        self._dense_bytes = sum(checkpoint.tensors[name].size for name in dense)
        self.vocab_size = config.vocab_size
        self.max_positions = config.max_position_embeddings
        layers = range(config.draft_layers.stop if draft else config.num_hidden_layers)
        first_experts = [self._matrices(layer, 0) for layer in layers]
        self.conversion = conversion_of(checkpoint, first_experts)
        self.experts = ExpertShape(
            formats=tuple(formats_of(checkpoint, names) for names in first_experts),
            per_layer=config.n_routed_experts,
            top_k=config.num_experts_per_tok,
            hidden=config.hidden_size,
            inter=config.moe_intermediate_size,
            activation=Activation(config.swiglu_limit),
            table_layers=min(config.num_hash_layers, config.num_hidden_layers),
            draft_layers=len(config.draft_layers) if draft else 0,
        )

    def state_layout(self, numerics: Numerics) -> StateLayout:
        return state_layout(self._config, numerics, self._draft)

    def footprint(self, numerics: Numerics) -> Footprint:
        config = self._config
        size = numerics.activations.itemsize
        states = 7 if self._draft == "dspark" else 5  # four streams, the experts' input, and two for DSpark
        heads = config.num_attention_heads * config.head_dim
        return Footprint(
            weights=self._dense_bytes,
            per_chunk_token=config.hidden_size * (states * size + 4),  # with the experts' float32 output
            # Queries and their results, and two generations of streams.
            per_tile_token=(2 * heads + config.index_n_heads * config.index_head_dim + 12 * config.hidden_size) * size,
        )

    def read_expert(self, layer: int, expert: int) -> list[Quantized]:
        return [read_matrix(self._checkpoint, name) for name in self._matrices(layer, expert)]

    def load(self, weights: WeightReader, kernels: Kernels, state: State, numerics: Numerics) -> Model:
        return Network(Parts(self._config, weights, kernels, state), numerics.activations, self._draft)

    def _matrices(self, layer: int, expert: int) -> list[str]:
        return [f"{self._config.name_of(layer)}.ffn.experts.{expert}.{matrix}.weight" for matrix in EXPERT_MATRICES]


def _stored_head(checkpoint: Checkpoint, config: Config) -> DraftKind | None:
    if config.draft_layers and "mtp.0.main_proj.weight" in checkpoint.tensors:
        return "dspark"
    return "mtp" if len(config.draft_layers) == 1 and "mtp.0.e_proj.weight" in checkpoint.tensors else None


def describe(checkpoint: Checkpoint, speculate: str = "off") -> Architecture:
    return DeepSeekV4(checkpoint, speculate)

"""Granite MoE as the engine sees it."""

from cpu_experts.activation import Activation
from cpu_experts.formats import Quantized
from gpu_attention.kernels import Kernels
from gpu_attention.tokens import PAGE_TOKENS
from ktlite.checkpoint import Checkpoint
from ktlite.family.blocks.parts import Parts
from ktlite.family.blocks.vocabulary import VocabularyShape, head_unless_tied
from ktlite.family.contract import Architecture, Footprint, Model, Numerics, choose_draft_head
from ktlite.family.expert_weights import conversion_of, formats_of, read_matrix, read_stacked_expert
from ktlite.family.experts import ExpertShape
from ktlite.family.state import Field, State, StateLayout
from ktlite.family.weights import WeightReader
from ktlite.models.granite.config import Config
from ktlite.models.granite.network import Network
from ktlite.models.granite.tensors import dense_tensors, expert_matrices, expert_stacks, expert_tensors


class Granite:
    name = "Granite MoE"

    def __init__(self, checkpoint: Checkpoint, speculate: str) -> None:
        self.draft_head: str | None = choose_draft_head(None, speculate)
        self._checkpoint = checkpoint
        self._config = config = checkpoint.settings(Config)
        head = head_unless_tied("lm_head", config.tie_word_embeddings, checkpoint.tensors)
        self._vocabulary = VocabularyShape(config.vocab_size, config.hidden_size, head=head)
        self._stacked = expert_matrices(0, 0)[0] not in checkpoint.tensors
        dense = self._vocabulary.tensors() | dense_tensors(config)
        checkpoint.verify(dense | expert_tensors(config, self._stacked))
        self._dense_bytes = sum(checkpoint.tensors[name].size for name in dense)
        self.full_attention_width = config.num_hidden_layers * config.num_attention_heads * config.head_dim
        self.vocab_size = config.vocab_size
        self.max_positions = config.max_position_embeddings
        first_experts = [self._first_expert(layer) for layer in range(config.num_hidden_layers)]
        self.conversion = conversion_of(checkpoint, first_experts)
        self.experts = ExpertShape(
            formats=tuple(formats_of(checkpoint, names) for names in first_experts),
            per_layer=config.num_local_experts,
            top_k=config.num_experts_per_tok,
            hidden=config.hidden_size,
            inter=config.intermediate_size,
            activation=Activation(),
        )

    def state_layout(self, numerics: Numerics) -> StateLayout:
        config = self._config
        layers = tuple(range(config.num_hidden_layers))
        row = 2 * config.num_key_value_heads * config.head_dim
        return StateLayout({"keys_and_values": Field(layers, PAGE_TOKENS, numerics.kv_dtype, row)})

    def footprint(self, numerics: Numerics) -> Footprint:
        # Three float32 residuals or updates, and attention's input, heads and results.
        per_token = self._config.hidden_size * (12 + 6 * numerics.activations.itemsize)
        return Footprint(self._dense_bytes, per_token, 0, self._vocabulary.untied_bytes(self._checkpoint))

    def read_expert(self, layer: int, expert: int) -> list[Quantized]:
        if not self._stacked:
            return [read_matrix(self._checkpoint, name) for name in expert_matrices(layer, expert)]
        gate_and_up, down = expert_stacks(layer)
        return read_stacked_expert(self._checkpoint, gate_and_up, down, expert)

    def load(self, weights: WeightReader, kernels: Kernels, state: State, numerics: Numerics) -> Model:
        return Network(self._config, Parts(weights, kernels, state, numerics), self._vocabulary)

    def _first_expert(self, layer: int) -> list[str]:
        """The tensors that hold its gate, up and down."""
        if not self._stacked:
            return expert_matrices(layer, 0)
        gate_and_up, down = expert_stacks(layer)
        return [gate_and_up, gate_and_up, down]


def describe(checkpoint: Checkpoint, speculate: str = "off") -> Architecture:
    return Granite(checkpoint, speculate)

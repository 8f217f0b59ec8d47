"""What the engine sees alike in V4 and V4.1."""

from collections.abc import Iterable

from cpu_experts.activation import Activation
from cpu_experts.formats import FORMATS, Quantized
from ktlite.checkpoint import Checkpoint
from ktlite.checkpoint.checkpoint import FLOATS
from ktlite.family.contract import Footprint, Numerics
from ktlite.family.expert_weights import conversion_of, formats_of, read_matrix
from ktlite.family.experts import ExpertShape
from ktlite.family.weights import embedding_bytes
from ktlite.models.deepseek.config import CommonConfig
from ktlite.models.deepseek.tensors import EXPERT_MATRICES


class CommonArchitecture:
    def __init__(
        self, checkpoint: Checkpoint, config: CommonConfig, draft_head: str | None, loaded: Iterable[str]
    ) -> None:
        """The checkpoint has been verified. `loaded` names the tensors that will be read into memory."""
        self._checkpoint = checkpoint
        self._common = config
        self.draft_head = draft_head
        self.vocab_size = config.vocab_size
        self.max_positions = config.max_position_embeddings
        dense = (name for name in checkpoint.tensors.keys() & loaded if ".experts." not in name)
        self._dense_bytes = sum(checkpoint.tensors[name].size for name in dense)
        layers = range(config.draft_layers.stop if draft_head else config.num_hidden_layers)
        first_experts = [self._matrices(layer, 0) for layer in layers]
        self.conversion = conversion_of(checkpoint, first_experts)
        self.experts = ExpertShape(
            formats=tuple(formats_of(checkpoint, names) for names in first_experts),
            per_layer=config.n_routed_experts,
            top_k=config.num_experts_per_tok,
            hidden=config.hidden_size,
            inter=config.moe_intermediate_size,
            activation=Activation(config.swiglu_limit),
            table_layers=sum(map(config.routes_by_table, layers)),
            draft_layers=len(config.draft_layers) if draft_head else 0,
        )

    def read_expert(self, layer: int, expert: int) -> list[Quantized]:
        return [read_matrix(self._checkpoint, name) for name in self._matrices(layer, expert)]

    def _footprint(self, numerics: Numerics, further_states: int) -> Footprint:
        """A token has its four streams, the experts' input, and so many further vectors of that size."""
        config = self._common
        size = numerics.activations.itemsize
        heads = config.num_attention_heads * config.head_dim
        return Footprint(
            weights=self._dense_bytes,
            per_chunk_token=config.hidden_size * ((5 + further_states) * size + 4),  # with the experts' float32 output
            # Queries and their results, and two generations of streams.
            per_tile_token=(2 * heads + config.index_n_heads * config.index_head_dim + 12 * config.hidden_size) * size,
            embedding=embedding_bytes(self._checkpoint, "embed"),
        )

    def _matrices(self, layer: int, expert: int) -> list[str]:
        return [f"{self._common.name_of(layer)}.ffn.experts.{expert}.{matrix}.weight" for matrix in EXPERT_MATRICES]


def unscaled_tensors(checkpoint: Checkpoint) -> set[str]:
    """Those that need no `.scale` beside them."""
    return {name for name, stored in checkpoint.tensors.items() if stored.dtype in (*FLOATS, *FORMATS)}

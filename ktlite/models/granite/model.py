"""Granite MoE as the engine sees it."""

import math

from cpu_experts.formats import Q8_0, Quantized
from cpu_experts.layout import ExpertFormats
from gpu_attention.kernels import Kernels
from gpu_attention.tokens import PAGE_TOKENS
from ktlite.checkpoint import Checkpoint
from ktlite.checkpoint.checkpoint import Expected
from ktlite.family.contract import Architecture, Footprint, Model, Numerics, choose_draft_head
from ktlite.family.expert_weights import FLOATS_AS_Q8_0, halves, read_as_q8_0
from ktlite.family.experts import ExpertShape
from ktlite.family.state import Field, State, StateLayout
from ktlite.family.weights import WeightReader
from ktlite.models.granite.config import Config
from ktlite.models.granite.network import Network


class Granite:
    name = "Granite MoE"
    conversion = FLOATS_AS_Q8_0

    def __init__(self, checkpoint: Checkpoint, speculate: str) -> None:
        self.draft_head: str | None = choose_draft_head(None, speculate)
        self._checkpoint = checkpoint
        self._config = config = checkpoint.settings(Config)
        expected = _expected_tensors(config)
        checkpoint.verify(expected, skipped=("lm_head.weight",))  # some writers keep a tied head's copy
        dense = (name for name in expected if not name.endswith(("input_linear.weight", "output_linear.weight")))
        self._dense_bytes = sum(checkpoint.tensors[name].size for name in dense)
        self.vocab_size = config.vocab_size
        self.max_positions = config.max_position_embeddings
        self.experts = ExpertShape(
            formats=(ExpertFormats(Q8_0, Q8_0, Q8_0),) * config.num_hidden_layers,
            per_layer=config.num_local_experts,
            top_k=config.num_experts_per_tok,
            hidden=config.hidden_size,
            inter=config.intermediate_size,
            limit=math.inf,
        )

    def state_layout(self, numerics: Numerics) -> StateLayout:
        config = self._config
        layers = tuple(range(config.num_hidden_layers))
        row = 2 * config.num_key_value_heads * config.head_dim
        return StateLayout({"keys_and_values": Field(layers, PAGE_TOKENS, numerics.activations, row)})

    def footprint(self, numerics: Numerics) -> Footprint:
        # Three float32 residuals or updates, and attention's input, heads and results.
        per_token = self._config.hidden_size * (12 + 6 * numerics.activations.itemsize)
        return Footprint(self._dense_bytes, per_token, 0)

    def read_expert(self, layer: int, expert: int) -> list[Quantized]:
        name = f"model.layers.{layer}.block_sparse_moe"
        gate_and_up = read_as_q8_0(self._checkpoint, f"{name}.input_linear.weight", expert)
        return [*halves(gate_and_up), read_as_q8_0(self._checkpoint, f"{name}.output_linear.weight", expert)]

    def load(self, weights: WeightReader, kernels: Kernels, state: State, numerics: Numerics) -> Model:
        return Network(self._config, weights, kernels, state, numerics.activations)


def _expected_tensors(config: Config) -> dict[str, Expected]:
    hidden = config.hidden_size
    inter = config.intermediate_size
    experts = config.num_local_experts
    keys = config.num_key_value_heads * config.head_dim
    layer = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, hidden),
        "post_attention_layernorm": (hidden,),
        "block_sparse_moe.router.layer": (experts, hidden),
        "block_sparse_moe.input_linear": (experts, 2 * inter, hidden),
        "block_sparse_moe.output_linear": (experts, hidden, inter),
    }
    shapes: dict[str, tuple[int, ...]] = {"model.embed_tokens": (config.vocab_size, hidden), "model.norm": (hidden,)}
    if not config.tie_word_embeddings:
        shapes["lm_head"] = (config.vocab_size, hidden)
    for index in range(config.num_hidden_layers):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    return {f"{name}.weight": Expected(shape) for name, shape in shapes.items()}


def describe(checkpoint: Checkpoint, speculate: str = "off") -> Architecture:
    return Granite(checkpoint, speculate)

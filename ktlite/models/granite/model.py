"""Granite MoE as the engine sees it."""

import math

import numpy as np

from cpu_experts.quantize import quantize_mxfp4
from gpu_attention.kernels import Kernels
from gpu_attention.tokens import PAGE_TOKENS
from ktlite.checkpoint import Checkpoint
from ktlite.checkpoint.checkpoint import Expected
from ktlite.family.contract import Architecture, ExpertShape, Footprint, Model, Numerics, choose_draft_head
from ktlite.family.state import Field, State, StateLayout
from ktlite.family.weights import WeightReader, not_finite
from ktlite.models.granite.config import Config
from ktlite.models.granite.network import Network


class Granite:
    """Each expert is held as two roundings side by side, which count half each. One alone would cost 5 to 10%."""

    name = "Granite MoE"
    notices: tuple[str, ...] = (
        "The experts are quantised to MXFP4 while loading, which raises the default model's perplexity by 1 to 3%.",
    )

    def __init__(self, checkpoint: Checkpoint, speculate: str) -> None:
        self.draft_head: str | None = choose_draft_head(None, speculate)
        self._checkpoint = checkpoint
        self._config = config = checkpoint.settings(Config)
        expected = _expected_tensors(config)
        checkpoint.verify(expected, skipped=("lm_head.weight",))  # some writers keep a tied head's copy
        self._dense_bytes = sum(checkpoint.tensors[name].size for name in expected if "put_linear" not in name)
        self.vocab_size, self.max_positions = config.vocab_size, config.max_position_embeddings
        self.experts = ExpertShape(
            layers=config.num_hidden_layers,
            per_layer=config.num_local_experts,
            top_k=config.num_experts_per_tok,
            hidden=config.hidden_size,
            inter=2 * config.intermediate_size,
            limit=math.inf,
        )

    def state_layout(self, numerics: Numerics) -> StateLayout:
        config = self._config
        layers, row = tuple(range(config.num_hidden_layers)), 2 * config.num_key_value_heads * config.head_dim
        return StateLayout({"keys_and_values": Field(layers, PAGE_TOKENS, numerics.activations, row)})

    def footprint(self, numerics: Numerics) -> Footprint:
        # Three float32 residuals or updates, and attention's input, heads and results.
        per_token = self._config.hidden_size * (12 + 6 * numerics.activations.itemsize)
        return Footprint(self._dense_bytes, per_token, 0)

    def read_expert(self, layer: int, expert: int) -> list[tuple[np.ndarray, np.ndarray]]:
        (codes, scales), down = (self._quantize(name, expert) for name in _expert_tensors(layer))
        gate, up = zip(np.split(codes, 2, axis=1), np.split(scales, 2, axis=1), strict=True)
        # The second rounding's channels follow the first's: as rows of gate and up, and as columns of down.
        return [
            (np.concatenate(codes, axis), np.concatenate(scales, axis))
            for (codes, scales), axis in ((gate, 0), (up, 0), (down, 1))
        ]

    def load(self, weights: WeightReader, kernels: Kernels, state: State, numerics: Numerics) -> Model:
        return Network(self._config, weights, kernels, state, numerics.activations)

    def _quantize(self, name: str, expert: int) -> tuple[np.ndarray, np.ndarray]:
        try:
            return quantize_mxfp4(self._floats(name, expert))
        except ValueError as error:
            raise not_finite(self._checkpoint, name) from error

    def _floats(self, name: str, expert: int) -> np.ndarray:
        data, dtype = self._checkpoint.read(name, expert), self._checkpoint.tensors[name].dtype
        values = data.view({"BF16": np.uint16, "F16": np.float16, "F32": np.float32}[dtype])
        return values.astype(np.float32) if dtype == "F16" else values


def _expert_tensors(layer: int) -> list[str]:
    return [f"model.layers.{layer}.block_sparse_moe.{part}_linear.weight" for part in ("input", "output")]


def _expected_tensors(config: Config) -> dict[str, Expected]:
    hidden, inter, experts = config.hidden_size, config.intermediate_size, config.num_local_experts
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

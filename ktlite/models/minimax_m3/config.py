"""The keys of MiniMax-M3's config that shape its text model, as MiniMax writes them and as transformers does."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from msgspec import Meta, Struct

from ktlite.checkpoint.safetensors.quantization import Quantization
from ktlite.checkpoint.settings import agreed
from ktlite.family.blocks.config import MoeConfig, Size, Width
from ktlite.family.blocks.rope_config import Positive, Rope

Flags = list[Literal[0, 1]]  # one for each layer
# The limits of the indexer's kernels.
BlockSize = Literal[2, 4, 8, 16, 32, 64, 128]
IndexWidth = Annotated[int, Meta(gt=0, le=128)]
BlockCount = Annotated[int, Meta(gt=0, le=128)]

_DEFAULT_ROPE_BASE = 5e6


class Indexer(NamedTuple):
    head_dim: int
    block_tokens: int
    top_k: int  # blocks in all
    local: int  # of those, the latest


class SparseAttention(Struct, frozen=True):
    sparse_attention_freq: Flags | None = None
    sparse_disable_index_value: Flags | None = None
    sparse_num_index_heads: Size | None = None
    sparse_index_dim: IndexWidth | None = None
    sparse_block_size: BlockSize | None = None
    sparse_topk_blocks: BlockCount | None = None
    sparse_local_block: BlockCount | None = None

    fixed: ClassVar[dict[str, Any]] = {"use_sparse_attention": True, "sparse_score_type": "max", "sparse_init_block": 0}


class TextConfig(MoeConfig, frozen=True, kw_only=True):
    dense_intermediate_size: Width
    shared_intermediate_size: Width
    routed_scaling_factor: Positive
    # Whichever it names, the activation is the one of these two numbers. transformers writes silu.
    hidden_act: Literal["swigluoai", "silu"] = "swigluoai"
    swiglu_alpha: Positive = 1.702
    swiglu_limit: Positive = 7.0
    rotary_dim: Size | None = None
    moe_layer_freq: Flags | None = None
    sparse_attention_config: SparseAttention = SparseAttention()

    # transformers' names for the last two.
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None
    layer_types: list[Literal["full_attention", "indexed_attention"]] | None = None
    index_n_heads: Size | None = None
    index_head_dim: IndexWidth | None = None
    index_block_size: BlockSize | None = None
    index_topk_blocks: BlockCount | None = None
    index_local_blocks: BlockCount | None = None

    fixed: ClassVar[dict[str, Any]] = {
        "use_gemma_norm": True,
        "use_qk_norm": True,
        "qk_norm_type": "per_head",
        "attention_output_gate": False,
        "scoring_func": "sigmoid",
        "use_routing_bias": True,
        "n_shared_experts": 1,
    }
    harmless: ClassVar = ("use_mtp", "num_mtp_modules", "num_nextn_predict_layers")  # no release has a draft head

    def __post_init__(self) -> None:
        super().__post_init__()
        _ = self.rope  # it refuses spellings that disagree
        if not self.moe_layers:
            raise ValueError("moe_layer_freq leaves no layer with experts")
        if self.sparse_layers:
            self._check_indexer()

    @property
    def rope(self) -> Rope:
        """A config with `rope_parameters` is transformers', which saves a `rotary_dim` but goes by the factor alone."""
        return self.resolve_rope(None if self.rope_parameters else self.rotary_dim, _DEFAULT_ROPE_BASE)

    @property
    def moe_layers(self) -> list[int]:
        kinds = _as_flags(self.mlp_layer_types, "sparse")
        return self._flagged({"moe_layer_freq": self.moe_layer_freq, "mlp_layer_types": kinds}, default=True)

    @property
    def sparse_layers(self) -> list[int]:
        flags = self.sparse_attention_config.sparse_attention_freq
        kinds = _as_flags(self.layer_types, "indexed_attention")
        return self._flagged({"sparse_attention_freq": flags, "layer_types": kinds}, default=False)

    @property
    def indexer(self) -> Indexer:
        """Of the sparse layers."""
        sparse = self.sparse_attention_config
        return Indexer(
            agreed({"sparse_index_dim": sparse.sparse_index_dim, "index_head_dim": self.index_head_dim}),
            agreed({"sparse_block_size": sparse.sparse_block_size, "index_block_size": self.index_block_size}),
            agreed({"sparse_topk_blocks": sparse.sparse_topk_blocks, "index_topk_blocks": self.index_topk_blocks}),
            agreed({"sparse_local_block": sparse.sparse_local_block, "index_local_blocks": self.index_local_blocks}),
        )

    def _flagged(self, spellings: dict[str, Any], default: bool) -> list[int]:
        for key, flags in spellings.items():
            if flags is not None and len(flags) != self.num_hidden_layers:
                raise ValueError(f"{key} has {len(flags)} entries for {self.num_hidden_layers} layers")
        flags = agreed(spellings) if any(spellings.values()) else [default] * self.num_hidden_layers
        return [layer for layer, flag in enumerate(flags) if flag]

    def _check_indexer(self) -> None:
        sparse = self.sparse_attention_config
        heads = {"sparse_num_index_heads": sparse.sparse_num_index_heads, "index_n_heads": self.index_n_heads}
        agreed(heads | {"num_key_value_heads": self.num_key_value_heads})  # each chooses for one KV head
        if self.indexer.local > self.indexer.top_k:
            raise ValueError("sparse_local_block exceeds sparse_topk_blocks")
        if self.indexer.head_dim < self.rope.channels:
            raise ValueError(f"sparse_index_dim is less than the {self.rope.channels} channels that RoPE rotates")
        without_values = self._flagged({"sparse_disable_index_value": sparse.sparse_disable_index_value}, default=True)
        if not set(self.sparse_layers) <= set(without_values):
            raise ValueError("sparse_disable_index_value gives an indexer values, which is not supported")


class Config(Struct, frozen=True):
    text_config: TextConfig
    num_hidden_layers: Size | None = None
    tie_word_embeddings: bool = False
    quantization_config: Quantization | None = None

    fixed: ClassVar[dict[str, Any]] = {"num_reward_heads": 0}
    # To text. Images have their own view of these.
    harmless: ClassVar = (
        "vision_*",
        "image_*",
        "img_*",
        "video_*",
        "*projector_*",
        "process_image_mode",
        "merged_hidden_size",
    )

    def __post_init__(self) -> None:
        layers = self.text_config.num_hidden_layers
        agreed({"text_config.num_hidden_layers": layers, "num_hidden_layers": self.num_hidden_layers})

    @property
    def is_tied(self) -> bool:
        return self.tie_word_embeddings or self.text_config.tie_word_embeddings


def _as_flags(kinds: Sequence[str] | None, flagged: str) -> list[bool] | None:
    return None if kinds is None else [kind == flagged for kind in kinds]

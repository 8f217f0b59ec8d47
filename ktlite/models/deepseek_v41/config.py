"""The keys of DeepSeek-V4.1's config that shape the model."""

from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct, field

from ktlite.models.deepseek.config import MOST_DRAFTS, CommonConfig, Count, Quantization, Size

FP8_BLOCK = 32

Blocks = Annotated[int, Meta(gt=0, multiple_of=FP8_BLOCK)]


class TextConfig(CommonConfig, frozen=True, kw_only=True, dict=True):
    """An *owner* is a layer that makes entries and keys, for itself and for the layers up to the next owner."""

    fp8_block: ClassVar[int] = FP8_BLOCK

    hidden_size: Blocks
    head_dim: Annotated[Blocks, Meta(le=512)]
    qk_rope_head_dim: Annotated[int, Meta(gt=0, multiple_of=2)]
    q_lora_rank: Blocks
    o_lora_rank: Blocks
    index_head_dim: Annotated[Blocks, Meta(le=128)]
    moe_intermediate_size: Blocks

    given_ratios: tuple[Literal[0, 1, 2], ...] = field(name="compress_ratios")
    kv_source_layer_ids: tuple[Count, ...]  # the owners
    index_source_layer_ids: tuple[Count, ...]  # the layers that run an indexer
    candidate_source_layer_id: int = -1  # the indexer whose best blocks limit all later ones; negative for none
    candidate_topk_blocks: Count = 0
    candidate_block_size: Count = 0

    engram_layer_ids: tuple[Count, ...] = ()
    engram_num_embeddings: tuple[Size, ...] = ()  # the rows of each of those layers' tables
    engram_max_ngram_size: Count = 0
    engram_vocab_size: Count = 0
    engram_n_heads: Count = 0
    engram_head_dim: Count = 0
    engram_pad_token_id: Count = 0
    engram_compressed_vocab_size: Count = 0

    # A checkpoint without draft blocks has zeros here.
    dspark_block_size: Annotated[int, Meta(ge=0, le=MOST_DRAFTS)] = MOST_DRAFTS
    dspark_markov_rank: Count = 256
    dspark_n_routed_experts: Count = 0
    dspark_num_experts_per_tok: Count = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        for key in ("kv_source_layer_ids", "index_source_layer_ids", "engram_layer_ids"):
            self._check_layers(key)
        if self.qk_rope_head_dim > min(self.head_dim, self.index_head_dim):
            raise ValueError("qk_rope_head_dim exceeds head_dim or index_head_dim")
        self._check_sources()
        if self.candidate_layer is not None:
            self._check_candidates(self.candidate_layer)
        if self.engram_layer_ids:
            self._check_engram()
        if self.draft_layers:
            self._check_drafts()

    @property
    def compress_ratios(self) -> tuple[int, ...]:
        return self.given_ratios

    @property
    def candidate_layer(self) -> int | None:
        return self.candidate_source_layer_id if self.candidate_source_layer_id >= 0 else None

    def owner_of(self, layer: int) -> int | None:
        """The layer whose entries and keys this one reads, if it compresses."""
        if not self.compress_ratios[layer]:
            return None
        return max((owner for owner in self.kv_source_layer_ids if owner <= layer), default=None)

    def experts_in(self, layer: int) -> int:
        return self.n_routed_experts if layer < self.num_hidden_layers else self.dspark_n_routed_experts

    def _check_layers(self, key: str) -> None:
        layers = list(getattr(self, key))
        if layers != sorted(set(layers)) or not set(layers) <= set(range(self.num_hidden_layers)):
            raise ValueError(f"{key} must rise, and lie below num_hidden_layers")

    def _check_sources(self) -> None:
        if not set(self.kv_source_layer_ids) <= set(self.index_source_layer_ids):
            raise ValueError("each of kv_source_layer_ids must be among index_source_layer_ids")
        if not set(self.index_source_layer_ids) <= set(self.layers_of(1, 2)):
            raise ValueError("index_source_layer_ids names a layer that has 0 in compress_ratios")
        for layer in self.layers_of(1, 2):
            owner = self.owner_of(layer)
            if owner is None or self.compress_ratios[owner] != self.compress_ratios[layer]:
                raise ValueError(
                    f"kv_source_layer_ids has no layer whose ratio in compress_ratios serves layer {layer}"
                )

    def _check_candidates(self, layer: int) -> None:
        if layer not in self.index_source_layer_ids or layer < max(self.kv_source_layer_ids):
            raise ValueError(
                "candidate_source_layer_id must run an indexer, at or after the last of kv_source_layer_ids"
            )
        if self.candidate_block_size not in (1, 2, 4, 8, 16, 32, 64):
            raise ValueError("candidate_block_size must be a power of two, up to 64")
        if not 2 <= self.candidate_topk_blocks <= 4096:
            raise ValueError("candidate_topk_blocks must lie between 2 and 4096")

    def _check_engram(self) -> None:
        if len(self.engram_num_embeddings) != len(self.engram_layer_ids):
            raise ValueError("engram_num_embeddings must have a number for each of engram_layer_ids")
        if self.engram_max_ngram_size < 2:
            raise ValueError("engram_max_ngram_size must be at least 2")
        for key in ("engram_vocab_size", "engram_n_heads", "engram_head_dim", "engram_compressed_vocab_size"):
            if not getattr(self, key):
                raise ValueError(f"{key} must be positive")
        if self.engram_head_dim % FP8_BLOCK:
            raise ValueError(f"engram_head_dim must be a multiple of {FP8_BLOCK}")
        if self.engram_pad_token_id >= self.vocab_size:
            raise ValueError("engram_pad_token_id is outside the vocabulary")

    def _check_drafts(self) -> None:
        self._check_layers("dspark_target_layer_ids")
        for key in ("dspark_block_size", "dspark_markov_rank", "dspark_target_layer_ids", "dspark_num_experts_per_tok"):
            if not getattr(self, key):
                raise ValueError(f"{key} must be set, since compress_ratios has draft blocks")
        if self.dspark_num_experts_per_tok > self.dspark_n_routed_experts:
            raise ValueError("dspark_num_experts_per_tok exceeds dspark_n_routed_experts")


class BlockQuantization(Quantization, frozen=True):
    fixed: ClassVar[dict[str, Any]] = Quantization.fixed | {"weight_block_size": [FP8_BLOCK, FP8_BLOCK]}


class Config(Struct, frozen=True, kw_only=True):
    text_config: TextConfig
    image_token_id: Count | None = None
    quantization_config: BlockQuantization | None = None

    fixed: ClassVar[dict[str, Any]] = {"tie_word_embeddings": False}
    harmless: ClassVar = ("vision_config",)  # to text. Images have their own view of it

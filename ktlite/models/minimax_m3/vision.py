"""MiniMax-M3's vision encoder and its two projectors."""

from typing import Any, ClassVar

from msgspec import Struct
from torch import Tensor
from torch.nn.functional import gelu

from ktlite.checkpoint import Checkpoint
from ktlite.checkpoint.settings import agreed
from ktlite.family.blocks.config import Layers, Size
from ktlite.family.blocks.rope_config import Positive
from ktlite.family.vision.settings import Gelu, ImageSettings, Small, TowerConfig, check_heads, read_levels
from ktlite.family.vision.tower import CHANNELS, BlockNames, TensorShapes, Tower, TowerShape, affine_tensors
from ktlite.family.vision.weights import EncoderWeights
from ktlite.models.minimax_m3.config import Config

_TOWER = "vision_tower.vision_model"
_FIRST_NORM = f"{_TOWER}.pre_layrnorm"  # spelt as in CLIP
_PROJECTOR = "multi_modal_projector"
_MERGER = "patch_merge_mlp"
_CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
_CLIP_STD = (0.26862954, 0.26130258, 0.27577711)


class Compression(Struct, frozen=True):
    spatial_merge_size: Small | None = None
    temporal_patch_size: Small | None = None

    fixed: ClassVar[dict[str, Any]] = {"image_token_compression_method": "patch_merge"}


class VisionConfig(TowerConfig, frozen=True, kw_only=True):
    """The defaults are those of transformers."""

    num_hidden_layers: Layers = 32
    hidden_size: Size = 1280
    num_attention_heads: Size = 16
    intermediate_size: Size = 5120
    hidden_act: Gelu = "gelu"
    layer_norm_eps: Positive = 1e-5
    patch_size: Small = 14
    img_token_compression_config: Compression = Compression()
    # transformers' names for what that holds.
    spatial_merge_size: Small | None = None
    temporal_patch_size: Small | None = None

    fixed: ClassVar[dict[str, Any]] = {"num_channels": CHANNELS, "position_embedding_type": "rope", "rope_mode": "3d"}
    # What is left of CLIP's config, and what only video uses.
    harmless: ClassVar = ("image_size", "projection_dim", "initializer_factor", "vocab_size", "vision_segment_*")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_heads(self.hidden_size, self.num_attention_heads)


class _Settings(ImageSettings, frozen=True, kw_only=True):
    vision_config: VisionConfig
    projector_hidden_size: Size = 6144
    img_token_compression_config: Compression = Compression()

    fixed: ClassVar[dict[str, Any]] = {
        "multimodal_projector_bias": True,
        "projector_hidden_act": "gelu",
        "process_image_mode": "dynamic_res",
        "vision_feature_layer": -1,
        "vision_feature_select_strategy": "full",
    }

    def __post_init__(self) -> None:
        for key in Compression.__struct_fields__:
            self.compression(key)  # it refuses spellings that disagree

    def compression(self, key: str) -> int:
        places = {
            "vision_config": self.vision_config,
            "vision_config.img_token_compression_config": self.vision_config.img_token_compression_config,
            "img_token_compression_config": self.img_token_compression_config,
        }
        spellings = {f"{name}.{key}": getattr(place, key) for name, place in places.items()}
        return int(agreed(spellings)) if any(spellings.values()) else 2


class M3Tower(Tower):
    def __init__(self, checkpoint: Checkpoint) -> None:
        settings = checkpoint.settings(_Settings)
        config = settings.vision_config
        pairs = config.hidden_size // config.num_attention_heads // 6
        self._hidden = checkpoint.settings(Config).text_config.hidden_size
        self._inner = settings.projector_hidden_size
        self.levels = read_levels(checkpoint, _CLIP_MEAN, _CLIP_STD)
        qkv = tuple(f"self_attn.{part}_proj" for part in "qkv")
        self.shape = TowerShape(
            patch=config.patch_size,
            frames=settings.compression("temporal_patch_size"),
            cell=settings.compression("spatial_merge_size"),
            width=config.hidden_size,
            heads=config.num_attention_heads,
            inner=config.intermediate_size,
            activation=config.hidden_act,
            norm="layer",
            eps=config.layer_norm_eps,
            rope_base=config.rope_base,
            frame_pairs=pairs,
            axis_pairs=pairs,
            patch_embedding=f"{_TOWER}.embeddings.patch_embedding",
            blocks=[f"{_TOWER}.encoder.layers.{block}" for block in range(config.num_hidden_layers)],
            names=BlockNames("layer_norm1", qkv, "self_attn.out_proj", "layer_norm2", "mlp.fc1", "mlp.fc2"),
        )

    def tensors(self) -> TensorShapes:
        shape = self.shape
        patch = CHANNELS, shape.frames, shape.patch, shape.patch
        tensors = affine_tensors(shape.patch_embedding, shape.width, *patch, bias=False)
        tensors |= shape.norm_tensors(_FIRST_NORM) | shape.block_tensors()
        for mlp, inputs in (_PROJECTOR, shape.width), (_MERGER, shape.cell**2 * self._hidden):
            tensors |= affine_tensors(f"{mlp}.linear_1", self._inner, inputs)
            tensors |= affine_tensors(f"{mlp}.linear_2", self._hidden, self._inner)
        return tensors

    def before_blocks(self, weights: EncoderWeights, x: Tensor) -> Tensor:
        return self.shape.normalize(x, weights.affine(_FIRST_NORM))

    def project(self, weights: EncoderWeights, cells: Tensor) -> Tensor:
        """Each patch first, and then each cell."""
        x = cells
        for mlp in _PROJECTOR, _MERGER:
            x = weights.linear(gelu(weights.linear(x, f"{mlp}.linear_1")), f"{mlp}.linear_2").flatten(1)
        return x

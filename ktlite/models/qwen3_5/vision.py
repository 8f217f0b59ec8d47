"""Qwen3.5's vision encoder and its merger."""

import math
from typing import Annotated, Any, ClassVar

from msgspec import Meta, Struct
from torch import Tensor
from torch.nn.functional import gelu, interpolate

from ktlite.checkpoint import Checkpoint
from ktlite.errors import CheckpointError
from ktlite.family.blocks.config import Layers, Size
from ktlite.family.vision.settings import Gelu, ImageSettings, Small, TowerConfig, check_heads, read_levels
from ktlite.family.vision.tower import CHANNELS, BlockNames, TensorShapes, Tower, TowerShape, affine_tensors
from ktlite.family.vision.weights import EncoderWeights
from ktlite.models.qwen3_5.config import Config

VISUAL = "model.visual."

_POSITIONS = f"{VISUAL}pos_embed.weight"
_MERGER = f"{VISUAL}merger"
_GREY = (0.5, 0.5, 0.5)

Pairs = Annotated[int, Meta(ge=0)]


class VisionConfig(TowerConfig, frozen=True, kw_only=True):
    """The defaults are those of transformers."""

    depth: Layers = 27
    hidden_size: Size = 1152
    num_heads: Size = 16
    intermediate_size: Size = 4304
    hidden_act: Gelu = "gelu_pytorch_tanh"
    patch_size: Small = 16
    temporal_patch_size: Small = 2
    spatial_merge_size: Small = 2
    num_position_embeddings: Size = 2304
    out_hidden_size: Size = 3584

    fixed: ClassVar[dict[str, Any]] = {"in_channels": CHANNELS, "deepstack_visual_indexes": []}

    def __post_init__(self) -> None:
        super().__post_init__()
        check_heads(self.hidden_size, self.num_heads)
        if math.isqrt(self.num_position_embeddings) ** 2 != self.num_position_embeddings:
            raise ValueError("num_position_embeddings is not a square")


class _Axes(Struct, frozen=True):
    mrope_section: tuple[Pairs, Pairs, Pairs] = (11, 11, 10)

    fixed: ClassVar[dict[str, Any]] = {"mrope_interleaved": True}
    harmless: ClassVar = ("*",)


class _Text(ImageSettings, frozen=True, kw_only=True):
    rope_parameters: _Axes | None = None
    rope_scaling: _Axes | None = None


class _Settings(ImageSettings, frozen=True, kw_only=True):
    vision_config: VisionConfig
    text_config: _Text

    fixed: ClassVar[dict[str, Any]] = {"language_model_only": False}


class QwenTower(Tower):
    def __init__(self, checkpoint: Checkpoint) -> None:
        settings = checkpoint.settings(_Settings)
        self._config = config = settings.vision_config
        if config.out_hidden_size != checkpoint.settings(Config).text.hidden_size:
            raise CheckpointError(f"In {checkpoint.config_origin}, out_hidden_size is not the text's hidden_size.")
        tables = settings.text_config.rope_parameters, settings.text_config.rope_scaling
        self.mrope_section = next((table for table in tables if table and table != _Axes()), _Axes()).mrope_section
        self.levels = read_levels(checkpoint, mean=_GREY, std=_GREY)
        self.shape = TowerShape(
            patch=config.patch_size,
            frames=config.temporal_patch_size,
            cell=config.spatial_merge_size,
            width=config.hidden_size,
            heads=config.num_heads,
            inner=config.intermediate_size,
            activation=config.hidden_act,
            norm="layer",
            eps=1e-6,
            rope_base=config.rope_base,
            frame_pairs=0,
            axis_pairs=config.hidden_size // config.num_heads // 4,
            patch_embedding=f"{VISUAL}patch_embed.proj",
            blocks=[f"{VISUAL}blocks.{block}" for block in range(config.depth)],
            names=BlockNames("norm1", ("attn.qkv",), "attn.proj", "norm2", "mlp.linear_fc1", "mlp.linear_fc2"),
        )

    def tensors(self) -> TensorShapes:
        shape = self.shape
        merged = shape.cell**2 * shape.width
        return (
            affine_tensors(shape.patch_embedding, shape.width, CHANNELS, shape.frames, shape.patch, shape.patch)
            | {_POSITIONS: (self._config.num_position_embeddings, shape.width)}
            | shape.block_tensors()
            | shape.norm_tensors(f"{_MERGER}.norm")
            | affine_tensors(f"{_MERGER}.linear_fc1", merged, merged)
            | affine_tensors(f"{_MERGER}.linear_fc2", self._config.out_hidden_size, merged)
        )

    def before_blocks(self, weights: EncoderWeights, x: Tensor) -> Tensor:
        """A learned square of positions is stretched over the picture."""
        side = math.isqrt(self._config.num_position_embeddings)
        square = weights.tensor(_POSITIONS).view(1, side, side, -1).permute(0, 3, 1, 2)
        stretched = interpolate(square, x.shape[:2], mode="bilinear", align_corners=True)
        return x.add_(stretched[0].permute(1, 2, 0))

    def project(self, weights: EncoderWeights, cells: Tensor) -> Tensor:
        x = self.shape.normalize(cells, weights.affine(f"{_MERGER}.norm")).flatten(1)
        return weights.linear(gelu(weights.linear(x, f"{_MERGER}.linear_fc1")), f"{_MERGER}.linear_fc2")

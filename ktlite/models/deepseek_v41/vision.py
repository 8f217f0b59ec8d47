"""V4.1's vision encoder and its aligner."""

import math
from typing import ClassVar

import torch
from msgspec import Struct
from torch import Tensor
from torch.nn.functional import gelu

from ktlite.checkpoint import Checkpoint
from ktlite.errors import CheckpointError
from ktlite.family.blocks.config import Layers, Size
from ktlite.family.blocks.rope_config import Base
from ktlite.family.vision.settings import ImageSettings, Small, check_heads
from ktlite.family.vision.tower import (
    CHANNELS,
    BlockNames,
    Grid,
    TensorShapes,
    Tower,
    TowerShape,
    affine_tensors,
    whole_squares,
)
from ktlite.family.vision.weights import EncoderWeights
from ktlite.messages import Picture
from ktlite.models.deepseek_v41.config import Config, TextConfig

VISION = ("vision.", "aligner.")

_DELIMITERS = ("image_start", "image_newline", "image_end")
_SHORTEST_SPAN = 4  # one cell and its delimiters


class VisionConfig(Struct, frozen=True, kw_only=True):
    num_hidden_layers: Layers
    hidden_size: Size
    num_attention_heads: Size
    intermediate_size: Size
    patch_size: Small
    downsample_ratio: Small
    rope_theta: Base = 10000.0

    harmless: ClassVar = ("max_image_tokens", "min_pixels", "max_wh_ratio")  # the front end sizes a picture by them

    def __post_init__(self) -> None:
        check_heads(self.hidden_size, self.num_attention_heads)


class _Settings(ImageSettings, frozen=True, kw_only=True):
    vision_config: VisionConfig


class V41Tower(Tower):
    def __init__(self, checkpoint: Checkpoint) -> None:
        config = checkpoint.settings(_Settings).vision_config
        self._text = checkpoint.settings(Config).text_config
        if self._text.engram_max_ngram_size - 1 > _SHORTEST_SPAN:  # see `Engram`
            raise CheckpointError(f"In {checkpoint.config_origin}, engram_max_ngram_size could reach across an image.")
        self.levels = ((torch.arange(256) / 255 - 0.5) / 0.5).bfloat16().float().repeat(CHANNELS, 1)
        self.shape = TowerShape(
            patch=config.patch_size,
            frames=1,
            cell=config.downsample_ratio,
            width=config.hidden_size,
            heads=config.num_attention_heads,
            inner=config.intermediate_size,
            activation="swiglu",
            norm="rms",
            eps=1e-6,
            rope_base=config.rope_theta,
            frame_pairs=0,
            axis_pairs=config.hidden_size // config.num_attention_heads // 4,
            patch_embedding="vision.patch_embed.proj",
            blocks=[f"vision.blocks.{block}" for block in range(config.num_hidden_layers)],
            names=BlockNames("norm1", ("attn.wqkv",), "attn.wo", "norm2", "mlp.w1", "mlp.w2"),
        )

    def tensors(self) -> TensorShapes:
        shape = self.shape
        text = self._text
        return (
            affine_tensors(shape.patch_embedding, shape.width, CHANNELS * shape.patch**2)
            | shape.block_tensors()
            | shape.norm_tensors("vision.norm")
            | affine_tensors("aligner.w1", text.hidden_size, shape.cell**2 * shape.width)
            | affine_tensors("aligner.w2", text.hidden_size, text.hidden_size)
            | dict.fromkeys(_DELIMITERS, (text.hidden_size,))
            | dict.fromkeys(map(image_bias_name, range(text.num_hidden_layers)), (text.n_routed_experts,))
        )

    def cells(self, picture: Picture) -> Grid:
        """The last ones may reach past the picture."""
        return Grid(*(math.ceil(count / self.shape.cell) for count in whole_squares(picture, self.shape.patch)))

    def span_length(self, cells: Grid) -> int:
        return cells.rows * (cells.columns + 1) + 2

    def project(self, weights: EncoderWeights, cells: Tensor) -> Tensor:
        """A cell is flattened with its channels first. The norm leaves the zeros beyond the picture as they are."""
        x = self.shape.normalize(cells, weights.affine("vision.norm")).transpose(1, 2).flatten(1)
        return weights.linear(gelu(weights.linear(x, "aligner.w1")), "aligner.w2")

    def arrange(self, weights: EncoderWeights, features: Tensor) -> Tensor:
        start, newline, end = (weights.in_ram[name].to(features.dtype)[None] for name in _DELIMITERS)
        rows = torch.cat([features, newline.expand(len(features), 1, -1)], 1)
        return torch.cat([start, rows.flatten(0, 1), end])


def image_prefixes(config: TextConfig) -> tuple[str, ...]:
    """Of the tensors that only images use."""
    return *VISION, *_DELIMITERS, *map(image_bias_name, range(config.num_hidden_layers))


def image_bias_name(layer: int) -> str:
    """The routing bias of image tokens."""
    return f"layers.{layer}.ffn.gate.bias_vl"

"""What a family says of its vision transformer. A picture is cut into patches, and a cell of them becomes a token."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from torch import Tensor
from torch.nn.functional import layer_norm, rms_norm

from ktlite.family.vision.weights import Affine, EncoderWeights
from ktlite.messages import Picture

CHANNELS = 3

TensorShapes = dict[str, tuple[int, ...]]


class Grid(NamedTuple):
    rows: int
    columns: int


class BlockNames(NamedTuple):
    """The modules of a block."""

    attention_norm: str
    qkv: tuple[str, ...]  # one for all three, or one each
    out: str
    mlp_norm: str
    up: str  # for SwiGLU, the gate above the up
    down: str


@dataclass(frozen=True, kw_only=True)
class TowerShape:
    patch: int  # pixels on each side
    frames: int  # an encoder that also takes video sees a picture this many times
    cell: int  # patches on each side
    width: int
    heads: int
    inner: int  # of the MLP
    activation: Literal["gelu", "gelu_pytorch_tanh", "swiglu"]  # an MLP with SwiGLU has no biases
    norm: Literal["layer", "rms"]
    eps: float
    # RoPE rotates a head's first channels as two halves: some pairs by the frame, then by the row, then by the column.
    rope_base: float
    frame_pairs: int
    axis_pairs: int
    patch_embedding: str
    blocks: Sequence[str]
    names: BlockNames

    def normalize(self, x: Tensor, norm: Affine) -> Tensor:
        if self.norm == "rms":
            return rms_norm(x, [self.width], norm.weight, self.eps)
        return layer_norm(x, [self.width], norm.weight, norm.bias, self.eps)

    def norm_tensors(self, module: str) -> TensorShapes:
        return affine_tensors(module, self.width, bias=self.norm == "layer")

    def block_tensors(self) -> TensorShapes:
        names = self.names
        width = self.width
        is_gated = self.activation == "swiglu"
        tensors = self.norm_tensors(names.attention_norm) | self.norm_tensors(names.mlp_norm)
        for name in names.qkv:
            tensors |= affine_tensors(name, 3 * width // len(names.qkv), width)
        tensors |= affine_tensors(names.out, width, width)
        tensors |= affine_tensors(names.up, 2 * self.inner if is_gated else self.inner, width, bias=not is_gated)
        tensors |= affine_tensors(names.down, width, self.inner, bias=not is_gated)
        return {f"{block}.{name}": shape for block in self.blocks for name, shape in tensors.items()}


class Tower(ABC):
    """What comes before and after the blocks. Making one reads the config, and raises CheckpointError to refuse it."""

    shape: TowerShape
    levels: Tensor  # float32 [channels, 256]: the input for each value of a pixel

    @abstractmethod
    def tensors(self) -> TensorShapes: ...

    def cells(self, picture: Picture) -> Grid:
        """Raises ValueError for a size that the encoder does not take."""
        return whole_squares(picture, self.shape.patch * self.shape.cell)

    def span_length(self, cells: Grid) -> int:
        return cells.rows * cells.columns

    def before_blocks(self, weights: EncoderWeights, x: Tensor) -> Tensor:
        """For the embedded patches [rows, columns, width], which it may overwrite."""
        return x

    @abstractmethod
    def project(self, weights: EncoderWeights, cells: Tensor) -> Tensor:
        """From the last block's output [n, patches of a cell, width] to features [n, D]."""

    def arrange(self, weights: EncoderWeights, features: Tensor) -> Tensor:
        """In RAM: from all features [rows, columns, D] to the span's embeddings."""
        return features.flatten(0, 1)


def whole_squares(picture: Picture, side: int) -> Grid:
    if min(picture.width, picture.height) < side or picture.width % side or picture.height % side:
        raise ValueError(f"A picture's sides must be multiples of {side}, unlike {picture.width} × {picture.height}.")
    return Grid(picture.height // side, picture.width // side)


def affine_tensors(module: str, *shape: int, bias: bool = True) -> TensorShapes:
    tensors = {f"{module}.weight": shape}
    return tensors | {f"{module}.bias": shape[:1]} if bias else tensors

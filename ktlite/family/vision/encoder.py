"""A vision transformer's forward pass. Apart from three vectors a patch, its memory does not grow with the picture."""

from collections.abc import Generator, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import gelu, linear, pad, scaled_dot_product_attention, silu

from ktlite.family.vision.tower import CHANNELS, Grid, Tower, whole_squares
from ktlite.family.vision.weights import EncoderWeights
from ktlite.messages import Picture

PIECE_PATCHES = 4096  # between two pauses
# Not cuDNN's, which compiles a plan for each new size of picture.
_ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class _Piece(NamedTuple):
    """Some consecutive patches, with their RoPE as float32 [patches, 1, pairs]."""

    rows: slice
    cos: Tensor
    sin: Tensor

    def rotate(self, heads: Tensor) -> Tensor:
        pairs = self.cos.shape[2]
        low, high, rest = heads.tensor_split([pairs, 2 * pairs], 2)
        rotated = low * self.cos - high * self.sin, low * self.sin + high * self.cos
        return torch.cat([*(half.to(heads.dtype) for half in rotated), rest], 2)


class Encoder:
    def __init__(self, tower: Tower, weights: EncoderWeights) -> None:
        self.tower = tower
        self.weights = weights
        self._shape = tower.shape

    def encode(self, picture: Picture) -> Generator[None, None, Tensor]:
        """Pauses after each piece of each block, and returns the span's embeddings [length, D] in RAM."""
        shape = self._shape
        patches = whole_squares(picture, shape.patch)
        x = self.tower.before_blocks(self.weights, self._embed(picture, patches)).reshape(-1, shape.width)
        pieces = self._pieces(patches)
        for block in shape.blocks:
            yield from self._run_block(block, x, pieces)

        cells = self.tower.cells(picture)
        x = self._by_cell(x, patches, cells)
        features = []
        for some_cells in x.split(max(PIECE_PATCHES // shape.cell**2, 1)):
            features.append(self.tower.project(self.weights, some_cells).cpu())
            yield
        return self.tower.arrange(self.weights, torch.cat(features).unflatten(0, cells))

    def _embed(self, picture: Picture, patches: Grid) -> Tensor:
        """[rows, columns, width]. A patch is flattened as (channel, frame, y, x)."""
        shape = self._shape
        device = self.weights.device
        pixels = torch.from_numpy(np.frombuffer(picture.pixels, np.uint8).copy()).to(device)
        pixels = pixels.view(patches.rows, shape.patch, patches.columns, shape.patch, CHANNELS)
        pixels = pixels.permute(0, 2, 4, 1, 3).reshape(-1, CHANNELS, 1, shape.patch**2)
        levels = self.tower.levels.to(device, self.weights.dtype).flatten()
        first_levels = 256 * torch.arange(CHANNELS, device=device)[:, None, None]
        weight, bias = self.weights.affine(shape.patch_embedding)
        embedded = []
        for piece in pixels.split(PIECE_PATCHES):
            inputs = levels[first_levels + piece].expand(-1, -1, shape.frames, -1)
            embedded.append(linear(inputs.flatten(1), weight.flatten(1), bias))
        return torch.cat(embedded).unflatten(0, patches)

    def _pieces(self, patches: Grid) -> list[_Piece]:
        shape = self._shape
        device = self.weights.device
        frequencies = (1 / shape.rope_base ** (torch.arange(shape.axis_pairs) / shape.axis_pairs)).to(device)
        numbers = torch.arange(patches.rows * patches.columns, device=device)[:, None, None]
        angles = torch.cat([numbers // patches.columns * frequencies, numbers % patches.columns * frequencies], 2)
        angles = pad(angles, (shape.frame_pairs, 0))  # a picture is frame 0
        runs = (slice(first, first + PIECE_PATCHES) for first in range(0, len(numbers), PIECE_PATCHES))
        return [_Piece(rows, angles[rows].cos(), angles[rows].sin()) for rows in runs]

    def _run_block(self, block: str, x: Tensor, pieces: list[_Piece]) -> Iterator[None]:
        """In place. Every patch attends to all, so the keys and values come first."""
        shape = self._shape
        names = shape.names
        attention_norm, out, mlp_norm, up, down = (
            self.weights.affine(f"{block}.{name}")
            for name in (names.attention_norm, names.out, names.mlp_norm, names.up, names.down)
        )
        query, key, value = (
            part for name in names.qkv for part in self.weights.affine(f"{block}.{name}").split(shape.width)
        )
        by_head = shape.heads, shape.width // shape.heads
        keys, values = x.new_empty(2, len(x), *by_head)
        for piece in pieces:
            normed = shape.normalize(x[piece.rows], attention_norm)
            keys[piece.rows] = piece.rotate(linear(normed, *key).unflatten(1, by_head))
            values[piece.rows] = linear(normed, *value).unflatten(1, by_head)
        for piece in pieces:
            own = x[piece.rows]
            queries = piece.rotate(linear(shape.normalize(own, attention_norm), *query).unflatten(1, by_head))
            own += linear(_attend(queries, keys, values), *out)
            own += linear(self._activate(linear(shape.normalize(own, mlp_norm), *up)), *down)
            yield

    def _activate(self, x: Tensor) -> Tensor:
        if self._shape.activation == "swiglu":
            gate, up = x.chunk(2, 1)
            return silu(gate) * up
        return gelu(x, approximate="none" if self._shape.activation == "gelu" else "tanh")

    def _by_cell(self, x: Tensor, patches: Grid, cells: Grid) -> Tensor:
        """[cells, patches of a cell, width], both in reading order. Beyond the picture a cell has zeros."""
        side = self._shape.cell
        beyond = 0, 0, 0, cells.columns * side - patches.columns, 0, cells.rows * side - patches.rows
        x = pad(x.unflatten(0, patches), beyond).view(cells.rows, side, cells.columns, side, -1)
        return x.transpose(1, 2).reshape(cells.rows * cells.columns, side * side, -1)


def _attend(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """From [patches, heads, d] to [patches, width]."""
    queries, keys, values = (each[None].transpose(1, 2) for each in (queries, keys, values))
    with sdpa_kernel(_ATTENTION_BACKENDS):
        attended = scaled_dot_product_attention(queries, keys, values)
    return attended[0].transpose(0, 1).flatten(1)

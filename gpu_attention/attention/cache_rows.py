"""How attention's vectors and the indexer's keys are stored: as float32, or packed into bytes as they were trained.

A packed vector is FP8 up to its rotary channels, then those in the activations' type (its tail), then one scale for
each 64 FP8 values.
A packed key is FP4, in V4 after a Hadamard rotation, then one scale for each 32 values.
"""

import torch
from torch import Tensor

from gpu_attention.formats.numbers import FP4_BLOCK, pack_fp4, pack_fp8, unpack_fp4, unpack_fp8
from gpu_attention.tokens import Run

VECTOR_BLOCK = 64


def vector_row(width: int, rotary: int, packed: bool, tail: torch.dtype = torch.bfloat16) -> tuple[torch.dtype, int]:
    """The type and length of a stored vector. Packed rows are padded for 16-byte loads."""
    if not packed:
        return torch.float32, width
    nope = width - rotary
    if nope % VECTOR_BLOCK:
        raise ValueError(f"a packed vector needs a multiple of {VECTOR_BLOCK} NoPE channels, not {nope}")
    size = nope + rotary * tail.itemsize + nope // VECTOR_BLOCK
    return torch.uint8, -(-size // 16) * 16


def tail_of(rows: Tensor, width: int, rotary: int) -> torch.dtype:
    """Packed rows' length tells the type of their tail."""
    return torch.float32 if rows.shape[-1] >= width + 3 * rotary else torch.bfloat16


def key_row(width: int, packed: bool) -> tuple[torch.dtype, int]:
    """The type and length of a stored key. A packed row's scales are padded to a word."""
    if not packed:
        return torch.float32, width
    if width not in (32, 64, 96, 128):
        raise ValueError(f"a packed key has 32, 64, 96 or 128 channels, not {width}")
    return torch.uint8, width // 2 + 4


def store_vectors(x: Tensor, rotary: int, dtype: torch.dtype, tail: torch.dtype = torch.bfloat16) -> Tensor:
    if dtype != torch.uint8:
        return x
    codes, scales = pack_fp8(x[..., :-rotary], VECTOR_BLOCK)
    rows = torch.cat([codes, x[..., -rotary:].to(tail).view(torch.uint8), scales], -1)
    return torch.nn.functional.pad(rows, (0, vector_row(x.shape[-1], rotary, True, tail)[1] - rows.shape[-1]))


def load_vectors(rows: Tensor, width: int, rotary: int) -> Tensor:
    if rows.dtype != torch.uint8:
        return rows
    nope = width - rotary
    tail_type = tail_of(rows, width, rotary)
    tail_end = nope + rotary * tail_type.itemsize
    codes, tail, exponents, _ = rows.tensor_split([nope, tail_end, tail_end + nope // VECTOR_BLOCK], -1)
    return torch.cat([unpack_fp8(codes, exponents), tail.view(tail_type).float()], -1)


def hadamard(x: Tensor) -> Tensor:
    matrix = torch.ones(1, 1, device=x.device)
    while len(matrix) < x.shape[-1]:
        matrix = torch.cat([torch.cat([matrix, matrix], 1), torch.cat([matrix, -matrix], 1)])
    return x @ matrix * x.shape[-1] ** -0.5


def store_keys(x: Tensor, dtype: torch.dtype, with_hadamard: bool = True) -> Tensor:
    """Without rounding, the rotation cancels between queries and keys, so float32 rows leave it out."""
    if dtype != torch.uint8:
        return x
    rows = torch.cat(pack_fp4(hadamard(x) if with_hadamard else x), -1)
    return torch.nn.functional.pad(rows, (0, key_row(x.shape[-1], True)[1] - rows.shape[-1]))


def load_keys(rows: Tensor, width: int) -> Tensor:
    if rows.dtype != torch.uint8:
        return rows
    codes, exponents, _ = rows.tensor_split([width // 2, width // 2 + width // FP4_BLOCK], -1)
    return unpack_fp4(codes, exponents)


def paged_rows(pages: Tensor, page_table: Tensor, run: Run, count: int) -> Tensor:
    """The first `count` rows of a run's sequence, from pages [pages, rows, row]."""
    used = page_table[run.lane, : -(-count // pages.shape[1])]
    return pages[used].flatten(0, 1)[:count]

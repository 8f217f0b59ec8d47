"""The few PTX instructions of the kernels' inline assembly, on arrays, so that Triton's interpreter can run them."""

import ctypes
import re
from functools import partial

import numpy as np
import torch


def _bytes(words):
    return np.ascontiguousarray(words)[..., None].view(np.uint8)


def _prmt(low, high, selector):
    nibbles = (selector[..., None] >> np.arange(0, 16, 4)) & 15
    picked = np.take_along_axis(np.concatenate([_bytes(low), _bytes(high)], -1), nibbles & 7, -1)
    signs = (picked.view(np.int8) >> 7).view(np.uint8)
    return np.where(nibbles & 8, signs, picked).view(np.uint32)[..., 0]


def _dp4a(first_type, first, second, total):
    products = _bytes(first).view(first_type).astype(np.int32) * _bytes(second).view(np.int8)
    return total + products.sum(-1).astype(np.uint32)


def _lop3(a, b, c, table):
    result = np.zeros_like(a)
    for row in range(8):
        if table.flat[0] >> row & 1:
            result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    return result


def _fma_bf16x2(*operands):
    a, b, c = (torch.from_numpy(_bytes(words).copy()).view(torch.bfloat16).double() for words in operands)
    return (a * b + c).bfloat16().view(torch.uint8).numpy().view(np.uint32)[..., 0]


def _to_bf16x2(high, low):
    floats = torch.from_numpy(np.stack([low, high], -1).view(np.float32))
    return floats.bfloat16().view(torch.uint8).numpy().view(np.uint32)[..., 0]


def _load_words(addresses):
    first = int(addresses.min())
    memory = ctypes.string_at(first, int(addresses.max()) + 4 - first)
    return np.frombuffer(memory, np.uint32)[(addresses - first) // 4]


_INSTRUCTIONS = {
    "mov.b32": np.copy,
    "or.b32": np.bitwise_or,
    "xor.b32": np.bitwise_xor,
    "shr.u32": np.right_shift,
    "sub.s32": np.subtract,
    "lop3.b32": _lop3,
    "prmt.b32": _prmt,
    "dp4a.s32.s32": partial(_dp4a, np.int8),
    "dp4a.u32.s32": partial(_dp4a, np.uint8),
    "cvt.rn.bf16x2.f32": _to_bf16x2,
    "ld.global.nc.u32": _load_words,
    "fma.rn.bf16x2": _fma_bf16x2,
}


def run_assembly(code, outputs, inputs):
    """Inputs are words or addresses of one shape. The results are words, or uint16 where a word was cut into halves."""
    registers = {f"${outputs + index}": words for index, words in enumerate(inputs)}

    def read(name):
        return registers[name] if name in registers else np.full_like(inputs[0], int(name, 0))

    for instruction, operands in re.findall(r"([\w.]+) ([^;]+);", code):
        names = re.findall(r"[$\w]+", operands)
        if operands.startswith("{"):
            low, high, word = names
            registers[low], registers[high] = read(word).astype(np.uint16), (read(word) >> 16).astype(np.uint16)
        elif instruction != ".reg":
            registers[names[0]] = _INSTRUCTIONS[instruction](*map(read, names[1:]))
    return [registers[f"${index}"] for index in range(outputs)]

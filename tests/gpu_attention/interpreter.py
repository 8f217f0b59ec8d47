"""Triton's interpreter rounds bfloat16 and FP8 wrongly, and multiplies bfloat16 matrices as integers."""

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

_TYPES = {
    tl.float32: torch.float32,
    tl.float16: torch.float16,
    tl.bfloat16: torch.bfloat16,
    tl.float8e4nv: torch.float8_e4m3fn,
}


def _convert(data, source, target, rounding=None):
    values = torch.from_numpy(np.array(data).reshape(-1).view(np.uint8)).view(_TYPES[source])
    converted = values.float().to(_TYPES[target]).view(torch.uint8).numpy()
    return converted.view(f"uint{target.primitive_bitwidth}").reshape(data.shape)


def _widened(handle):
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return interpreter.TensorHandle(_convert(handle.data, tl.bfloat16, tl.float32).view(np.float32), tl.float32)


def mend_narrow_floats():
    """Have torch do both, so that the fast precision can be tested without a GPU."""
    dot = interpreter.InterpreterBuilder.create_dot
    interpreter._convert_float = _convert
    interpreter.InterpreterBuilder.create_dot = lambda self, a, b, *rest: dot(self, _widened(a), _widened(b), *rest)

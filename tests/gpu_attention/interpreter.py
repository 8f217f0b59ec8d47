"""Triton's interpreter misrounds bfloat16 and FP8, multiplies bfloat16 matrices as integers, and runs no assembly."""

from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from tests.gpu_attention.assembly import run_assembly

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


def _fma(builder, x, y, z):
    """Some versions round the product."""
    return interpreter.TensorHandle((x.data.astype(np.float64) * y.data + z.data).astype(z.data.dtype), z.dtype.scalar)


def _inline_assembly(builder, code, constraints, inputs, types, is_pure, pack):
    registers = [handle.data.view(f"u{handle.data.itemsize}") for handle in inputs]
    outputs = run_assembly(code, len(types), registers)
    results = [
        interpreter.TensorHandle(words.view(interpreter._get_np_dtype(each.scalar)), each.scalar)
        for words, each in zip(outputs, types, strict=True)
    ]
    return SimpleNamespace(get_result=results.__getitem__)


def mend_narrow_floats():
    """Mend all that, so that the fast precision can be tested without a GPU."""
    dot = interpreter.InterpreterBuilder.create_dot
    interpreter._convert_float = _convert
    interpreter.InterpreterBuilder.create_fma = _fma
    interpreter.InterpreterBuilder.create_inline_asm = _inline_assembly
    interpreter.InterpreterBuilder.create_dot = lambda self, a, b, *rest: dot(self, _widened(a), _widened(b), *rest)


def skip_idle_work():
    """Over half of the interpreter's time goes to two things that change no result."""
    # It tests integers for overflow, and outside its debug mode ignores the answer.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)

    # It patches `triton.language` at each call of a device function, although the patches last through the launch.
    patch_language = interpreter._patch_lang = cache(interpreter._patch_lang)
    launch = interpreter.GridExecutor.__call__

    def launch_and_forget(*arguments, **options):
        try:
            return launch(*arguments, **options)
        finally:
            patch_language.cache_clear()

    interpreter.GridExecutor.__call__ = launch_and_forget

"""Random experts, and what they compute in float64, with weights as gguf and torch read them."""

from functools import cache

import gguf
import numpy as np
import torch

from cpu_experts.crew import Crew
from cpu_experts.formats import FORMATS, GGUF_FORMATS, MXFP4, Q8_0, Quantized
from cpu_experts.layout import ExpertFormats, matrix_shapes
from cpu_experts.local import LocalExperts
from cpu_experts.store import ExpertStore
from cpu_experts.tiers import Tier

TOLERANCE = {Tier.PORTABLE: 2e-6, Tier.AVX2: 0.03, Tier.AVX512: 0.03, Tier.AMX: 0.03}

Q2_K, IQ2_XXS = FORMATS["Q2_K"], FORMATS["IQ2_XXS"]

MINIFLOATS = [each for each in FORMATS.values() if each.name not in GGUF_FORMATS]

ALL_MXFP4 = ExpertFormats(MXFP4, MXFP4, MXFP4)
ALL_Q8_0 = ExpertFormats(Q8_0, Q8_0, Q8_0)
MIXED = ExpertFormats(Q8_0, MXFP4, Q8_0)
OTHERWISE_MIXED = ExpertFormats(MXFP4, Q8_0, MXFP4)


def gguf_blocks(matrix):
    """uint8 [rows, bytes], as a GGUF file has them."""
    weight_format = matrix.format
    fields = [plane.reshape(-1, size) for plane, size in zip(matrix.planes, weight_format.planes, strict=True)]
    if weight_format is MXFP4:  # there, byte j has weights j and j + 16
        nibbles = np.stack([fields[0] & 15, fields[0] >> 4], -1).reshape(-1, 32)
        fields[0] = nibbles[:, :16] | nibbles[:, 16:] << 4
    return np.hstack([fields[i] for i in np.argsort(weight_format.gguf_starts)]).reshape(len(matrix.planes[0]), -1)


def gguf_values(weight_format, blocks):
    with np.errstate(all="ignore"):
        return gguf.dequantize(blocks, gguf.GGMLQuantizationType[weight_format.name])


def e4m3_values(codes):
    return torch.tensor(codes).view(torch.float8_e4m3fn).double().numpy()


def minifloat_values(matrix):
    name = matrix.format.name
    codes, scales, *_ = matrix.planes
    if name.startswith("NVFP4"):
        nibbles = np.stack([codes & 15, codes >> 4], -1).reshape(len(codes), -1)
        values = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])[nibbles & 7] * np.where(nibbles & 8, -1, 1)
        whole = matrix.planes[2].view(np.float32).astype(np.float64)
        factors = e4m3_values(scales) * (whole if name == "NVFP4" else 1 / whole)
    else:
        values = e4m3_values(codes)
        factors = 2.0 ** (scales - 127.0) if name == "MXFP8" else scales.view(np.float32)
    return values * factors.repeat(values.shape[1] // factors.shape[1], 1)


def random_minifloats(rng, weight_format, rows, columns):
    """Any code but NaN, so that subnormals are common. Each row has scales of its own."""
    planes = [rng.integers(0, 256, shape, np.uint8) for shape in weight_format.plane_shapes(rows, columns)]
    is_fp4 = weight_format.name.startswith("NVFP4")
    e4m3 = planes[1 if is_fp4 else 0]
    e4m3[e4m3 & 127 == 127] = 0
    size = 3.5 / np.sqrt(columns) / (300 if is_fp4 else 100)
    if weight_format.name == "MXFP8":
        planes[1][:] = 127 + round(np.log2(size)) + rng.integers(-2, 2, planes[1].shape)
    else:
        floats = planes[-1].view(np.float32)
        floats[:] = rng.uniform(0.3, 1.7, floats.shape) * (1 / size if weight_format.row_scales_divide else size)
    return Quantized(weight_format, tuple(planes))


def dequantize(matrix):
    if matrix.format in MINIFLOATS:
        return minifloat_values(matrix)
    return gguf_values(matrix.format, gguf_blocks(matrix)).astype(np.float64)


@cache
def real_blocks(shared_data):
    """For each format in a tiny model that llama.cpp quantised: one tensor's blocks, uint8 [n, bytes]."""
    paths = sorted((shared_data / "gguf").glob("tiny-v4-*.gguf"))
    assert paths
    tensors = {each.tensor_type.name: each.data for path in paths for each in gguf.GGUFReader(path).tensors}
    return {name: data.reshape(-1, sum(FORMATS[name].planes)) for name, data in tensors.items() if name in GGUF_FORMATS}


def set_float16(weight_format, blocks, values, minimum=False):
    """In GGUF's blocks, uint8 [n, bytes]: the scale of each, or its minimum."""
    bits = np.asarray(values, np.float16).reshape(-1, 1).view(np.uint16)
    shorts = blocks.view(np.uint16)
    if weight_format.name == "IQ1_M":
        shorts[:, -4:] = shorts[:, -4:] & 0x0FFF | bits >> np.arange(0, 16, 4, dtype=np.uint16) << 12
    else:
        scale = {"Q2_K": 40, "Q3_K": 54, "Q6_K": 104}.get(weight_format.name, 0)
        shorts[:, scale + 1 if minimum else scale] = bits[:, 0]


def random_blocks(rng, weight_format, count, size):
    """GGUF's blocks of random bytes, but for float16 fields that make the weights about so large."""
    blocks = rng.integers(0, 256, (count, sum(weight_format.planes)), np.uint8)
    fields = (False, True) if weight_format.has_minimums else (False,)
    for minimum in fields:
        set_float16(weight_format, blocks, 1, minimum)
    largest = 1.7 * size / gguf_values(weight_format, blocks[:64]).std()
    for minimum in fields:
        set_float16(weight_format, blocks, rng.uniform(-largest, largest, count), minimum)
    return blocks


def random_matrix(rng, weight_format, rows, columns):
    """Its outputs are a few times as large as its inputs, so that SwiGLU's clamps matter."""
    if weight_format in MINIFLOATS:
        return random_minifloats(rng, weight_format, rows, columns)
    blocks = (rows, columns // weight_format.block)
    if weight_format not in (MXFP4, Q8_0):
        stored = random_blocks(rng, weight_format, rows * blocks[1], 3.5 / np.sqrt(columns))
        return weight_format.from_gguf(stored.reshape(rows, -1))
    codes, _ = (rng.integers(0, 256, shape, np.uint8) for shape in weight_format.plane_shapes(rows, columns))
    if weight_format is MXFP4:
        exponent = 127 - int(np.log2(columns) / 2)
        scales = rng.integers(exponent - 2, exponent + 2, blocks, np.uint8)
    else:
        spread = 74  # of a weight before its scale
        scales = (rng.uniform(-6, 6, blocks) / spread / np.sqrt(columns)).astype(np.float16).view(np.uint8)
    return Quantized(weight_format, (codes, scales))


def random_expert(rng, layout):
    shapes = matrix_shapes(layout.hidden, layout.inter)
    return [random_matrix(rng, each, *shape) for each, shape in zip(layout.formats, shapes, strict=True)]


class Bank:
    """A store of `counts[c]` experts for each layout."""

    def __init__(self, layouts, counts):
        rng = np.random.default_rng(0)
        self.store = ExpertStore(layouts, counts, [None] * len(layouts[0].widths))
        self.hidden = layouts[0].hidden
        self.layouts = [layout for layout, count in zip(layouts, counts, strict=True) for _ in range(count)]
        self.matrices = [random_expert(rng, layout) for layout in self.layouts]
        for place, matrices in enumerate(self.matrices):
            self.store.write(place, *matrices)

    def slots(self, size_class=0):
        parts = range(len(self.store.nodes))
        places = self.store.places[size_class]
        return np.stack([np.concatenate([self.store.slice(place, part) for part in parts]) for place in places])

    def local(self, tier, threads=1, size_class=0):
        return LocalExperts(self.slots(size_class), self.store.layouts[size_class], tier, Crew(threads))

    def batch(self, tokens, top_k, seed=1, size_class=0):
        """With skipped choices, and experts named twice."""
        rng = np.random.default_rng(seed)
        x = rng.standard_normal((tokens, self.hidden), np.float32)
        experts = rng.choice(np.array([-1, *self.store.places[size_class]], np.int32), (tokens, top_k))
        return x, experts, rng.uniform(0.1, 1, (tokens, top_k)).astype(np.float32)

    def expected(self, x, experts, weights):
        out = np.zeros(x.shape)
        for place, (layout, matrices) in enumerate(zip(self.layouts, self.matrices, strict=True)):
            w1, w3, w2 = map(dequantize, matrices)
            limit, alpha, up_offset = layout.activation
            gate = np.minimum(x @ w1.T, limit)
            up = np.clip(x @ w3.T, -limit, limit) + up_offset
            silu = gate * np.exp(-np.logaddexp(0, -alpha * gate))
            out += np.where(experts == place, weights, 0).sum(1, np.float64)[:, None] * (silu * up) @ w2.T
        return out


def relative_error(got, want):
    return np.linalg.norm(got - want) / np.linalg.norm(want)

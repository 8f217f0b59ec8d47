"""Random experts, and what they compute in float64, with weights as the gguf library reads them."""

import gguf
import numpy as np

from cpu_experts.compiling.simd import I8, like
from cpu_experts.crew import Crew
from cpu_experts.formats import MXFP4, Q8_0, Quantized, WeightFormat
from cpu_experts.layout import ExpertFormats, matrix_shapes
from cpu_experts.local import LocalExperts
from cpu_experts.store import ExpertStore
from cpu_experts.tiers import Tier

TOLERANCE = {Tier.PORTABLE: 2e-6, Tier.AVX2: 0.03, Tier.AVX512: 0.03, Tier.AMX: 0.03}

ALL_MXFP4 = ExpertFormats(MXFP4, MXFP4, MXFP4)
ALL_Q8_0 = ExpertFormats(Q8_0, Q8_0, Q8_0)
MIXED = ExpertFormats(Q8_0, MXFP4, Q8_0)
OTHERWISE_MIXED = ExpertFormats(MXFP4, Q8_0, MXFP4)


class LongBlocks(WeightFormat):
    """Like GGUF's K types: 256 nibbles, a byte that scales each 32, and a float16. No kernel has heard of it."""

    name = "long blocks"
    block = 256
    planes = (128, 8, 2)
    integers = range(-8, 8)

    def decode(self, codes, factors, scales):
        nibbles = np.stack([codes.reshape(-1, 16) & 15, codes.reshape(-1, 16) >> 4], 1).reshape(-1, 8, 32)
        scales = factors.reshape(-1, 8) * scales.view(np.float16).reshape(-1, 1).astype(np.float32)
        return ((nibbles - np.float32(8)) * scales[..., None]).reshape(len(codes), -1)

    def unpack(self, e, read, sub_block, offset):
        codes = read(0, 16 * sub_block)
        halves = (e.view(half, I8) for half in (codes, e.lshr(codes, like(codes, 4))))
        return [e.add(e.and_(half, like(half, 15)), like(half, offset - 8)) for half in halves]

    def scale(self, e, read, sub_block):
        scales = e.widen_float16(read(2, 0, 2))
        return e.fmul(scales, e.sitofp(read(1, sub_block, 1), scales.type))


LONG_BLOCKS = LongBlocks()


def gguf_blocks(matrix):
    """uint8 [rows, bytes], as a GGUF file has them."""
    rows = len(matrix.planes[0])
    codes, scales = (plane.reshape(-1, size) for plane, size in zip(matrix.planes, matrix.format.planes, strict=True))
    if matrix.format is MXFP4:  # there, byte j has weights j and j + 16
        nibbles = np.stack([codes & 15, codes >> 4], -1).reshape(-1, 32)
        codes = nibbles[:, :16] | nibbles[:, 16:] << 4
    return np.concatenate([scales, codes], 1).reshape(rows, -1)


def dequantize(matrix):
    if matrix.format is LONG_BLOCKS:
        return matrix.decode().astype(np.float64)
    return gguf.dequantize(gguf_blocks(matrix), gguf.GGMLQuantizationType[matrix.format.name]).astype(np.float64)


def random_matrix(rng, weight_format, rows, columns):
    """Its outputs are a few times as large as its inputs, so that SwiGLU's clamps matter."""
    *others, _ = (rng.integers(0, 256, shape, np.uint8) for shape in weight_format.plane_shapes(rows, columns))
    blocks = (rows, columns // weight_format.block)
    if weight_format is MXFP4:
        exponent = 127 - int(np.log2(columns) / 2)
        scales = rng.integers(exponent - 2, exponent + 2, blocks, np.uint8)
    else:
        spread = 74 if weight_format is Q8_0 else 680  # of a weight before its scale
        scales = (rng.uniform(-6, 6, blocks) / spread / np.sqrt(columns)).astype(np.float16).view(np.uint8)
    return Quantized(weight_format, (*others, scales))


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
            gate = np.minimum(x @ w1.T, layout.limit)
            up = np.clip(x @ w3.T, -layout.limit, layout.limit)
            silu = gate * np.exp(-np.logaddexp(0, -gate))
            out += np.where(experts == place, weights, 0).sum(1, np.float64)[:, None] * (silu * up) @ w2.T
        return out


def relative_error(got, want):
    return np.linalg.norm(got - want) / np.linalg.norm(want)

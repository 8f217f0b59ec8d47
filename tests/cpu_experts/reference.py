"""Random experts, and what they compute in float64."""

import numpy as np

from cpu_experts.store import ExpertStore
from cpu_experts.tiers import Tier

VALUES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
TOLERANCE = {Tier.PORTABLE: 2e-6, Tier.AVX2: 0.03, Tier.AVX512: 0.03, Tier.AMX: 0.03}


def dequantize(codes, scales):
    values = np.stack([VALUES[codes & 15], VALUES[codes >> 4]], -1).reshape(*scales.shape, 32)
    return (values * 2.0 ** (scales[..., None] - 127.0)).reshape(*scales.shape[:-1], -1)


def random_matrix(rng, rows, columns):
    """Its outputs are a few times as large as its inputs, so that SwiGLU's clamps matter."""
    exponent = 127 - int(np.log2(columns) / 2)
    codes = rng.integers(0, 256, (rows, columns // 2), np.uint8)
    return codes, rng.integers(exponent - 2, exponent + 2, (rows, columns // 32), np.uint8)


class Bank:
    def __init__(self, layout, count):
        rng = np.random.default_rng(0)
        shapes = [(layout.inter, layout.hidden)] * 2 + [(layout.hidden, layout.inter)]
        self.layout, self.count = layout, count
        self.store = ExpertStore(layout, count, [None] * len(layout.widths))
        self.matrices = [[random_matrix(rng, *shape) for shape in shapes] for _ in range(count)]
        for index, matrices in enumerate(self.matrices):
            self.store.write(index, *matrices)

    def slots(self):
        parts = range(len(self.layout.widths))
        return np.stack([np.concatenate([self.store.slice(n, part) for part in parts]) for n in range(self.count)])

    def batch(self, tokens, top_k, seed=1):
        """With skipped choices, and experts named twice."""
        rng = np.random.default_rng(seed)
        x = rng.standard_normal((tokens, self.layout.hidden), np.float32)
        experts = rng.integers(-1, self.count, (tokens, top_k), np.int32)
        return x, experts, rng.uniform(0.1, 1, (tokens, top_k)).astype(np.float32)

    def expected(self, x, experts, weights):
        out, limit = np.zeros(x.shape), self.layout.limit
        for index, matrices in enumerate(self.matrices):
            w1, w3, w2 = (dequantize(*matrix) for matrix in matrices)
            gate, up = np.minimum(x @ w1.T, limit), np.clip(x @ w3.T, -limit, limit)
            silu = gate * np.exp(-np.logaddexp(0, -gate))
            out += np.where(experts == index, weights, 0).sum(1, np.float64)[:, None] * (silu * up) @ w2.T
        return out


def relative_error(got, want):
    return np.linalg.norm(got - want) / np.linalg.norm(want)

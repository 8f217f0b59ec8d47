"""Random matrices as a GGUF file holds them, and their weights as the gguf library reads them."""

import gguf
import numpy as np


def random_rows(rng, name, rows, columns):
    """uint8 [rows, bytes]: of random bytes, those blocks whose weights have a moderate size."""
    block, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    candidates = rng.integers(0, 256, (8192, size), np.uint8)
    with np.errstate(all="ignore"):
        largest = np.abs(weights_of(name, candidates)).max(1)
    moderate = candidates[(largest > 0.03) & (largest < 0.5)]
    return rng.choice(moderate, rows * columns // block).reshape(rows, -1)


def weights_of(name, rows):
    return gguf.dequantize(rows, gguf.GGMLQuantizationType[name])

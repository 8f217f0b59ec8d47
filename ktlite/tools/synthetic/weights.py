"""The values of a synthetic checkpoint's tensors, made piece by piece as they are written."""

import math
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from ktlite.checkpoint.checkpoint import FLOATS, Expected
from ktlite.models.deepseek_v4.config import Config
from ktlite.tools.synthetic import routing
from ktlite.tools.synthetic.codes import Codes
from ktlite.tools.synthetic.description import identity_size

_ROWS = 1024  # of a table over the vocabulary, at a time
_CHOSEN = 8.0  # in the embedding's channel of an expert that the token picks
_QUIET = 1 / 32  # the gain of what writes to the residual stream, so that 61 layers do not drown the embedding
_FP8_RMS, _FP4_RMS = 0.6, 2.9  # of random codes


def stored_type(name: str, expected: Expected) -> str:
    if expected.dtypes != FLOATS:
        return expected.dtypes[0]
    return "F32" if "hc_" in name or name.endswith(("attn_sink", ".ape", ".bias")) else "BF16"


class Weights:
    """Each layer of the trace has a channel of the embedding for each expert.

    Where the model has more layers than that, they share channels, and number their experts differently.
    """

    def __init__(self, config: Config, trace: Path | None, draft_accuracy: float, seed: int) -> None:
        self._config = config
        self._seed = seed
        rng = np.random.default_rng(seed)
        hidden = config.hidden_size
        experts = config.n_routed_experts
        self._codes = Codes(config, draft_accuracy, rng)
        layers = min(
            (hidden - identity_size(hidden)) // experts, max(config.num_hidden_layers - config.num_hash_layers, 1)
        )
        shape = (layers, experts, config.num_experts_per_tok)
        self._trace = routing.read(trace, *shape) if trace else routing.generate(routing.LEARNED, *shape, rng)
        # Random tensors are windows into these.
        size = hidden * config.moe_intermediate_size
        codes = np.frombuffer(rng.bytes(4 * size), np.uint8)
        normal = rng.standard_normal(size, np.float32) / math.sqrt(hidden)
        self._noise = {
            "I8": codes,
            "F8_E4M3": codes & 0xBF,  # under 2, and never NaN
            "F32": normal,
            "BF16": _bfloat16(normal),
        }

    def pieces(self, name: str, shape: tuple[int, ...], dtype: str) -> Iterable[np.ndarray]:
        """The tensor's data in order, the same whichever thread asks and whenever."""
        rng = np.random.default_rng([self._seed, zlib.crc32(name.encode())])
        if dtype == "F8_E8M0":
            return [_scales(name, shape, rng)]
        if name.endswith("tid2eid"):
            table = routing.generate(routing.HASHED, 1, self._config.n_routed_experts, shape[1], rng)
            return [np.resize(table, shape)]
        values = self._designed(name, shape, rng)
        if values is None:
            return _windows(self._noise[dtype], math.prod(shape), rng)
        return map(_bfloat16, values) if dtype == "BF16" else values

    def _designed(self, name: str, shape: tuple[int, ...], rng: np.random.Generator) -> Iterable[np.ndarray] | None:
        codes = self._codes
        vocabulary = self._config.vocab_size
        blocks = (np.arange(first, min(first + _ROWS, vocabulary)) for first in range(0, vocabulary, _ROWS))
        match name.split("."):
            case ["embed", "weight"]:
                return map(self._embedding, blocks)
            case ["head", "weight"]:
                return (codes.rows(tokens - 1) for tokens in blocks)
            case ["layers", number, "ffn", "gate", "weight"]:
                return [self._router(int(number), rng)]
            case ["mtp", number, "ffn", "gate", "weight"]:
                return [self._router(self._config.num_hidden_layers + int(number), rng)]
            case [*_, "e_proj", "weight"]:
                return [codes.mtp_projection()]
            case [*_, "markov_w1", "weight"]:
                return map(codes.markov_in, blocks)
            case [*_, "markov_w2", "weight"]:
                return map(codes.markov_out, blocks)
            case [*_, "confidence_head", "proj", "weight"]:
                return [codes.confidence()]
        for ending, value in {"norm.weight": 1.0, "_scale": 0.1, "_base": 0.0, ".bias": 0.0}.items():
            if name.endswith(ending):
                return [np.full(shape, value, np.float32)]
        return None

    def _embedding(self, tokens: np.ndarray) -> np.ndarray:
        rows = self._codes.rows(tokens)
        chosen = self._trace[tokens % len(self._trace)]
        channels = chosen + self._config.n_routed_experts * np.arange(chosen.shape[1])[:, None]
        np.put_along_axis(rows, channels.reshape(len(tokens), -1), _CHOSEN, axis=1)
        return rows

    def _router(self, layer: int, rng: np.random.Generator) -> np.ndarray:
        experts = self._config.n_routed_experts
        repeat, trace_layer = divmod(layer - self._config.num_hash_layers, self._trace.shape[1])
        numbering = rng.permutation(experts) if repeat else np.arange(experts)
        router = np.zeros((experts, self._config.hidden_size), np.float32)
        router[numbering, trace_layer * experts + np.arange(experts)] = 1
        return router


def _scales(name: str, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """Powers of two under which a matrix of random codes keeps the size of its input, or quietens it."""
    if name.endswith("e_proj.scale"):
        return np.full(shape, 127, np.uint8)
    block, rms = (32, _FP4_RMS) if ".experts." in name else (128, _FP8_RMS)
    gain = _QUIET if name.endswith(("w2.scale", "wo_b.scale", "h_proj.scale")) else 1
    exponent = 127 + round(math.log2(gain / rms / math.sqrt(shape[1] * block)))
    # Fresh bits for every scale would take longer than writing the codes.
    return np.tile(rng.integers(exponent - 1, exponent + 1, shape[1], np.uint8), shape[0])


def _windows(noise: np.ndarray, count: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
    while count:
        size = min(count, len(noise) // 2)
        start = rng.integers(len(noise) - size)
        yield noise[start : start + size]
        count -= size


def _bfloat16(values: np.ndarray) -> np.ndarray:
    return values.view(np.uint16)[..., 1::2].copy()

"""The values of a synthetic checkpoint's tensors, made piece by piece as they are written.

A tensor's bytes depend on its name and the seed alone, whichever thread asks and whenever.
"""

import math
import zlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from cpu_experts.formats import GGUF_FORMATS
from cpu_experts.quantize import quantize_q8_0
from ktlite.family.synthetic import Layout, Part, Role, Sizes, identity_size
from ktlite.tools.synthetic import routing
from ktlite.tools.synthetic.codes import Codes
from ktlite.tools.synthetic.guesses import Guesses
from ktlite.tools.synthetic.noise import FP4_RMS, FP8_RMS, Noise, as_floats

_ROWS = 1024  # of a table over the vocabulary, at a time
_CHOSEN = 8.0  # in the embedding's channel of an expert that the token picks
_NEARLY_ZERO = 2.0**-24  # float16's least. A run of zeros among other values would be taken for a hole in the file
_GAINS = {Role.RANDOM: 1.0, Role.QUIET: 1 / 32}
_CONSTANTS = {Role.ONES: 1.0, Role.TENTHS: 0.1, Role.ZEROS: 0.0}
_E8M0_ONE = 127
_E4M3_ONE = 0x38
_FP8_SIGNS = np.array([0x00, _E4M3_ONE, 0x80 | _E4M3_ONE], np.uint8)  # at the indexes 0, 1 and -1, those values


class Weights:
    """Each layer of the trace has a channel of the embedding for each expert.

    Where the model has more layers than that, they share channels, and number their experts differently.
    """

    def __init__(
        self, sizes: Sizes, trace: Path | None, draft_accuracy: float, guess_accuracy: float | None, seed: int
    ) -> None:
        self._sizes = sizes
        self._seed = seed
        rng = np.random.default_rng(seed)
        self._codes = Codes(sizes, draft_accuracy, rng)
        layers = min((sizes.hidden - identity_size(sizes.hidden)) // sizes.experts, max(sizes.scored_layers, 1))
        shape = (layers, sizes.experts, sizes.top_k)
        self._trace = routing.read(trace, *shape) if trace else routing.generate(routing.LEARNED, *shape, rng)
        self._guesses = Guesses(sizes, guess_accuracy, rng)
        self._noise = Noise(sizes.hidden * sizes.inter, seed)

    def values(self, name: str, part: Part) -> Iterable[np.ndarray]:
        """In order. Of a matrix in a `Layout`, only the codes."""
        rng = self._rng(name)
        storage = part.storage
        if part.role is Role.HASH_TABLE:
            table = routing.generate(routing.HASHED, 1, self._sizes.experts, part.shape[1], rng)
            return [np.resize(table, part.shape).astype(np.int32 if storage == "I32" else np.int64)]
        if part.role not in _GAINS:
            return (_stored(values, storage) for values in self._designed(part, rng))
        count = math.prod(part.shape)
        if isinstance(storage, Layout):
            return self._noise.windows(storage.codes_dtype, 1, count // 2 if storage.is_fp4 else count, rng)
        if storage in GGUF_FORMATS:
            count //= GGUF_FORMATS[storage].block
        return self._noise.windows(storage, _GAINS[part.role] / math.sqrt(self._sizes.hidden), count, rng)

    def scales(self, name: str, part: Part, shape: tuple[int, ...]) -> np.ndarray:
        """Under which a matrix of random codes keeps the size of its input, or quietens it. All rows have the same."""
        layout = part.storage
        assert isinstance(layout, Layout)
        exponents = np.zeros(shape[1], np.int64)
        if part.role in _GAINS:
            exponents = self._rng(name).integers(-1, 1, shape[1])
        if not layout.global_scale_suffix:
            exponents += _scale_exponent(part)
        if layout.scales_dtype in ("F8_E8M0", "U8"):
            row = (_E8M0_ONE + exponents).astype(np.uint8)
        elif layout.scales_dtype == "F8_E4M3":
            row = (_E4M3_ONE + 8 * exponents).astype(np.uint8)
        else:
            row = as_floats(np.exp2(exponents).astype(np.float32), layout.scales_dtype)
        return np.tile(row, shape[0])

    def global_scale(self, part: Part) -> np.ndarray:
        return np.array([2.0 ** _scale_exponent(part)], np.float32)

    def _rng(self, name: str) -> np.random.Generator:
        return np.random.default_rng([self._seed, zlib.crc32(name.encode())])

    def _designed(self, part: Part, rng: np.random.Generator) -> Iterable[np.ndarray]:
        """float32"""
        codes = self._codes
        vocabulary = self._sizes.vocabulary
        blocks = (np.arange(first, min(first + _ROWS, vocabulary)) for first in range(0, vocabulary, _ROWS))
        match part.role:
            case Role.EMBEDDING:
                return map(self._embedding, blocks)
            case Role.HEAD:
                return (codes.rows(tokens - 1, _NEARLY_ZERO) for tokens in blocks)
            case Role.ROUTER:
                return [self._router(part.layer, part.shape[0], rng)]
            case Role.DRAFT_EMBEDDING:
                return [codes.mtp_projection(part.shape[1])]
            case Role.MARKOV_IN:
                return (codes.markov_in(tokens, part.shape[1]) for tokens in blocks)
            case Role.MARKOV_OUT:
                return (codes.markov_out(tokens, part.shape[1]) for tokens in blocks)
            case Role.CONFIDENCE:
                return [codes.confidence(part.shape[1])]
        if part.feeds_router and not self._guesses.are_exact:
            return [self._router_norm(part)]
        return [np.full(part.shape, _CONSTANTS[part.role], np.float32)]

    def _embedding(self, tokens: np.ndarray) -> np.ndarray:
        rows = self._codes.rows(tokens, _NEARLY_ZERO)
        chosen = self._trace[tokens % len(self._trace)]
        channels = chosen + self._sizes.experts * np.arange(chosen.shape[1])[:, None]
        np.put_along_axis(rows, channels.reshape(len(tokens), -1), _CHOSEN, axis=1)
        return rows

    def _router_norm(self, part: Part) -> np.ndarray:
        adds_one = part.role is Role.ZEROS
        passing, silent = (_NEARLY_ZERO, -1) if adds_one else (1, _NEARLY_ZERO)
        weights = np.full(part.shape, passing, np.float32)
        weights[self._guesses.channels(part.layer)] = silent
        return weights

    def _router(self, layer: int, rows: int, rng: np.random.Generator) -> np.ndarray:
        """A draft block may have fewer experts than the trace, and then each stands for several."""
        experts = self._sizes.experts
        repeat, trace_layer = divmod(layer, self._trace.shape[1])
        numbering = rng.permutation(rows) if repeat else np.arange(rows)
        router = np.full((rows, self._sizes.hidden), _NEARLY_ZERO, np.float32)
        router[numbering[np.arange(experts) * rows // experts], trace_layer * experts + np.arange(experts)] = 1
        if not self._guesses.are_exact:
            router[:, self._guesses.channels(layer)] = self._guesses.noise(rows, _CHOSEN, rng)
        return router


def _scale_exponent(part: Part) -> int:
    assert isinstance(part.storage, Layout)
    if part.role not in _GAINS:
        return 0
    rms = FP4_RMS if part.storage.is_fp4 else FP8_RMS
    return round(math.log2(_GAINS[part.role] / rms / math.sqrt(part.shape[1])))


def _stored(values: np.ndarray, storage: str | Layout) -> np.ndarray:
    """Only signs and zeros are ever designed for a matrix in FP8."""
    if isinstance(storage, Layout):
        return _FP8_SIGNS[values.astype(np.int8)]
    if storage == "Q8_0":
        codes, scales = quantize_q8_0(values).planes
        return np.concatenate([scales.reshape(-1, 2), codes.reshape(-1, GGUF_FORMATS[storage].block)], axis=1)
    return as_floats(values, storage)

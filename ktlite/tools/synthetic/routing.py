"""Traces of routing, as expert ids of shape [tokens, layers, top_k]: generated, or read from a file."""

from pathlib import Path
from statistics import NormalDist
from typing import NamedTuple
from zipfile import BadZipFile

import numpy as np

from ktlite.errors import ConfigError

PERIOD = 8192  # tokens after which a generated trace repeats, with no seam


class ScoreModel(NamedTuple):
    """An expert's score is its popularity, plus terms that drift, plus fresh noise of variance 1. The highest win."""

    popularity: float  # how widely it varies over the experts
    skew: float  # it is log-normal, and this is the deviation of its logarithm
    drifts: tuple[tuple[float, float], ...] = ()  # the variance of each, and its lifetime in tokens


# Fitted to V4-Flash's recorded skew and reuse, which docs/benchmarking.md lists.
LEARNED = ScoreModel(popularity=1.05, skew=0.55, drifts=((6.6, 1.5), (5.0, 500.0)))
HASHED = ScoreModel(popularity=0.155, skew=0.05)


def generate(model: ScoreModel, layers: int, experts: int, top_k: int, rng: np.random.Generator) -> np.ndarray:
    lags = np.minimum(np.arange(PERIOD), PERIOD - np.arange(PERIOD))
    noise = np.where(lags == 0, 1.0, 0.0)
    covariance = sum((variance * np.exp(-lags / life) for variance, life in model.drifts), start=noise)
    gain = np.sqrt(np.fft.rfft(covariance).real).astype(np.float32)
    gain[0] = 0  # what lasts for ever is popularity
    quantiles = np.array([NormalDist().inv_cdf((rank + 0.5) / experts) for rank in range(experts)])
    popularity = model.popularity * np.exp(model.skew * quantiles) / model.skew
    trace = np.empty((PERIOD, layers, top_k), np.int64)
    for layer in range(layers):
        scores = np.fft.irfft(np.fft.rfft(rng.standard_normal((experts, PERIOD), np.float32)) * gain)
        scores += rng.permutation(popularity)[:, None]
        trace[:, layer] = np.argpartition(scores.T, -top_k, axis=1)[:, -top_k:]
    return trace


def read(path: Path, layers: int, experts: int, top_k: int) -> np.ndarray:
    """Up to `layers` of the file's layers, evenly spread."""
    try:
        with np.load(path) as archive:
            trace = archive["experts"]
    except (OSError, ValueError, KeyError, TypeError, EOFError, BadZipFile) as error:
        raise ConfigError(f"{path} is not a NumPy archive with an array 'experts' ({error}).") from None
    if trace.ndim != 3 or trace.shape[2] != top_k or trace.dtype.kind not in "iu" or not trace.size:
        raise ConfigError(f"{path} holds {trace.dtype} {list(trace.shape)}, not integers [tokens, layers, {top_k}].")
    if trace.min() < 0 or trace.max() >= experts:
        raise ConfigError(f"{path} names experts {trace.min()} to {trace.max()}, but a layer has only {experts}.")
    if not np.diff(np.sort(trace)).all():
        raise ConfigError(f"{path} gives some token the same expert twice in one layer.")
    spread = np.linspace(0, trace.shape[1] - 1, min(layers, trace.shape[1]))
    return trace[:, spread.round().astype(int)].astype(np.int64)

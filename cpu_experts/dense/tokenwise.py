"""Work on one token at a time. It is so little that each torch operation would cost more than all of it."""

import math

import numpy as np

from cpu_experts.compiling.native import entry


@entry
def add_rms_norm(
    residual: np.ndarray, update: np.ndarray, multiplier: float, weight: np.ndarray, eps: float, total: np.ndarray,
    normed: np.ndarray,
) -> None:  # fmt: skip
    """total = residual + multiplier × update, and `normed` is its norm. All but `weight` are [T, D]."""
    for token in range(len(residual)):
        squares = 0.0
        for i in range(len(weight)):
            total[token, i] = value = residual[token, i] + np.float32(multiplier) * update[token, i]
            squares += value * value
        inverse = np.float32(1 / math.sqrt(squares / len(weight) + eps))
        for i in range(len(weight)):
            normed[token, i] = total[token, i] * inverse * weight[i]


@entry
def sum_pairs(pair_outputs: np.ndarray, written: np.ndarray, out: np.ndarray) -> None:
    """Add to `out` [T, D] those rows of `pair_outputs` [T × k, D] that are `written` [T, k]."""
    tokens, top_k = written.shape
    for token in range(tokens):
        total = out[token]
        for k in range(top_k):
            if written[token, k]:
                row = pair_outputs[token * top_k + k]
                for i in range(len(total)):
                    total[i] += row[i]


@entry
def route_by_softmax(
    logits: np.ndarray, total: float, lanes: np.ndarray, padding_lane: int, slot_of: np.ndarray, experts: np.ndarray,
    places: np.ndarray, weights: np.ndarray,
) -> None:  # fmt: skip
    """Fill in the best experts [T, k], of equals the first, their slots, and their softmax scaled to sum to `total`."""
    top_k = experts.shape[1]
    for token in range(len(logits)):
        row = logits[token]
        chosen = experts[token]
        for expert in range(len(row)):
            rank = min(expert, top_k)
            while rank and row[expert] > row[chosen[rank - 1]]:
                rank -= 1
            for later in range(min(expert, top_k - 1), rank, -1):
                chosen[later] = chosen[later - 1]
            if rank < top_k:
                chosen[rank] = expert
        denominator = 0.0
        for k in range(top_k):
            weights[token, k] = math.exp(row[chosen[k]] - row[chosen[0]])
            denominator += weights[token, k]
        for k in range(top_k):
            weights[token, k] *= total / denominator
            places[token, k] = slot_of[chosen[k]]
        if lanes[token] == padding_lane:
            chosen[:] = -1
            places[token] = -1

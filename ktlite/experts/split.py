"""Sharing a layer's missed experts between the pools and PCIe. Pure functions of counts and measured rates."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


@dataclass(frozen=True)
class Rates:
    """In seconds, each measured alone."""

    upload: float  # one expert over PCIe
    pool_read: float  # the pools, on an expert that one token chose
    pool_pair: float  # the pools, for each token of an expert that many chose
    contention: float = 1.0  # how many times slower both get while they share the host's memory
    lead: float = 0.0  # how much sooner than the uploads the pools should end

    def together(self, upload: np.ndarray, pool: np.ndarray) -> np.ndarray:
        """When both are done, from the times that each would take alone."""
        return np.maximum(upload, pool) + (self.contention - 1) * np.minimum(upload, pool)


class LayerPlan(NamedTuple):
    """Experts of one layer. Those in none of the three were not chosen, and stay where they are."""

    resident: np.ndarray
    uploaded: np.ndarray  # the most used first
    pooled: np.ndarray


def fetch_shares(rates: Rates, forced_share: float | None, most_misses: int, slots: int) -> np.ndarray:
    """For decode: how many experts cross PCIe, for each number of misses."""
    shares = np.zeros(most_misses + 1, np.int32)
    for misses in range(1, most_misses + 1):
        shares[misses] = min(_upload_count(np.ones(misses), rates, forced_share), slots)
    return shares


def plan_layer(
    counts: np.ndarray, is_resident: np.ndarray, rates: Rates, forced_share: float | None, pool_capacity: int
) -> LayerPlan:
    """For prefill, from how many tokens chose each expert. The pools take at most `pool_capacity` of those choices.

    An upload costs the same whatever an expert's count, so the heavily used experts are the ones to upload.
    """
    missed = np.flatnonzero((counts > 0) & ~is_resident)
    missed = missed[np.argsort(-counts[missed], kind="stable")]
    overflow = int((np.cumsum(counts[missed][::-1]) > pool_capacity).sum())
    uploads = max(_upload_count(counts[missed], rates, forced_share), overflow)
    return LayerPlan(np.flatnonzero((counts > 0) & is_resident), missed[:uploads], missed[uploads:])


def _upload_count(falling_counts: np.ndarray, rates: Rates, forced_share: float | None) -> int:
    if forced_share is not None:
        return round(forced_share * len(falling_counts))
    # A second token hides partly behind the read, so a root of squares fits better than a sum or a maximum.
    each = np.hypot(rates.pool_read, (falling_counts - 1) * rates.pool_pair)
    left_to_pools = np.append(np.cumsum(each[::-1])[::-1] + rates.lead, 0)
    return int(rates.together(np.arange(len(left_to_pools)) * rates.upload, left_to_pools).argmin())

"""Sharing a layer's missed experts between the pools and PCIe. Pure functions of counts and measured rates."""

from dataclasses import dataclass, replace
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
    device_read: float = 0.0  # the GPU, on an expert in its own memory

    def scaled(self, size: float) -> "Rates":
        """For an expert of `size` times the bytes. Its arithmetic stays the same."""
        return replace(
            self, upload=size * self.upload, pool_read=size * self.pool_read, device_read=size * self.device_read
        )

    def together(self, upload: np.ndarray, pool: np.ndarray) -> np.ndarray:
        """When both are done, from the times that each would take alone."""
        return np.maximum(upload, pool) + (self.contention - 1) * np.minimum(upload, pool)


class LayerPlan(NamedTuple):
    """Experts of one layer. Those in none of the three were not chosen, and stay where they are."""

    resident: np.ndarray
    uploaded: np.ndarray  # the most used first
    pooled: np.ndarray


def fetch_shares(rates: Rates, forced_share: float | None, most_tokens: int, top_k: int, slots: int) -> np.ndarray:
    """For decode: how many experts cross PCIe. Row n is for steps of n + 1 tokens, by the number of misses.

    The GPU computes its experts after its fetches, so the pools have that much longer. One token's worth of that time
    goes on the trip to the pools and back.
    """
    further_tokens, misses, fetched = np.ogrid[:most_tokens, : most_tokens * top_k + 1, : slots + 1]
    if forced_share is not None:
        return np.tile(np.round(forced_share * misses.ravel()).clip(max=slots), (most_tokens, 1)).astype(np.int32)
    pool = (misses - fetched) * rates.pool_read - further_tokens * top_k * rates.device_read
    return rates.together(fetched * rates.upload, pool.clip(0)).argmin(2).astype(np.int32)


def plan_layer(
    counts: np.ndarray,
    is_resident: np.ndarray,
    rates: Rates,
    forced_share: float | None,
    pool_capacity: int,
    under_way: int = 0,
) -> LayerPlan:
    """For prefill, from how many tokens chose each expert. The pools take at most `pool_capacity` of those choices.

    An upload costs the same whatever an expert's count, so the heavily used experts are the ones to upload.
    They queue behind the uploads that are already `under_way`.
    """
    resident = np.flatnonzero((counts > 0) & is_resident)
    missed = np.flatnonzero((counts > 0) & ~is_resident)
    if not len(missed):
        return LayerPlan(resident, missed, missed)
    missed = missed[np.argsort(-counts[missed], kind="stable")]
    overflow = int((np.cumsum(counts[missed][::-1]) > pool_capacity).sum())
    uploads = max(_upload_count(counts[missed], rates, forced_share, under_way), overflow)
    return LayerPlan(resident, missed[:uploads], missed[uploads:])


def _upload_count(falling_counts: np.ndarray, rates: Rates, forced_share: float | None, under_way: int) -> int:
    if forced_share is not None:
        return round(forced_share * len(falling_counts))
    # A second token hides partly behind the read, so a root of squares fits better than a sum or a maximum.
    each = np.hypot(rates.pool_read, (falling_counts - 1) * rates.pool_pair)
    left_to_pools = np.append(np.cumsum(each[::-1])[::-1] + rates.lead, 0)
    uploads = under_way + np.arange(len(left_to_pools))
    return int(rates.together(uploads * rates.upload, left_to_pools).argmin())

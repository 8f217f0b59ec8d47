"""What misses cost, from their counts and the rates measured at start-up."""

from typing import NamedTuple

import numpy as np

from ktlite.experts.split import Rates
from ktlite.profile.format import Setup


class Cost(NamedTuple):
    pool_seconds: float
    pcie_seconds: float
    pooled: int  # experts that the pools read

    @property
    def seconds(self) -> float:
        return self.pool_seconds + self.pcie_seconds


def cost_of(misses: list[int], setup: Setup) -> Cost:
    """`misses` counts the layers that missed 0, 1, 2… experts. The pools and PCIe share the time that both take."""
    missed = np.arange(len(misses))
    fetched = np.minimum(np.take(setup.fetches, missed, mode="clip"), missed)
    rates = Rates(setup.upload_seconds or 0, setup.pool_seconds or 0, 0, setup.contention)
    upload = fetched * rates.upload
    pool = (missed - fetched) * rates.pool_read
    weights = misses * rates.together(upload, pool) / np.maximum(upload + pool, 1e-30)
    return Cost(float(weights @ pool), float(weights @ upload), int((missed - fetched) @ misses))

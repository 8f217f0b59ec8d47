"""What misses cost, from their counts and the rates measured at start-up."""

from typing import NamedTuple

import numpy as np

from ktlite.experts.split import Rates
from ktlite.profile.format import Profile, Setup

MOST_FOR_MISSES = 0.9  # of the time beside the drive's. Start-up's rates may be worse than the run's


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


class DecodeSeconds(NamedTuple):
    """A run's, split. The drive's are measured, and the GPU's are what the others leave."""

    gpu: float
    pools: float
    pcie: float
    disk: float

    @classmethod
    def of(cls, profile: Profile) -> "DecodeSeconds":
        run = profile.run
        disk = min(run.disk_seconds, run.decode_seconds)
        rest = run.decode_seconds - disk
        cost = cost_of(run.misses, profile.setup) if run.misses else Cost(0, 0, 0)
        scale = min(MOST_FOR_MISSES * rest / cost.seconds, 1) if cost.seconds else 1
        return cls(rest - scale * cost.seconds, scale * cost.pool_seconds, scale * cost.pcie_seconds, disk)

    def by_tier(self) -> dict[str, float]:
        return {"gpu": self.gpu, "ram": self.pools + self.pcie, "disk": self.disk}

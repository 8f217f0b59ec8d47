"""A rough decode speed, from the bytes that one token reads. Nothing here is measured on the machine."""

from dataclasses import dataclass

import numpy as np

from ktlite.family.experts import ExpertShape
from ktlite.plan import Plan

# Hit rates on DeepSeek-V4-Flash's real routing, by the share of experts that are hot and free to follow it.
_HOT_SHARES = (0, 0.05, 0.1, 0.25, 0.5, 1)
_HIT_RATES = (0, 0.42, 0.56, 0.77, 0.9, 1)
_GPU_EFFICIENCY = 0.6
_LAYER_SECONDS = 100e-6  # the kernels that read few weights
_THREAD_BANDWIDTH = 5e9
_NODE_BANDWIDTH = 120e9


@dataclass(frozen=True)
class Estimate:
    tokens_per_second: float  # of one stream, without speculation
    hit_rate: float
    gpu_bandwidth: float  # bytes per second that it assumes
    pool_bandwidth: float


def estimate_decode(shape: ExpertShape, plan: Plan, gpu_bandwidth: float | None) -> Estimate:
    """Without a GPU's bandwidth, the cores read everything."""
    pools = plan.cores.pools
    pool_bandwidth = min(
        _THREAD_BANDWIDTH * sum(len(pool.cpus) for pool in pools), _NODE_BANDWIDTH * len({pool.node for pool in pools})
    )
    fixed = plan.host.gpu_only
    following = float(np.interp((plan.device.hot_slots - fixed) / max(shape.count - fixed, 1), _HOT_SHARES, _HIT_RATES))
    hit_rate = 1 - (1 - fixed / shape.count) * (1 - following)

    routed = shape.main_layers * shape.top_k * shape.mean_bytes
    device_bandwidth = _GPU_EFFICIENCY * gpu_bandwidth if gpu_bandwidth else pool_bandwidth
    on_device = (plan.device.parts["dense weights"] + hit_rate * routed) / device_bandwidth
    seconds = on_device + (1 - hit_rate) * routed / pool_bandwidth + shape.main_layers * _LAYER_SECONDS
    return Estimate(1 / seconds, hit_rate, gpu_bandwidth or 0, pool_bandwidth)

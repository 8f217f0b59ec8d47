"""A rough decode speed, from the bytes that one token reads. Nothing here is measured on the machine."""

from dataclasses import dataclass

import numpy as np

from cpu_experts.formats import Q8_0
from ktlite.family.contract import Architecture
from ktlite.plan import Plan

# Hit rates on DeepSeek-V4-Flash's real routing, by the share of experts that follow it: in slots, or in all memory.
_HOT_SHARES = (0, 0.05, 0.1, 0.25, 0.5, 1)
_HIT_RATES = (0, 0.42, 0.56, 0.77, 0.9, 1)
_GPU_EFFICIENCY = 0.6
_LAYER_SECONDS = 100e-6  # the kernels that read few weights
_THREAD_BANDWIDTH = 5e9
_NODE_BANDWIDTH = 120e9
_DISK_BANDWIDTH = 3e9
_BFLOAT16_OVER_Q8_0 = 16 / 8.5


@dataclass(frozen=True)
class Estimate:
    tokens_per_second: float  # of one stream, without speculation
    hit_rate: float
    gpu_bandwidth: float  # bytes per second that it assumes
    pool_bandwidth: float
    disk_bandwidth: float
    disk_share: float  # of the choices, those that come from the files
    disk_seconds: float  # of a token
    chunk_disk_seconds: float  # of a long prompt's chunk, which reads all that is only in the files


def estimate_decode(
    model: Architecture, plan: Plan, gpu_bandwidth: float | None, disk_bandwidth: float | None
) -> Estimate:
    """Without a GPU's bandwidth, the cores read everything. Without the drive's, it is a common SSD."""
    shape = model.experts
    disk_bandwidth = disk_bandwidth or _DISK_BANDWIDTH
    pools = plan.cores.pools
    pool_bandwidth = min(
        _THREAD_BANDWIDTH * sum(len(pool.cpus) for pool in pools), _NODE_BANDWIDTH * len({pool.node for pool in pools})
    )
    hit_rate = float(np.interp(plan.device.hot_slots / shape.count, _HOT_SHARES, _HIT_RATES))
    disk_share = 1 - float(np.interp(1 - plan.host.on_disk / shape.count, _HOT_SHARES, _HIT_RATES))
    is_converted = model.conversion and shape.formats[0].down is Q8_0
    seconds_a_byte = (_BFLOAT16_OVER_Q8_0 if is_converted else 1) / disk_bandwidth

    routed = shape.main_layers * shape.top_k * shape.mean_bytes
    device_bandwidth = _GPU_EFFICIENCY * gpu_bandwidth if gpu_bandwidth else pool_bandwidth
    on_device = (plan.device.parts["dense weights"] + hit_rate * routed) / device_bandwidth
    seconds = on_device + (1 - hit_rate) * routed / pool_bandwidth + shape.main_layers * _LAYER_SECONDS
    disk_seconds = disk_share * routed * seconds_a_byte
    return Estimate(
        tokens_per_second=1 / (seconds + disk_seconds),
        hit_rate=hit_rate,
        gpu_bandwidth=gpu_bandwidth or 0,
        pool_bandwidth=pool_bandwidth,
        disk_bandwidth=disk_bandwidth,
        disk_share=disk_share,
        disk_seconds=disk_seconds,
        chunk_disk_seconds=shape.bytes_of(plan.host.class_on_disk) * seconds_a_byte,
    )

"""Speeds, from the bytes that a token reads and the arithmetic that it takes. Nothing here is measured on the machine.

The GPU's constants are fitted to 12 layers of DeepSeek-V4-Flash on an H200, and the cores' to the same host's pools.
"""

from dataclasses import dataclass

import numpy as np

from cpu_experts.formats import Q8_0
from cpu_experts.tiers import Tier
from ktlite.config import Config
from ktlite.family.contract import Architecture
from ktlite.plan import Plan
from ktlite.plan.dense import DenseWork

# Hit rates on DeepSeek-V4-Flash's real routing, by the share of experts that follow it: in slots, or in all memory.
_HOT_SHARES = (0, 0.05, 0.1, 0.25, 0.5, 1)
_HIT_RATES = (0, 0.42, 0.56, 0.77, 0.9, 1)
_GPU_EFFICIENCY = 0.64  # the share of its nominal bandwidth at which one token's products read
_LAYER_SECONDS = 45e-6  # the kernels that read few weights
_GPU_FLOP_PER_BYTE = 62  # prefill's arithmetic for each byte of nominal bandwidth, since cards grow in both
_PCIE_BANDWIDTH = 55e9
_THREAD_BANDWIDTH = 8e9
_THREAD_FLOPS = 65e9  # with AVX2, as the default model's prefill measured
_AMX_THREAD_FLOPS = 340e9  # on experts, beside a GPU
_NODE_BANDWIDTH = 120e9
_DISK_BANDWIDTH = 3e9
_BFLOAT16_OVER_Q8_0 = 16 / 8.5
_LONG_PROMPT = 32768


@dataclass(frozen=True)
class Bandwidths:
    """In bytes per second."""

    gpu: float  # nominal, or 0 where the cores do all the work
    pools: float
    disk: float


@dataclass(frozen=True)
class DecodeEstimate:
    tokens_per_second: float  # of one stream, without speculation
    hit_rate: float
    gpu_bandwidth: float  # bytes per second that it assumes
    pool_bandwidth: float
    disk_bandwidth: float
    disk_share: float  # of the choices, those that come from the files
    disk_seconds: float  # of a token
    chunk_disk_seconds: float  # of a long prompt's chunk, which reads all that is only in the files


@dataclass(frozen=True)
class PrefillEstimate:
    tokens: int  # of a prompt of which nothing is cached
    seconds: float
    pcie_bandwidth: float  # bytes per second that it assumes, or 0 if no expert is uploaded


def assume_bandwidths(config: Config, plan: Plan, gpu: float) -> Bandwidths:
    """What the settings leave open is that of common cores, memory and SSDs."""
    nodes = len({pool.node for pool in plan.cores.pools})
    usual = min(_THREAD_BANDWIDTH * _threads(plan), _NODE_BANDWIDTH * nodes)
    pools = config.ram_bandwidth * 1e9 if config.ram_bandwidth else usual
    disk = config.disk_rate * 1e9 if config.disk_rate else _DISK_BANDWIDTH
    return Bandwidths(gpu, pools, disk)


def estimate_decode(model: Architecture, dense: DenseWork, plan: Plan, bandwidths: Bandwidths) -> DecodeEstimate:
    """After a short prompt. The device, the pools and the drive work one after the other."""
    shape = model.experts
    hit_rate = _hit_rate(plan.device.hot_slots / shape.count)
    disk_share = 1 - _hit_rate(1 - plan.host.on_disk / shape.count)
    routed = shape.main_layers * shape.top_k * shape.mean_bytes
    device_bandwidth = _GPU_EFFICIENCY * bandwidths.gpu or bandwidths.pools
    layers = shape.main_layers + len(shape.dense_layers)

    device_seconds = (dense.step_bytes + hit_rate * routed) / device_bandwidth + layers * _LAYER_SECONDS
    pool_seconds = (1 - hit_rate) * routed / bandwidths.pools
    disk_seconds = _read_seconds(model, disk_share * routed, bandwidths)
    return DecodeEstimate(
        tokens_per_second=1 / (device_seconds + pool_seconds + disk_seconds),
        hit_rate=hit_rate,
        gpu_bandwidth=bandwidths.gpu,
        pool_bandwidth=bandwidths.pools,
        disk_bandwidth=bandwidths.disk,
        disk_share=disk_share,
        disk_seconds=disk_seconds,
        chunk_disk_seconds=_chunk_disk_seconds(model, plan, bandwidths),
    )


def estimate_prefill(model: Architecture, dense: DenseWork, plan: Plan, bandwidths: Bandwidths) -> PrefillEstimate:
    """PCIe and the pools share a chunk's cold experts, behind the hot ones. The absent are read behind everything."""
    shape = model.experts
    device = plan.device
    tokens = min(_LONG_PROMPT, device.max_model_len)
    flops = _GPU_FLOP_PER_BYTE * bandwidths.gpu or _THREAD_FLOPS * _threads(plan)
    routed_parameters = shape.main_layers * shape.top_k * 3 * shape.hidden * shape.inter
    cold_bytes = shape.total_bytes - shape.bytes_of(device.class_slots) if bandwidths.gpu else 0
    pcie_bandwidth = min(_PCIE_BANDWIDTH, bandwidths.pools)
    pool_flops = (_AMX_THREAD_FLOPS if plan.tier is Tier.AMX else _THREAD_FLOPS) * _threads(plan)
    disk_seconds = _chunk_disk_seconds(model, plan, bandwidths)

    seconds = 0.0
    for start in range(0, tokens, device.chunk):
        chunk = min(device.chunk, tokens - start)
        attention = 2 * dense.attention_width * (start + chunk / 2)  # a token's products with keys and with values
        dense_seconds = 2 * (dense.layer_parameters + attention) * chunk / flops
        routed_operations = 2 * routed_parameters * chunk
        pool_rate = shape.total_bytes * pool_flops / routed_operations  # bytes of experts a second
        cold_rate = min(pcie_bandwidth + pool_rate, bandwidths.pools)
        expert_seconds = max(routed_operations / flops, cold_bytes / cold_rate)
        seconds += max(dense_seconds + expert_seconds, disk_seconds)
    return PrefillEstimate(tokens, seconds, pcie_bandwidth if cold_bytes else 0)


def _threads(plan: Plan) -> int:
    return sum(len(pool.cpus) for pool in plan.cores.pools)


def _hit_rate(share_of_experts: float) -> float:
    return float(np.interp(share_of_experts, _HOT_SHARES, _HIT_RATES))


def _chunk_disk_seconds(model: Architecture, plan: Plan, bandwidths: Bandwidths) -> float:
    """A chunk of a prompt reads every expert that is on disk."""
    return _read_seconds(model, model.experts.bytes_of(plan.host.class_on_disk), bandwidths)


def _read_seconds(model: Architecture, expert_bytes: float, bandwidths: Bandwidths) -> float:
    """From the files, where experts that are converted while loading are larger."""
    if model.conversion and model.experts.formats[0].down is Q8_0:
        expert_bytes *= _BFLOAT16_OVER_Q8_0
    return expert_bytes / bandwidths.disk

"""What goes where. A pure function of sizes, which needs no weights or card: `serve` follows it, `plan` shows it."""

from dataclasses import dataclass

from msgspec.structs import replace

from cpu_experts.tiers import Tier
from gpu_attention.tokens import FEW_TOKENS, pages_for
from ktlite.config import Config
from ktlite.errors import ConfigError
from ktlite.family.contract import Architecture, Numerics
from ktlite.family.experts import ExpertShape
from ktlite.family.tables import tables_of
from ktlite.family.vision import vision_bytes
from ktlite.plan.cores import Cores, choose_cores, choose_tier
from ktlite.plan.device import TILE_TOKENS, DeviceSizes, MemoryPlan, plan_device
from ktlite.plan.host import HostPlan, HostSizes, HotSlots
from ktlite.plan.kv_cache import Fp8Gain, fp8_gain, fp8_remedy
from ktlite.plan.machine import GB, Machine
from ktlite.plan.tables import TablePlan, plan_tables

__all__ = ["GB", "TILE_TOKENS", "MemoryPlan", "Plan", "make_plan"]

_MAILBOX_TOKENS = 2048  # on a GPU, the most choices of one layer of prefill that the pools take
_MOST_CACHED_TOKENS = 8 << 20  # in RAM, unasked. An idle scheduler audits every page
_SPARE_RAM_SHARE = 0.125  # without a GPU, the most that a second copy of all experts may take


@dataclass(frozen=True)
class Plan:
    device: MemoryPlan
    host: HostPlan
    tables: TablePlan
    cores: Cores
    tier: Tier
    mailbox_tokens: int
    notices: tuple[str, ...]  # what costs speed, and how much
    fp8_gain: Fp8Gain | None  # if the KV cache could be FP8, and is not


def make_plan(model: Architecture, numerics: Numerics, config: Config, machine: Machine) -> Plan:
    """Settings that are given are met, or refused with a value that would work."""
    tier = choose_tier(config, machine)
    cores = choose_cores(config, machine, model.experts)
    shape = model.experts.in_slices(cores.widths)
    device_sizes = DeviceSizes(model, numerics, config, machine.gpu, cores.widths)
    fp8_sizes = DeviceSizes(model, numerics._replace(fp8_cache=True), config, machine.gpu, cores.widths)
    weights_in_ram = {"embedding": device_sizes.embedding_in_ram, "vision encoder": vision_bytes(model)}
    host_sizes = HostSizes(shape, config, machine, cores, _MAILBOX_TOKENS, weights_in_ram)
    if machine.gpu:
        try:
            device = plan_device(device_sizes, config, machine.gpu.memory)
        except ConfigError as error:
            raise ConfigError(_sentences(str(error), fp8_remedy(fp8_sizes, config, machine.gpu.memory))) from None
        host = host_sizes.plan(HotSlots(device.gpu_experts, device.class_slots))
        if host.on_disk:  # then each hot expert that makes way costs reads from the drive
            device = plan_device(device_sizes, config, machine.gpu.memory, experts_first=True)
            host = host_sizes.plan(HotSlots(device.gpu_experts, device.class_slots))
        mailbox_tokens = _MAILBOX_TOKENS
    else:
        if config.gpu_experts == "auto":
            config = replace(config, gpu_experts=_hot_without_gpu(shape, config, machine, cores))
        hot = HotSlots(int(config.gpu_experts), device_sizes.slots(int(config.gpu_experts)).hot)
        budget = host_sizes.left_for_cpu_device(hot, device_sizes.least_total(config))
        try:
            device = plan_device(device_sizes, config, budget)
        except ConfigError as error:
            raise ConfigError(_sentences(host_sizes.cgroup_note(), str(error))) from None
        host = host_sizes.plan(hot, device.total)
        mailbox_tokens = max(device.chunk, FEW_TOKENS)

    tables = plan_tables(tables_of(model), config.lookup_tables, host.total, host.budget)
    if tables.in_ram:
        host.parts["look-up tables"] = tables.ram_bytes
    host = host_sizes.with_idle_ram(host, pages_for(_MOST_CACHED_TOKENS) * device_sizes.page_bytes)

    notices = [model.conversion] if model.conversion else []
    notices += cores.notices
    if machine.tiers == (Tier.PORTABLE,):
        notices.append("This CPU has no AVX2, so the pools use the portable kernels, which are several times slower.")
    if host.on_disk:
        cause = "RAM is short" if config.ram_experts == "auto" else f"--ram-experts is {config.ram_experts}"
        short = (
            f"{cause}, so {host.on_disk} of the {shape.count} experts are only in the model's files at any time. "
            "A token that chooses one waits for the drive, which should be a fast SSD."
        )
        remedies = (host_sizes.why_short(), host_sizes.cache_remedy()) if config.ram_experts == "auto" else ()
        notices.append(_sentences(short, *remedies))
    return Plan(
        device, host, tables, cores, tier, mailbox_tokens, tuple(notices), fp8_gain(device_sizes, fp8_sizes, device)
    )


def _sentences(*sentences: str) -> str:
    return " ".join(filter(None, sentences))


def _hot_without_gpu(shape: ExpertShape, config: Config, machine: Machine, cores: Cores) -> int:
    """All or none. The scheduler's threads are as fast as a single pool's, and spare each layer a round trip."""
    if config.ram_experts != "auto" and config.ram_experts < shape.per_layer:
        return 0  # its slots would be RAM too
    small = shape.total_bytes <= _SPARE_RAM_SHARE * machine.topology.available_memory
    return shape.per_layer if small and len(cores.pools) == 1 else 0

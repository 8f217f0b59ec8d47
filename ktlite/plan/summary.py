"""The plan as users see it: plain data, that data as text, and the lines of a start's log."""

import logging
from collections.abc import Iterator
from typing import Any

from gpu_attention.tokens import PAGE_TOKENS
from ktlite.config import Config
from ktlite.family.contract import Architecture
from ktlite.family.experts import ExpertShape
from ktlite.plan import GB, Plan, make_plan
from ktlite.plan.cores import format_cpu_list
from ktlite.plan.dense import DenseWork
from ktlite.plan.estimate import assume_bandwidths, estimate_decode, estimate_prefill
from ktlite.plan.kv_cache import choose_numerics
from ktlite.plan.machine import Assumed, Machine

log = logging.getLogger(__name__)

SUMMARY_VERSION = 1


def summarize(
    model: Architecture, dense: DenseWork, file_bytes: int, config: Config, assumed: Assumed
) -> dict[str, Any]:
    """Sizes are in bytes."""
    machine = assumed.machine
    shape = model.experts
    plan = make_plan(model, choose_numerics(model, config), config, machine)
    device = plan.device
    host = plan.host
    bandwidths = assume_bandwidths(config, plan, assumed.gpu_bandwidth)
    disk = {"model": file_bytes, "prefix cache": _folder_bytes(config)}
    pools = [
        {
            "node": pool.node,
            "cores": format_cpu_list(pool.cpus),
            "threads": len(pool.cpus),
            "width": width,
            "bytes": host.parts["experts"] * width // shape.inter,
        }
        for pool, width in zip(plan.cores.pools, plan.cores.widths, strict=True)
    ]
    return {
        "version": SUMMARY_VERSION,
        "model": _model(model),
        "size_classes": _size_classes(shape, plan),
        "assumptions": assumed.assumptions,
        "gpu": machine.gpu.name if machine.gpu else None,
        "device": {"budget": device.budget, "total": device.total, "parts": device.parts},
        "ram": {"budget": host.budget, "total": host.total, "parts": host.parts},
        "disk": {"total": sum(disk.values()), "parts": disk},
        "lookup_tables": _tables(plan),
        "pools": pools,
        "cpu_tier": plan.tier if assumed.cpu_known or config.precision == "reference" else config.cpu_tier,
        "spare_cores": format_cpu_list(plan.cores.spare),
        "gpu_experts": device.gpu_experts,
        "most_gpu_experts": device.most_gpu_experts,
        "hot_experts": device.hot_slots,
        "gpu_only_experts": host.gpu_only,
        "ram_experts": host.ram_experts,
        "tiers": _tiers(shape, plan),
        "max_model_len": device.max_model_len,
        "cache_tokens": _cache_tokens(config, plan),
        "prefill_chunk": device.chunk,
        "kv_cache": config.kv_cache,
        "fp8_gain": vars(plan.fp8_gain) if plan.fp8_gain else None,
        "decode_estimate": vars(estimate_decode(model, dense, plan, bandwidths)),
        "prefill_estimate": vars(estimate_prefill(model, dense, plan, bandwidths)),
        "notices": plan.notices,
    }


def log_plan(architecture: Architecture, config: Config, machine: Machine, plan: Plan) -> None:
    shape = architecture.experts
    device = plan.device
    log.info("%s, in %s precision", _title(_model(architecture)), config.precision)
    for each in _size_classes(shape, plan):
        log.info("%s", _size_class(each))
    for notice in plan.notices:
        log.warning(notice)
    for place, parts in (
        (f"On {machine.gpu.name if machine.gpu else 'the CPU device'}", device.parts),
        ("In RAM", plan.host.parts),
    ):
        log.info("%s: %s", place, ", ".join(f"{part} {size / GB:.2f} GB" for part, size in parts.items() if size))
    for line in _left_on_disk(_tables(plan)):
        log.info("%s", line)
    log.info("The context is %d tokens, prefilled %d at a time", device.max_model_len, device.chunk)
    log.info("%s", _cache(_cache_tokens(config, plan), machine.gpu is not None))
    if config.kv_cache == "fp8":
        log.info("The KV cache is FP8")
    elif plan.fp8_gain:
        log.info("%s", _fp8_gain(vars(plan.fp8_gain), vars(plan.device)))
    for number, (pool, width) in enumerate(zip(plan.cores.pools, plan.cores.widths, strict=True)):
        log.info(
            "Pool %d on NUMA node %s: %d threads with %s kernels, and %d of every expert's %d channels (%.2f GB)",
            *(number, pool.node or 0, len(pool.cpus), plan.tier, width, shape.inter),
            plan.host.parts["experts"] * width / shape.inter / GB,
        )


def as_text(summary: dict[str, Any]) -> str:
    heading = [_title(summary["model"]), *(f"  {_size_class(each)}" for each in summary["size_classes"])]
    if summary["assumptions"]:
        heading.append(f"Assumed: {', '.join(summary['assumptions'])}")
    sections = [
        heading,
        _memory(f"On {summary['gpu'] or 'the CPU device'}", summary["device"]),
        _memory("In RAM", summary["ram"]),
        _memory("On disk", summary["disk"]),
        _left_on_disk(summary["lookup_tables"]),
        _where_experts_are(summary),
        [_cache(summary["cache_tokens"], summary["gpu"] is not None)],
        _pools(summary),
        _settings(summary),
        _estimates(summary["decode_estimate"], summary["prefill_estimate"]),
        [f"Note: {notice}" for notice in summary["notices"]],
    ]
    return "\n\n".join(text for lines in sections if (text := "\n".join(lines)))


def _model(model: Architecture) -> dict[str, Any]:
    shape = model.experts
    return {
        "name": model.name,
        "layers": shape.main_layers,
        "dense_layers": len(shape.dense_layers),
        "draft_layers": shape.draft_layers,
        "experts": shape.per_layer,
        "width": shape.inter,
    }


def _size_classes(shape: ExpertShape, plan: Plan) -> list[dict[str, Any]]:
    return [
        {
            "formats": str(each.formats),
            "layers": tuple(shape.layer_numbers[layer] for layer in each.layers),
            "experts": each.count,
            "expert_bytes": each.expert_bytes,
            "hot_experts": hot,
        }
        for each, hot in zip(shape.classes, plan.device.class_slots, strict=True)
    ]


def _folder_bytes(config: Config) -> int:
    return int(config.cache_dir_size * GB) if config.cache_dir and config.prefix_cache else 0


def _cache_tokens(config: Config, plan: Plan) -> dict[str, int]:
    """Of each tier. Below the device, snapshots take some of that room."""
    device = plan.device
    page_bytes = device.parts["cache"] // device.pages
    lower = {"ram": plan.host.cache_ram, "folder": _folder_bytes(config)}
    return {"device": device.cache_tokens} | {tier: size // page_bytes * PAGE_TOKENS for tier, size in lower.items()}


def _cache(tokens: dict[str, int], on_gpu: bool) -> str:
    text = f"All running requests share a KV cache of {tokens['device']} tokens{' on the GPU' if on_gpu else ''}"
    places = {"ram": "RAM", "folder": "--cache-dir"}
    if lower := [f"{tokens[tier]} in {place}" for tier, place in places.items() if tokens[tier]]:
        text += f". Cached prompts get up to {' and '.join(lower)}"
    return text


def _tables(plan: Plan) -> dict[str, int]:
    return {"in_ram": plan.tables.ram_bytes, "on_disk": plan.tables.disk_bytes}


def _left_on_disk(tables: dict[str, int]) -> Iterator[str]:
    if size := tables["on_disk"]:
        yield f"Left in the checkpoint's files: look-up tables {size / GB:.2f} GB, whose rows are read as needed"


def _tiers(shape: ExpertShape, plan: Plan) -> dict[str, dict[str, int]]:
    """Each expert counts once, in the fastest tier that has it."""
    hot = plan.device.class_slots
    on_disk = plan.host.class_on_disk
    in_ram = [each.count - slots - absent for each, slots, absent in zip(shape.classes, hot, on_disk, strict=True)]
    tiers = {"gpu": hot, "ram": in_ram, "disk": on_disk}
    return {tier: {"experts": sum(counts), "bytes": shape.bytes_of(counts)} for tier, counts in tiers.items()}


def _title(model: dict[str, Any]) -> str:
    title = f"{model['name']}: {model['layers']} layers of {model['experts']} experts"
    if model["dense_layers"]:
        title += f", beside {model['dense_layers']} without"
    return f"{title}, and {model['draft_layers']} in its draft head" if model["draft_layers"] else title


def _size_class(each: dict[str, Any]) -> str:
    size = each["expert_bytes"] / (1 << 20)
    return f"{each['formats']}: {each['experts']} experts of {size:.3g} MB, of which {each['hot_experts']} are hot"


def _memory(title: str, memory: dict[str, Any]) -> Iterator[str]:
    budget = f" of {memory['budget'] / GB:.2f}" if "budget" in memory else ""
    yield f"{title}: {memory['total'] / GB:.2f}{budget} GB"
    yield from (f"  {part:<22}{size / GB:8.2f} GB" for part, size in memory["parts"].items() if size)


def _where_experts_are(summary: dict[str, Any]) -> Iterator[str]:
    names = {"gpu": "hot", "ram": "cold, in RAM", "disk": "only in the files"}
    yield "The experts:"
    for tier, held in summary["tiers"].items():
        yield f"  {names[tier]:<22}{held['bytes'] / GB:8.2f} GB{held['experts']:8}"


def _pools(summary: dict[str, Any]) -> Iterator[str]:
    tier = summary["cpu_tier"]
    yield "Pools, with the best kernels that the CPU has:" if tier == "auto" else f"Pools, with {tier} kernels:"
    for pool in summary["pools"]:
        node = "any node" if pool["node"] is None else f"node {pool['node']}"
        yield (
            f"  {node}: {pool['bytes'] / GB:.2f} GB, {pool['width']} of each expert's {summary['model']['width']} "
            f"channels, {pool['threads']} threads on cores {pool['cores']}"
        )
    if summary["spare_cores"]:
        yield f"  left for the scheduler: cores {summary['spare_cores']}"


def _settings(summary: dict[str, Any]) -> Iterator[str]:
    hot = summary["hot_experts"] / sum(each["experts"] for each in summary["size_classes"])
    yield "Settings:"
    yield (
        f"  --gpu-experts {summary['gpu_experts']} ({hot:.0%} are hot; "
        f"the most that fits beside this context is {summary['most_gpu_experts']})"
    )
    yield f"  --ram-experts {summary['ram_experts']}"
    yield f"  --max-model-len {summary['max_model_len']}"
    yield f"  --cache-tokens {summary['cache_tokens']['device']}"
    yield f"  --prefill-chunk {summary['prefill_chunk']}"
    if summary["kv_cache"] == "fp8":
        yield "  --kv-cache fp8"
    elif summary["fp8_gain"]:
        yield f"  {_fp8_gain(summary['fp8_gain'], summary)}"


def _fp8_gain(gain: dict[str, int], planned: dict[str, Any]) -> str:
    flags = {"gpu_experts": "--gpu-experts", "max_model_len": "--max-model-len"}
    larger = " or ".join(f"{flag} {gain[key]}" for key, flag in flags.items() if gain[key] > planned[key])
    freed = f"--kv-cache fp8 would free {gain['freed_bytes'] / GB:.2f} GB"
    return f"{freed}, with which {larger} would fit" if larger else freed


def _rounded(value: float) -> str:
    """To two significant digits."""
    return f"{float(f'{value:.2g}'):g}"


def _estimates(estimate: dict[str, float], prefill: dict[str, float]) -> Iterator[str]:
    speed = _rounded(estimate["tokens_per_second"])
    pools = estimate["pool_bandwidth"] / 1e9
    gpu = f"a GPU of {estimate['gpu_bandwidth'] / 1e9:.0f} GB/s, " if estimate["gpu_bandwidth"] else ""
    yield f"Decode estimate, not a measurement: about {speed} tokens/s for one stream, without drafts"
    yield f"  It assumes {gpu}cores that read {pools:.0f} GB/s, and {estimate['hit_rate']:.0%} hits."
    if estimate["disk_share"]:
        yield (
            f"  It also assumes a drive of {estimate['disk_bandwidth'] / 1e9:.2g} GB/s (`ktlite tune` measures yours), "
            f"for {estimate['disk_share']:.0%} of the choices."
        )
        yield (
            f"  The drive then takes {1000 * estimate['disk_seconds']:.0f} ms of a token, and "
            f"{estimate['chunk_disk_seconds']:.1f} s for each chunk of a long prompt."
        )
    pcie = f", with uploads at {prefill['pcie_bandwidth'] / 1e9:.0f} GB/s" if prefill["pcie_bandwidth"] else ""
    yield (
        f"Prefill estimate: about {_rounded(prefill['seconds'])} s for {prefill['tokens']} tokens "
        f"({_rounded(prefill['tokens'] / prefill['seconds'])} tokens/s){pcie}"
    )

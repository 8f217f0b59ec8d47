"""The profile's side of start-up: the usage that places the experts, and what was chosen and measured."""

import logging
import operator
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import numpy as np

from cpu_experts.bandwidth import read_bandwidth
from ktlite.config import Config
from ktlite.engine.runner.runner import Runner
from ktlite.experts.host import HostExperts
from ktlite.experts.placement import with_draft_layers
from ktlite.family.contract import Architecture
from ktlite.messages import FirstProfile
from ktlite.plan import Plan
from ktlite.plan.device import DeviceSizes
from ktlite.plan.machine import Machine
from ktlite.profile.files import earlier_usage, own_profile
from ktlite.profile.format import Pool, Profile, Setup, Shape, SizeClass, Usage, encode

log = logging.getLogger(__name__)

_ROUNDS = 9


@dataclass(frozen=True)
class EarlierUsage:
    """What `--profile` holds from earlier runs."""

    path: Path | None
    shape: Shape
    usage: Usage

    @classmethod
    def read(cls, config: Config, architecture: Architecture) -> "EarlierUsage":
        experts = architecture.experts
        shape = Shape(
            family=architecture.name,
            layers=experts.main_layers,
            table_layers=experts.table_layers,
            experts=experts.per_layer,
            top_k=experts.top_k,
            expert_bytes=experts.mean_bytes,
            layer_numbers=experts.layer_numbers[: experts.main_layers] if experts.dense_layers else (),
        )
        path = own_profile(Path(config.profile).expanduser().resolve(), shape) if config.profile else None
        usage = earlier_usage(path, shape)
        if usage.tokens:
            log.info("Placing experts by the %d tokens counted in %s", usage.tokens, path)
        return cls(path, shape, usage)

    def for_placement(self, draft_layers: int) -> np.ndarray:
        return with_draft_layers(self.usage.per_token(self.shape), draft_layers)


def first_profile(
    earlier: EarlierUsage, config: Config, machine: Machine, plan: Plan, sizes: DeviceSizes, runner: Runner
) -> FirstProfile:
    """Uses the pools, so call it before the first request."""
    experts = runner.experts
    host = experts.host
    device = plan.device
    rates = experts.rates if machine.gpu and experts.slots.staging_count else None
    values = _worth_predicting(device.gpu_experts, device.most_gpu_experts, host.shape.per_layer)
    hot = {value: sizes.slots(value).hot for value in values}
    if not plan.host.on_disk:  # then the run cannot tell what the drive would cost
        hot = {
            value: counts for value, counts in hot.items() if all(map(operator.ge, counts, plan.host.class_gpu_only))
        }
    size_classes = [
        SizeClass(
            formats=str(each.formats),
            layers=list(each.layers),
            expert_bytes=each.expert_bytes,
            slots={value: counts[index] for value, counts in hot.items()},
            gpu_only=plan.host.class_gpu_only[index],
            on_disk=plan.host.class_on_disk[index],
        )
        for index, each in enumerate(host.shape.classes)
    ]
    setup = Setup(
        model=config.served_model_name or config.model,
        gpu=machine.gpu.name if machine.gpu else None,
        gpu_experts=device.gpu_experts,
        most_gpu_experts=device.most_gpu_experts,
        slots={value: sum(counts) for value, counts in hot.items()},
        size_classes=size_classes,
        gpu_only=plan.host.gpu_only,
        ram_experts=plan.host.ram_experts,
        dynamic=config.placement == "dynamic",
        promotion=config.promotion,
        speculate=runner.speculate,
        tier=str(plan.tier),
        pools=[_pool(host, plan, part) for part in range(len(plan.cores.pools))],
        pool_seconds=rates.pool_read if rates else _pool_seconds(host),
        upload_seconds=rates.upload if rates else None,
        contention=rates.contention if rates else 1.0,
        fetches=experts.fetch_shares(rates)[0].tolist() if rates else [0],
    )
    profile = Profile(shape=earlier.shape, setup=setup, usage=earlier.usage)
    return FirstProfile(encode(profile), str(earlier.path) if earlier.path else None)


def _worth_predicting(now: int, most: int, per_layer: int) -> set[int]:
    shares = (per_layer // divisor for divisor in (16, 8, 4, 2, 1))
    return {0, now // 2, now, min(2 * now, per_layer), most, 3 * per_layer // 4, *shares}


def _pool(host: HostExperts, plan: Plan, part: int) -> Pool:
    spec = plan.cores.pools[part]
    slice_bytes = host.shape.mean_bytes * plan.cores.widths[part] // host.shape.inter
    limit = read_bandwidth([host.store.region(part)], [spec]) or None
    return Pool(node=spec.node, threads=len(spec.cpus), slice_bytes=slice_bytes, limit=limit)


def _pool_seconds(host: HostExperts) -> float | None:
    """For each expert, of mean size, of a token that misses them all."""
    shape = host.shape
    places = host.store.places[host.commonest_class]
    top_k = host.mailbox.top_k
    if len(places) < top_k:
        return None
    host.mailbox.x[0] = host.mailbox.weights[0] = 1
    laps = []
    for chosen in np.resize(places, (_ROUNDS, top_k)):
        host.mailbox.experts[0] = chosen
        started = time.perf_counter()
        host.pools.submit(1)
        host.pools.wait()
        laps.append(time.perf_counter() - started)
    return median(laps) / top_k * shape.mean_bytes / shape.classes[host.commonest_class].expert_bytes

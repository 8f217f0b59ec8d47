"""The KV cache's type: which the settings choose, and what FP8 would gain."""

from dataclasses import dataclass

from ktlite.config import Config
from ktlite.errors import ConfigError
from ktlite.family.contract import PRECISIONS, Architecture, Numerics
from ktlite.plan.device import Choice, DeviceSizes, MemoryPlan, plan_device


@dataclass(frozen=True)
class Fp8Gain:
    """The memory that it frees gives either more hot experts or a longer context."""

    freed_bytes: int
    gpu_experts: int
    max_model_len: int


def choose_numerics(model: Architecture, config: Config) -> Numerics:
    numerics = PRECISIONS[config.precision]
    if config.kv_cache == "bf16":
        return numerics
    with_fp8 = numerics._replace(fp8_cache=True)
    if model.state_layout(with_fp8).page_bytes == model.state_layout(numerics).page_bytes:
        raise ConfigError(
            f"--kv-cache fp8 does not apply to {model.name}, which keeps a compressed cache in the format that it was "
            "trained with. Leave --kv-cache out."
        )
    return with_fp8


def fp8_gain(sizes: DeviceSizes, fp8_sizes: DeviceSizes, plan: MemoryPlan) -> Fp8Gain | None:
    """None if the cache is FP8 already, or cannot be."""
    if fp8_sizes.page_bytes == sizes.page_bytes:
        return None
    choice = Choice(plan.gpu_experts, plan.max_model_len, plan.chunk)
    return Fp8Gain(
        freed_bytes=sizes.total(choice) - fp8_sizes.total(choice),
        gpu_experts=fp8_sizes.most_experts(choice, plan.budget) or choice.experts,
        max_model_len=fp8_sizes.longest_context(choice, plan.budget) or choice.context,
    )


def fp8_remedy(fp8_sizes: DeviceSizes, config: Config, budget: int) -> str:
    """For settings that do not fit: a sentence if they would with FP8, and otherwise nothing."""
    try:
        plan_device(fp8_sizes, config, budget)
    except ConfigError:
        return ""
    return "With --kv-cache fp8 the settings would fit as they are."

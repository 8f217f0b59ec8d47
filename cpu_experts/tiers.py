"""Which kernels this CPU can run. LLVM aborts the process on an instruction that it lacks, so ask first."""

from enum import StrEnum

from llvmlite import binding


class Tier(StrEnum):
    """The fastest first. The integer tiers round activations to 8 bits and agree with each other bit for bit."""

    AVX512 = "avx512"
    AVX2 = "avx2"
    PORTABLE = "portable"  # float32 throughout


_NEEDS = {
    Tier.AVX512: ("avx512f", "avx512bw", "avx512vl", "avx512vnni"),
    Tier.AVX2: ("avx2", "fma"),
    Tier.PORTABLE: (),
}


def supported_tiers() -> tuple[Tier, ...]:
    features = binding.get_host_cpu_features()
    return tuple(tier for tier in Tier if all(features.get(name) for name in _NEEDS[tier]))


def best_tier() -> Tier:
    return supported_tiers()[0]


def require_tier(tier: Tier) -> None:
    if tier not in supported_tiers():
        raise ValueError(f"this CPU cannot run the {tier} kernels; choose from {', '.join(supported_tiers())}")

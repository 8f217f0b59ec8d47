"""Which kernels this CPU can run. LLVM aborts the process on an instruction that it lacks, so ask first."""

from enum import StrEnum

from llvmlite import binding

from cpu_experts.linux import permit_amx


class Tier(StrEnum):
    """In order of preference. All but the last round activations to 8 bits, and avx512 and avx2 agree bit for bit."""

    AMX = "amx"  # avx512, except that experts with many tokens round on to BF16, so a result depends on its batch
    AVX512 = "avx512"
    AVX2 = "avx2"
    PORTABLE = "portable"  # float32 throughout


_AVX512 = ("avx512f", "avx512bw", "avx512vl", "avx512vnni")
_NEEDS = {
    Tier.AMX: (*_AVX512, "avx512vbmi", "amx-tile", "amx-bf16"),
    Tier.AVX512: _AVX512,
    Tier.AVX2: ("avx2", "fma", "f16c"),
    Tier.PORTABLE: (),
}


def supported_tiers() -> tuple[Tier, ...]:
    features = binding.get_host_cpu_features()
    present = (tier for tier in Tier if all(features.get(name) for name in _NEEDS[tier]))
    return tuple(tier for tier in present if tier is not Tier.AMX or permit_amx())


def has_vbmi() -> bool:
    """The avx512 tier runs without it, but unpacks some formats faster with it."""
    return bool(binding.get_host_cpu_features().get("avx512vbmi"))


def best_tier() -> Tier:
    return supported_tiers()[0]


def require_tier(tier: Tier) -> None:
    if tier not in supported_tiers():
        raise ValueError(f"this CPU cannot run the {tier} kernels; choose from {', '.join(supported_tiers())}")

"""The vector routines, compiled for one tier and one shape of slice.

With the shape fixed, every stride is a constant. This takes a fraction of a second, so it is not cached on disk.
"""

from functools import cache

from llvmlite import binding, ir
from numba.core.compiler_lock import global_compiler_lock

from cpu_experts.kernels.activations import define_activate, define_pack
from cpu_experts.kernels.amx import TileProduct, define_gather
from cpu_experts.kernels.products import Product
from cpu_experts.layout import BLOCK
from cpu_experts.tiers import Tier, require_tier


def build_module(tier: Tier, hidden: int, width: int, limit: float) -> binding.ModuleRef:
    module = ir.Module("experts")
    define_pack(module, tier, hidden)
    Product("expand", tier, hidden, output_pitch=BLOCK, adds=False).define(module)
    define_activate(module, tier, width, limit)
    Product("contract", tier, width, output_pitch=hidden, adds=True).define(module)
    if tier is Tier.AMX:
        define_gather(module, "gather_x", hidden)
        TileProduct("expand_tiles", hidden, output_pitch=BLOCK, adds=False).define(module)
        define_gather(module, "gather_h", width)
        TileProduct("contract_tiles", width, output_pitch=hidden, adds=True).define(module)
    parsed = binding.parse_assembly(str(module))
    parsed.verify()
    return parsed


@global_compiler_lock  # LLVM's context is shared with numba, and two threads must not both miss the cache
@cache  # which keeps the machine code alive
def compile_routines(tier: Tier, hidden: int, width: int, limit: float) -> binding.ExecutionEngine:
    require_tier(tier)
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    features = binding.get_host_cpu_features()
    if tier is Tier.AVX2:
        features.update({name: False for name in features if name.startswith(("avx512", "avx10", "amx"))})
    target = binding.Target.from_default_triple()
    machine = target.create_target_machine(binding.get_host_cpu_name(), features.flatten(), jit=True)
    engine = binding.create_mcjit_compiler(build_module(tier, hidden, width, limit), machine)
    engine.finalize_object()
    return engine

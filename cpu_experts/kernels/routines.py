"""The vector routines of one matrix, compiled for one tier.

With the shape fixed, every stride is a constant. This takes a fraction of a second, so it is not cached on disk.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

from llvmlite import binding, ir
from numba.core.compiler_lock import global_compiler_lock

from cpu_experts.activation import Activation
from cpu_experts.formats.format import SUB_BLOCK
from cpu_experts.formats.minifloat import MinifloatFormat
from cpu_experts.kernels.activations import Packing, define_activate, define_pack
from cpu_experts.kernels.amx import TileProduct, define_gather
from cpu_experts.kernels.matrix import Matrix
from cpu_experts.kernels.products import Product
from cpu_experts.kernels.rowwise import RowwiseProduct
from cpu_experts.tiers import Tier, require_tier


def build_expand(tier: Tier, matrix: Matrix, following: Matrix) -> ir.Module:
    """For gate or up, which take turns: the products, and `pack`, which makes their inputs."""
    module = ir.Module("expand")
    packing = define_products(module, tier, matrix, following, output_pitch=SUB_BLOCK, adds=False)
    define_pack(module, packing, matrix.columns)
    return module


def build_contract(tier: Tier, down: Matrix, activation: Activation) -> ir.Module:
    """For down: the products, and `activate`, which makes their inputs."""
    module = ir.Module("contract")
    packing = define_products(module, tier, down, down, output_pitch=down.rows, adds=True)
    define_activate(module, packing, down.columns, activation)
    return module


def define_products(
    module: ir.Module, tier: Tier, matrix: Matrix, following: Matrix, output_pitch: int, adds: bool
) -> Packing:
    kind = RowwiseProduct if isinstance(matrix.format, MinifloatFormat) else Product
    product = kind(tier, matrix, following, output_pitch, adds)
    product.define(module)
    if tier is Tier.AMX:
        define_gather(module, matrix)
        TileProduct(matrix, following, output_pitch, adds).define(module)
    return product.packing


@global_compiler_lock  # LLVM's context is shared with numba, and two threads must not both miss the cache
@cache  # which keeps the machine code alive, and lets matrices that are alike share it
def compile_routines(build: Callable[..., ir.Module], tier: Tier, *arguments: Any) -> binding.ExecutionEngine:
    require_tier(tier)
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    features = binding.get_host_cpu_features()
    if tier is Tier.AVX2:
        features.update({name: False for name in features if name.startswith(("avx512", "avx10", "amx"))})
    target = binding.Target.from_default_triple()
    machine = target.create_target_machine(binding.get_host_cpu_name(), features.flatten(), jit=True)
    module = binding.parse_assembly(str(build(tier, *arguments)))
    module.verify()
    engine = binding.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    return engine

import subprocess
import sys
from pathlib import Path

import pytest

from cpu_experts import tiers
from cpu_experts.formats import Q8_0
from cpu_experts.kernels.matrix import Matrix
from cpu_experts.kernels.routines import build_contract, compile_routines
from cpu_experts.linux import IS_X86

# In a process of its own, because LLVM aborts on an instruction that the target lacks.
CROSS_COMPILE = """
import sys
from llvmlite import binding
binding.get_host_cpu_features = dict  # or a newer CPU's own instructions would be chosen
from cpu_experts.activation import Activation
from cpu_experts.formats import FORMATS
from cpu_experts.kernels.routines import Matrix, Tier, build_contract, build_expand
binding.initialize_native_target()
binding.initialize_native_asmprinter()
machine = binding.Target.from_default_triple().create_target_machine(sys.argv[2])
tier = Tier(sys.argv[1])
for each in map(FORMATS.get, ("MXFP4", "Q8_0", "Q2_K", "IQ2_XXS", "NVFP4", "MXFP8")):  # which name every instruction
    gate, down = Matrix(each, 96, 4096), Matrix(each, 4096, 3 * each.block)
    for module in (build_expand(tier, gate, gate), build_contract(tier, down, Activation(10.0))):
        print(machine.emit_assembly(binding.parse_assembly(str(module))))
"""


@pytest.mark.skipif(not IS_X86, reason="needs LLVM's x86 target")
@pytest.mark.parametrize(
    ("tier", "cpu", "instruction"),
    [
        ("amx", "sapphirerapids", "tdpbf16ps"),
        ("avx512", "cascadelake", "vpdpbusd"),
        ("avx2", "haswell", "vpmaddubsw"),
        ("portable", "x86-64", "mulps"),
    ],
)
def test_each_tier_compiles_for_its_oldest_cpu(tier, cpu, instruction):
    command = [sys.executable, "-c", CROSS_COMPILE, tier, cpu]
    assembly = subprocess.check_output(command, text=True, cwd=Path(__file__).parents[3])
    assert instruction in assembly
    assert "\tcall" not in assembly  # such as to a library that converts float16, which may not be there


def test_a_tier_that_the_cpu_lacks_is_refused(monkeypatch):
    monkeypatch.setattr(
        tiers.binding, "get_host_cpu_features", lambda: dict.fromkeys(["avx2", "fma", "f16c", "avx512f"], True)
    )
    assert tiers.best_tier() is tiers.Tier.AVX2
    with pytest.raises(ValueError, match="cannot run the avx512 kernels; choose from avx2, portable"):
        compile_routines(build_contract, tiers.Tier.AVX512, Matrix(Q8_0, 64, 64), 3.0)

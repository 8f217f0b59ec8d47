import subprocess
import sys
from pathlib import Path

import pytest

from cpu_experts import tiers
from cpu_experts.kernels.routines import compile_routines
from cpu_experts.linux import IS_X86

# In a process of its own, because LLVM aborts on an instruction that the target lacks.
CROSS_COMPILE = """
import sys
from llvmlite import binding
from cpu_experts.kernels.routines import Tier, build_module
binding.initialize_native_target()
binding.initialize_native_asmprinter()
machine = binding.Target.from_default_triple().create_target_machine(sys.argv[2])
print(machine.emit_assembly(build_module(Tier(sys.argv[1]), 4096, 96, 10.0)))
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
    assert instruction in subprocess.check_output(command, text=True, cwd=Path(__file__).parents[3])


def test_a_tier_that_the_cpu_lacks_is_refused(monkeypatch):
    monkeypatch.setattr(tiers.binding, "get_host_cpu_features", lambda: {"avx2": True, "fma": True, "avx512f": True})
    assert tiers.best_tier() is tiers.Tier.AVX2
    with pytest.raises(ValueError, match="cannot run the avx512 kernels; choose from avx2, portable"):
        compile_routines(tiers.Tier.AVX512, 64, 64, 3.0)

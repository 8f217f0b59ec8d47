"""Compile kernels for a card that is not there.

A *launcher function* takes no arguments and calls Triton launchers on CPU or meta tensors of true shapes. Each launch
is compiled exactly as it would be on the card, and not run. In a test:

    def test_kernels_fit_blackwell():
        assert_fits_blackwell(launch_everything)

From the repository's root, to see shared memory, registers and spills:

    python -m tests.gpu_attention.compilation tests/gpu_attention/dense/test_linear.py:launch_every_tile --arch 90
"""

import argparse
import importlib
import inspect
import multiprocessing
import os
import re
import runpy
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from tests.gpu_attention.hazards import overwrites_operands

HOPPER = 90
OVERWRITES = "overwrites a queued product's operands"
BLACKWELL = 120
BLACKWELL_SHARED_BYTES = 101_376
# Features that are missing on sm_120, depend on Triton's version there, or make results vary from run to run.
RISKY_FEATURES = {
    "tensor memory": r"tcgen05",
    "TMA": r"cp\.async\.bulk|tensormap",
    "dot_scaled": r"tt\.dot_scaled|block_scale",
    "warp specialisation": r"warp_specialize|setmaxnreg",
    "float atomics": r"\b(atom|red)\.\S*\bb?f(16|32|64)",
}
_IMPORTS = "tests.gpu_attention.compiler_imports"


@dataclass(frozen=True)
class Variant:
    name: str
    constants: str
    shared_bytes: int
    registers: int
    spilled_bytes: int
    risky_features: list[str]

    def __str__(self):
        usage = f"{self.shared_bytes} B shared, {self.registers} registers, {self.spilled_bytes} B spilled"
        return f"{self.name}({self.constants}): {', '.join([usage, *self.risky_features])}"


def compile_launches(function, arch=BLACKWELL):
    """The distinct variants that a module-level launcher function reaches."""
    # In a process of its own, because kernels that were defined for the interpreter cannot be compiled.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([_IMPORTS])
    with ProcessPoolExecutor(1, context, importlib.import_module, [_IMPORTS]) as process:
        return process.submit(_compile, inspect.getfile(function), function.__name__, arch).result()


def assert_fits_blackwell(function):
    variants = compile_launches(function)
    assert variants, f"{function.__name__} launched no kernel"
    unfit = [str(v) for v in variants if v.shared_bytes > BLACKWELL_SHARED_BYTES or v.risky_features]
    assert not unfit, "\n".join(unfit)
    return variants


def _intercept(function, arch, on_new_kernel):
    from triton.backends.compiler import GPUTarget
    from triton.runtime import JITFunction, driver

    run = JITFunction.run
    seen = set()

    def compile_only(self, *args, grid, warmup, **options):
        kernel = run(self, *args, grid=grid, warmup=True, **options)
        if kernel.hash not in seen:
            seen.add(kernel.hash)
            on_new_kernel(kernel)
        return kernel

    card = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", arch, 32),
    )
    driver.set_active(card)
    with mock.patch.object(JITFunction, "run", compile_only):
        function()


def _cuobjdump(kernel, option):
    from triton import knobs

    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        Path(cubin.name).write_bytes(kernel.asm["cubin"])
        return subprocess.check_output([knobs.nvidia.cuobjdump.path, option, cubin.name], text=True)


def _describe(kernel):
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", _cuobjdump(kernel, "-res-usage")).groups()
    names = kernel.src.fn.arg_names
    constants = [f"{names[path[0]]}={value}" for path, value in kernel.src.constants.items()]
    constants += [f"warps={kernel.metadata.num_warps}", f"stages={kernel.metadata.num_stages}"]
    code = kernel.asm["ttir"] + kernel.asm["ttgir"] + kernel.asm["ptx"]
    risky = [feature for feature, pattern in RISKY_FEATURES.items() if re.search(pattern, code)]
    if "wgmma" in code and overwrites_operands(_cuobjdump(kernel, "-sass")):
        risky.append(OVERWRITES)
    return Variant(kernel.name, " ".join(constants), kernel.metadata.shared, int(registers), int(stack), risky)


def _dump(kernel, folder, index):
    folder.mkdir(parents=True, exist_ok=True)
    stages = {"ttgir": kernel.asm["ttgir"], "ptx": kernel.asm["ptx"], "sass": _cuobjdump(kernel, "-sass")}
    for suffix, text in stages.items():
        (folder / f"{index}-{kernel.name}.{suffix}").write_text(text)


def _compile(file, name, arch, dump=None):
    variants = []

    def record(kernel):
        if dump:
            _dump(kernel, dump, len(variants))
        variants.append(_describe(kernel))
        print(variants[-1], flush=True)

    _intercept(runpy.run_path(file)[name], arch, record)
    return variants


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("function", metavar="FILE:FUNCTION")
    parser.add_argument("--arch", type=int, default=BLACKWELL, help="120 for Blackwell, 90 for Hopper")
    parser.add_argument("--dump", type=Path, help="a folder for each variant's TTGIR, PTX and SASS")
    arguments = parser.parse_args()
    os.environ["TRITON_INTERPRET"] = "0"
    _compile(*arguments.function.rsplit(":", 1), arguments.arch, arguments.dump)


if __name__ == "__main__":
    main()

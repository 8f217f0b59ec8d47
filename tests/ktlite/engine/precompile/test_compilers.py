import gc
import os
import signal
from contextlib import closing
from unittest.mock import patch

import torch
import triton

from cpu_experts.formats import FORMATS
from gpu_attention.dense.quantized import QuantizedMatrix
from gpu_attention.experts.transfer import _copy_words
from gpu_attention.kernels import Kernels
from ktlite.engine.precompile import compilers as module
from ktlite.engine.precompile.compilers import Compilers
from ktlite.engine.precompile.variants import noting_launches
from tests.ktlite.engine.precompile.stand_in_card import in_compiling_process, insert_card


def _compile_ahead_and_again(folder):
    os.environ["TRITON_CACHE_DIR"] = str(folder / "cache")
    insert_card()
    Kernels.triton()
    words = torch.zeros(8, dtype=torch.int32)
    matrix = QuantizedMatrix(FORMATS["Q4_0"], (16, 256), torch.zeros(4096, dtype=torch.uint8))
    variants = []
    with noting_launches(variants.append):
        _copy_words[(1,)](words, words, 8, 7)  # which is no power of two, so it cannot be compiled
        matrix.unpack(words)
        matrix.unpack(words)
    assert [each.is_cached() for each in variants] == [False, False]

    with closing(Compilers(folder, spare_ram=0)) as compilers:
        compilers.start(variants)
        compilers.wait()
    assert [each.is_cached() for each in variants] == [False, True]

    hits = []
    triton.knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)
    ahead = triton.compile(*variants[1]).asm["ptx"]
    triton.knobs.compilation.always_compile = True
    return hits, ahead, triton.compile(*variants[1]).asm["ptx"]


def test_triton_finds_the_code_that_it_would_have_made_although_another_variant_failed(tmp_path):
    hits, ahead, own = in_compiling_process(_compile_ahead_and_again, tmp_path)
    assert hits == [True, False]
    assert ahead == own


def _digests(step):
    Kernels.triton()
    functions = {repr(each): each for each in gc.get_objects() if type(each) is triton.JITFunction}
    return {name: functions[name].cache_key for name in sorted(functions)[::step] if "gpu_attention" in name}


def test_processes_file_a_kernel_alike_whichever_they_compile_first():
    forwards, backwards = (in_compiling_process(_digests, step) for step in (1, -1))
    assert len(forwards) > 100
    assert forwards == backwards


def test_compilers_that_hang_are_ended(tmp_path):
    with closing(Compilers(tmp_path, spare_ram=0)) as compilers, patch.object(module, "_PATIENCE_S", 0):
        compilers.start([])
        process = compilers._process
        process.send_signal(signal.SIGSTOP)
        compilers.wait()
        assert process.returncode == -signal.SIGKILL

"""A start that fails its check, --debug-numerics, and running out of memory."""

import pytest
import torch

from ktlite.engine import loading
from ktlite.errors import KtliteError
from ktlite.messages import Sampling
from tests.checkpoints import random_ids
from tests.ktlite.engine.harness import DEVICES, running


def tamper(monkeypatch, name, wrap):
    choose = loading._choose_kernels

    def tampered(*arguments):
        kernels = choose(*arguments)
        return kernels.replacing(**{name: wrap(getattr(kernels, name))})

    monkeypatch.setattr(loading, "_choose_kernels", tampered)


@pytest.mark.parametrize("device", DEVICES)
def test_a_wrong_kernel_stops_the_start(granite_folder, monkeypatch, device):
    tamper(monkeypatch, "linear", lambda kernel: lambda *arguments: 0.9 * kernel(*arguments))
    with pytest.raises(KtliteError, match="kernel linear"), running(granite_folder, device=device):
        pass


def test_debug_numerics_names_the_layer_and_operation(v4_folder, caplog):
    with running(v4_folder, debug_numerics=True) as harness:
        harness.engine.runner.prefiller._model._layers[1].attention._sinks[2] = torch.nan
        name = harness.add(random_ids(9))
        harness.run()
    assert harness.outputs[name][-1].finish == "error"
    firsts = [record.message for record in caplog.records if "first appears" in record.message]
    assert firsts == ["NaN or infinity first appears in layer 1, in the result of sparse_attention"]


def test_running_out_of_memory_shrinks_the_chunk_or_fails_one_request(v4_folder, monkeypatch):
    limit = [1 << 30]

    def within_limit(kernel):
        def call(x, *arguments):
            if len(x) > limit[0]:
                raise torch.OutOfMemoryError
            return kernel(x, *arguments)

        return call

    tamper(monkeypatch, "gated_linear", within_limit)
    prompt = random_ids(600)
    with running(v4_folder, prefill_chunk=1024) as harness:
        expected = harness.generate(prompt, 4, use_cache=False)
        limit[0] = 200
        assert harness.generate(prompt, 4) == expected
        limit[0] = 50
        failing, fitting = harness.add(random_ids(300, 1)), harness.add(prompt[:530], 2)
        harness.run()
    assert "out of memory" in harness.outputs[failing][-1].error
    assert len(harness.tokens(fitting)) == 2


@pytest.mark.gpu
def test_after_start_up_nothing_is_compiled_and_decode_allocates_nothing(any_folder, monkeypatch):
    from triton import knobs

    with running(any_folder, device="cuda", precision="fast", max_model_len=4096, pcie_share=0.5) as harness:
        compiled, engine = [], harness.engine
        monkeypatch.setattr(knobs.runtime, "jit_post_compile_hook", lambda **details: compiled.append(details["repr"]))
        del engine.runner.prefiller.forward, engine.runner.decoder.start  # recording allocates
        for length in (1, 3, 7, 16, 33, 130, 700, 2500):
            harness.generate(random_ids(length, length), 3, logprobs=1, prompt_logprobs=length < 200)
        for seed in range(3):
            harness.add(random_ids(50, seed), 200, sampling=Sampling(top_p=0.9, presence_penalty=1), logprobs=2)
        harness.run(until=lambda: all(len(harness.tokens(f"r{number}")) > 5 for number in (8, 9, 10)))
        allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
        harness.run()
        assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations
    assert not compiled

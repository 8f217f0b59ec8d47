"""The whole engine on GGUF files, against transformers."""

import os

import pytest
from safetensors.torch import load_file
from tokenizers.decoders import ByteLevel

from ktlite import LLM
from tests.checkpoints import random_ids, transformers_logits, write_granite
from tests.gguf_files import granite_as_gguf
from tests.ktlite.engine.harness import DEVICES, largest_error, median_error, running

GOLDEN = pytest.mark.parametrize(("name", "ending"), [("MXFP4_MOE", ""), ("mixed", "-00003-of-00004")])


def test_v4(v4_gguf, v4_folder, tmp_path):
    ids = random_ids(150)
    with running(v4_gguf.write(tmp_path / "m.gguf", per_split=30)) as harness:
        assert largest_error(harness.logits_of(ids, 140), transformers_logits(v4_folder, ids)) < 1e-4


@pytest.mark.parametrize(
    ("tied", "device"), [(True, "cpu"), (False, "cpu"), pytest.param(True, "cuda", marks=pytest.mark.gpu)]
)
def test_granite_in_mixed_types(tmp_path, tied, device):
    types = {"attn_k": "MXFP4", "attn_v": "F16", "ffn_gate_inp": "F32", "ffn_gate_exps": "MXFP4", "ffn_up_exps": "BF16"}
    folder = write_granite(tmp_path / "official", tie_word_embeddings=tied)
    model = granite_as_gguf(folder, lambda name: types.get(name.split(".")[-2], "Q8_0"))
    ids = random_ids(40)
    with running(model.write(tmp_path / "m.gguf"), device=device) as harness:
        assert largest_error(harness.logits_of(ids, 30), transformers_logits(folder, ids)) < 1e-4


@GOLDEN
@pytest.mark.parametrize("device", DEVICES)
def test_golden_logits_with_promotion_and_two_pools(shared_data, name, ending, device):
    golden = load_file(shared_data / f"gguf/expected-{name}.safetensors")
    ids = golden["input_ids"].tolist()
    cores = sorted(os.sched_getaffinity(0))
    pools = [{"cores": str(cores[-1 - pool % len(cores)]), "share": 1 + 2 * pool} for pool in range(2)]
    settings = {"pools": pools, "cpu_threads": None, "promotion": {"half_life": 2, "margin": 0}, "in_process": False}
    with running(shared_data / f"gguf/tiny-v4-{name}{ending}.gguf", device=device, **settings) as harness:
        assert largest_error(harness.logits_of(ids, 370), golden["logits.f32"]) < 1e-4
        assert harness.generate(ids[: int(golden["greedy.prompt_length"])], 32) == golden["greedy.ids"].tolist()
        assert harness.engine.status().promotions > 0


@GOLDEN
@pytest.mark.gpu
def test_golden_logits_in_the_fast_precision(shared_data, name, ending):
    golden = load_file(shared_data / f"gguf/expected-{name}.safetensors")
    settings = {"device": "cuda", "precision": "fast", "gpu_experts": 4}
    with running(shared_data / f"gguf/tiny-v4-{name}{ending}.gguf", **settings) as harness:
        for prefilled in 370, 37:
            logits = harness.logits_of(golden["input_ids"].tolist(), prefilled, use_cache=False)
            assert median_error(logits, golden["logits.f32"]) < 0.18
            assert (logits.argmax(1).cpu() == golden["argmax.f32"]).float().mean() >= 0.7


def test_a_model_without_merges_or_chat_tokens_completes_text(tmp_path):
    folder = write_granite(tmp_path / "official", vocab_size=258)
    model = granite_as_gguf(folder)
    model.write(tmp_path / "splits/m.gguf", per_split=8)
    tokens = model.keys["tokenizer.ggml.tokens"]
    best = transformers_logits(folder, [tokens.index(letter) for letter in "Hello"])[-1].argmax()
    with LLM(str(tmp_path / "splits"), device="cpu", precision="reference", cpu_threads=1, max_model_len=256) as llm:
        assert llm.generate("Hello", max_tokens=1, temperature=0).text == ByteLevel().decode([tokens[best]]) != ""

"""`fast` precision on trained weights, against transformers in float32. Run with -s to see the figures."""

import time
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from tests.checkpoints import transformers_model, write_v4
from tests.ktlite.engine.harness import running
from tests.ktlite.engine.python_text import held_out_windows, training_ids
from tests.ktlite.engine.small_models import SMALLEST
from tests.ktlite.engine.training import overwrite_checkpoint, train

# Every kind of layer, and heads as wide as the real ones.
SIZES = {
    "vocab_size": 4096,
    "num_hidden_layers": 4,
    "compress_ratios": [0, 4, 128, 4],
    "num_hash_layers": 1,
    "hidden_size": 512,
    "num_attention_heads": 8,
    "head_dim": 512,
    "o_groups": 2,
    "o_lora_rank": 256,
    "index_topk": 32,
    "n_routed_experts": 16,
    "num_experts_per_tok": 4,
    "routed_scaling_factor": 1.5,
}
WINDOW = 1024  # tokens. The last sees 128 of them directly, 8 entries of ratio 128, and 32 of 256 entries of ratio 4
STEPS = 450
STEP_WINDOWS = 8
# A quarter of the experts are hot, and half of the misses cross PCIe.
SETTINGS = {
    "precision": "fast",
    "gpu_experts": 4,
    "pcie_share": 0.5,
    "max_num_seqs": 8,
    "max_model_len": 2 * WINDOW,
    "cache_tokens": 16 * WINDOW,
    "prefix_cache": False,
}


@dataclass(frozen=True)
class Trained:
    folder: Path
    windows: torch.Tensor  # [windows, tokens], held out
    expected: torch.Tensor  # [windows, tokens, vocabulary]: transformers' logits, on the weights as they were written
    unigram: torch.Tensor  # [vocabulary]: the logits of a model that only counts words

    @classmethod
    def write(cls, folder, device):
        ids = training_ids(SIZES["vocab_size"])
        model = transformers_model(write_v4(folder, **SIZES)).to(device)
        began = time.monotonic()
        train(model, ids, STEPS, STEP_WINDOWS, WINDOW)
        print(f"\n{STEPS} steps on a text of {len(ids):,} tokens took {time.monotonic() - began:.0f} s")
        overwrite_checkpoint(folder, model)

        windows = held_out_windows(SIZES["vocab_size"], WINDOW)
        reference = transformers_model(folder).to(device)
        expected = torch.cat([reference(window[None], use_cache=False).logits.cpu() for window in windows.to(device)])
        return cls(folder, windows, expected, ids.bincount(minlength=SIZES["vocab_size"]).log1p())


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return Trained.write(tmp_path_factory.mktemp("trained"), "cuda")


@pytest.fixture(scope="module")
def harness(trained):
    with running(trained.folder, device="cuda", **SETTINGS) as harness:
        yield harness


def perplexity(logits, windows):
    return torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), windows[:, 1:].flatten()).exp().item()


def logits_of_all(harness, windows, prefilled):
    """The windows run at the same time."""
    names = [harness.follow(window, prefilled) for window in windows.tolist()]
    harness.run()
    return torch.stack([harness.logits(name).cpu() for name in names])


def assert_perplexity(title, logits, trained):
    """The logits are of the first windows. Errors can cancel in a perplexity but not in the divergence, so see both."""
    windows, expected = trained.windows[: len(logits)], trained.expected[: len(logits)]
    ours, theirs = perplexity(logits, windows), perplexity(expected, windows)
    divergence = (expected.softmax(-1) * (expected.log_softmax(-1) - logits.log_softmax(-1))).sum(-1).mean()
    print(f"\n{title}: perplexity {ours:.3f}, transformers {theirs:.3f}, {ours / theirs - 1:+.2%}, KL {divergence:.5f}")
    assert ours == pytest.approx(theirs, rel=0.01)


@pytest.mark.gpu
def test_the_model_has_learned(trained):
    learned = perplexity(trained.expected, trained.windows)
    unigram = perplexity(trained.unigram.expand_as(trained.expected), trained.windows)
    print(f"\nheld out: perplexity {learned:.1f}, unigram {unigram:.1f}")
    assert learned < unigram / 4


@pytest.mark.gpu
def test_prefill(harness, trained):
    assert_perplexity("prefill", logits_of_all(harness, trained.windows, WINDOW), trained)


@pytest.mark.gpu
@pytest.mark.parametrize(("streams", "windows"), [(8, 8), (1, 4)])
def test_decode(harness, trained, streams, windows):
    """One stream has kernels of its own."""
    before = harness.engine.status()
    logits = torch.cat([logits_of_all(harness, group, 1) for group in trained.windows[:windows].split(streams)])
    after = harness.engine.status()
    hit_rate = (after.expert_hits - before.expert_hits) / (after.expert_uses - before.expert_uses)
    assert_perplexity(f"decode, {streams} at a time, {hit_rate:.0%} hits", logits, trained)
    assert 0.1 < hit_rate < 0.9
    assert harness.engine.runner.experts.decode.doorbell


def test_the_checkpoint_holds_the_trained_weights(tmp_path):
    model = transformers_model(write_v4(tmp_path, **SMALLEST["v4"] | {"n_routed_experts": 3}))
    train(model, held_out_windows(300, 200).flatten(), steps=2, windows=1, length=260)
    overwrite_checkpoint(tmp_path, model)
    written = transformers_model(tmp_path).state_dict()
    for name, values in model.state_dict().items():
        rounding = 0.15 if ".experts." in name else 0.04  # MXFP4's, or FP8's
        assert (written[name] - values).float().norm() <= rounding * values.float().norm(), name

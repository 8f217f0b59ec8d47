"""The estimates against runs on an H200, whose figures are in docs/performance.md."""

from functools import cache
from types import SimpleNamespace

import pytest

from ktlite.config import load_config
from ktlite.engine import assumed
from ktlite.engine.assembly import describe_model
from ktlite.errors import ConfigError
from ktlite.models import open_model
from ktlite.plan.dense import dense_work
from ktlite.plan.machine import Assumed
from ktlite.plan.summary import as_text, summarize
from tests.ktlite.checkpoint.hollow import write_from_config, write_from_manifest
from tests.ktlite.plan.machines import machine


@pytest.fixture(scope="module")
def flash(tmp_path_factory):
    @cache
    def described(layers):
        checkpoint = open_model(write_from_config(tmp_path_factory.mktemp("hollow"), "flash", layers))
        model = describe_model(checkpoint, load_config(speculate="off"))
        return model, dense_work(checkpoint, model)

    return described


def on_an_h200(described, gpu, **settings):
    return summarize(*described, 0, load_config(**settings), Assumed(machine(gpu, 125), 4800e9, ()))


@pytest.mark.parametrize(
    ("layers", "gpu", "settings", "decode", "first_token"),
    [
        (43, 96, {"ram_bandwidth": 117}, 140, 2.86),
        (12, 140, {"gpu_experts": 256}, 591, 0.72),
        (12, 140, {"gpu_experts": 128, "ram_bandwidth": 114}, 410, 0.745),
        (12, 140, {"gpu_experts": 43, "ram_bandwidth": 113}, 234, 0.858),
        (12, 9, {"max_model_len": 131072, "ram_bandwidth": 122}, 180, 6.64),
    ],
)
def test_within_a_quarter_of_what_was_measured(flash, layers, gpu, settings, decode, first_token):
    summary = on_an_h200(flash(layers), gpu, **settings)
    assert summary["decode_estimate"]["tokens_per_second"] == pytest.approx(decode, rel=0.25)
    assert summary["prefill_estimate"]["tokens"] == 32768
    assert summary["prefill_estimate"]["seconds"] == pytest.approx(first_token, rel=0.25)


def test_a_step_reads_the_head_but_not_the_embedding(flash):
    _, dense = flash(12)
    assert dense.step_bytes == pytest.approx(2.9e9, rel=0.05)  # as the profile of its kernels counts


def test_the_plan_states_the_disk_space_and_each_tiers_tokens(flash):
    config = load_config(cache_tokens="512K", cache_ram=1, cache_dir="cache", cache_dir_size=2)
    summary = summarize(*flash(43), 100 << 30, config, Assumed(machine(96), 1e12, ()))
    tokens = summary["cache_tokens"]
    bytes_a_token = summary["device"]["parts"]["cache"] / tokens["device"]
    assert tokens["device"] == 524288 and tokens["folder"] == pytest.approx((2 << 30) / bytes_a_token, rel=0.001)
    text = as_text(summary)
    assert "On disk: 102.00 GB" in text and "KV cache of 524288 tokens on the GPU" in text
    assert f"{tokens['ram']} in RAM and {tokens['folder']} in --cache-dir" in text


def test_the_drive_bounds_a_prompt(flash):
    summary = on_an_h200(flash(43), 24, disk_rate=2, prefill_chunk=8192)
    assert summary["prefill_estimate"]["seconds"] >= 4 * summary["tiers"]["disk"]["bytes"] / 2e9 > 0


@pytest.mark.parametrize(
    ("has_card", "settings", "expected"), [(True, {}, 4814), (True, {"gpu_bandwidth": 1792}, 1792), (False, {}, 1000)]
)
def test_the_cards_bandwidth(monkeypatch, has_card, settings, expected):
    h200 = SimpleNamespace(memory_clock_rate=3_201_000, memory_bus_width=6016)
    cuda = SimpleNamespace(is_available=lambda: has_card, device_count=lambda: 1, get_device_properties=lambda _: h200)
    monkeypatch.setattr(assumed, "torch", SimpleNamespace(cuda=cuda))
    bandwidth = assumed.assume_machine(load_config(gpu_memory=96, **settings)).gpu_bandwidth
    assert round(bandwidth / 1e9) == expected


def test_a_bandwidth_without_a_card_needs_its_size(monkeypatch):
    monkeypatch.setattr(assumed, "choose_device", lambda name: assumed.torch.device("cpu"))
    with pytest.raises(ConfigError, match="--gpu-memory"):
        assumed.assume_machine(load_config(gpu_bandwidth=1792))


@pytest.mark.parametrize(
    ("release", "active_parameters", "attention_width"),
    [("minimax-m2/nvfp4", 10e9, 62 * 48 * 128), ("deepseek-v4/flash", 13e9, 0)],
)
def test_a_token_passes_as_many_parameters_as_the_publisher_says(
    shared_data, tmp_path, release, active_parameters, attention_width
):
    checkpoint = open_model(write_from_manifest(tmp_path, shared_data / release))
    model = describe_model(checkpoint, load_config(speculate="off"))
    dense = dense_work(checkpoint, model)
    shape = model.experts
    routed = shape.layers * shape.top_k * 3 * shape.hidden * shape.inter
    assert dense.layer_parameters + routed == pytest.approx(active_parameters, rel=0.05)
    assert dense.attention_width == attention_width

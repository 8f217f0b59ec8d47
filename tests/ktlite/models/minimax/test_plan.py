"""The real checkpoints, of which only the headers are written, and the numbers of M3's layers."""

import re
from functools import cache
from pathlib import Path

import pytest
from msgspec.structs import replace

from ktlite.config import Config, load_config
from ktlite.engine.headers import describe_without_weights, summarize_plan
from ktlite.engine.profiling import EarlierUsage
from ktlite.errors import ConfigError
from ktlite.plan import make_plan
from ktlite.plan.kv_cache import choose_numerics
from ktlite.plan.summary import as_text
from ktlite.profile.report.analysis import analyse
from ktlite.profile.report.summary import as_text as report_text
from tests.ktlite.checkpoint.hollow import write_from_manifest
from tests.ktlite.models.minimax.checkpoints import write_m3
from tests.ktlite.plan.machines import machine
from tests.ktlite.profile.made_up import recorded

EXAMPLES = Path(__file__).parents[4] / "configs"
RELEASES = {"m3": "minimax-m3/mxfp4", "m2": "minimax-m2/nvfp4"}
FIVE_LAYERS = {"moe_layer_freq": [0, 0, 1, 1, 1], "sparse": {"sparse_attention_freq": [0, 0, 1, 1, 1]}}


@pytest.fixture(scope="module")
def real(shared_data, tmp_path_factory):
    @cache
    def describe(family):
        folder = write_from_manifest(tmp_path_factory.mktemp(family), shared_data / RELEASES[family])
        return describe_without_weights(Config(model=str(folder)))

    return describe


def plan_of(model, hardware, file=None, **settings):
    config = load_config(file, **settings)
    return make_plan(model, choose_numerics(model, config), config, hardware)


@pytest.mark.parametrize(
    ("family", "layers", "expert_bytes", "read_bytes", "token_bytes"),
    [("m3", 57, 30_081_024, 13.5e9, 122_880 + 14_592), ("m2", 62, 7_962_624, 6.8e9, 253_952)],
)
def test_every_tensor_is_accounted_for(real, family, layers, expert_bytes, read_bytes, token_bytes):
    """The sizes are the publisher's. A token reads all dense weights but the embedding."""
    model = real(family)
    numerics = choose_numerics(model, Config())
    assert model.experts.layers == layers
    assert model.experts.mean_bytes == pytest.approx(expert_bytes, rel=0.005)
    embedding = 2 * model.vocab_size * model.experts.hidden
    assert model.footprint(numerics).embedding == embedding
    assert model.footprint(numerics).weights - embedding == pytest.approx(read_bytes, rel=0.01)
    assert model.state_layout(numerics).page_bytes == 128 * token_bytes
    assert (model.draft_head, model.conversion) == (None, "")


def test_the_vision_encoder_takes_ram_and_no_slot(real, monkeypatch):
    seeing = plan_of(real("m3"), machine(96, 384), cache_ram=2)
    monkeypatch.setattr(real("m3").vision, "tower", None)
    blind = plan_of(real("m3"), machine(96, 384), cache_ram=2)
    assert seeing.device == blind.device
    assert seeing.host.total - blind.host.total == seeing.host.parts["vision encoder"] == pytest.approx(2e9, rel=0.01)


def test_what_fp8_would_gain_is_what_it_gives(real):
    card = machine(96, 256)
    plain = plan_of(real("m2"), card, max_model_len="128K", prefill_chunk=8192)
    assert plain.fp8_gain.freed_bytes == pytest.approx(33.3e9 / 2, rel=0.01)
    with_fp8 = plan_of(real("m2"), card, max_model_len="128K", prefill_chunk=8192, kv_cache="fp8")
    assert with_fp8.device.gpu_experts == plain.fp8_gain.gpu_experts > plain.device.gpu_experts + 30
    assert with_fp8.fp8_gain is None
    with pytest.raises(ConfigError, match="With --kv-cache fp8 the settings would fit"):
        plan_of(real("m2"), machine(32, 256), max_model_len="128K")


def test_a_card_that_is_too_small_for_the_dense_weights_is_told_so(real):
    with pytest.raises(ConfigError, match=r"the dense weights alone take 12\.\d GB"):
        plan_of(real("m3"), machine(12, 384))


@pytest.mark.parametrize(("family", "example"), [("m3", "minimax-m3-96gb"), ("m2", "minimax-m2.5-96gb")])
def test_the_examples_suit_their_machines(real, family, example):
    plan = plan_of(real(family), machine(96, 256 if family == "m3" else 128, cores=32), EXAMPLES / f"{example}.toml")
    assert plan.device.gpu_experts >= real(family).experts.per_layer // 4
    assert plan.device.chunk >= 8192


def test_layers_have_the_models_numbers(tmp_path):
    config = Config(model=str(write_m3(tmp_path, num_hidden_layers=5, **FIVE_LAYERS)), device="cpu")
    summary = summarize_plan(config)
    assert summary["size_classes"][0]["layers"] == (2, 3, 4)
    assert "MiniMax-M3: 3 layers of 7 experts, beside 2 without" in as_text(summary)
    assert re.search(r"--kv-cache fp8 would free \S+ GB\n", as_text(summary))  # all that it could buy fits already

    numbers = EarlierUsage.read(config, describe_without_weights(config)).shape.layer_numbers
    profile = recorded()
    profile.run.layer_hits = [30, 600, 300]
    profile.shape = replace(profile.shape, layer_numbers=numbers)
    assert "from 5.0% in layer 2 to 100.0% in layer 3" in report_text(analyse(profile))


def test_a_draft_head_that_is_only_announced_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="no draft head for --speculate mtp"):
        describe_without_weights(Config(model=str(write_m3(tmp_path)), speculate="mtp"))

import json
from pathlib import Path

import pytest
from click.testing import CliRunner
from huggingface_hub import constants

from ktlite.cli import ktlite
from ktlite.config import load_config
from ktlite.errors import CheckpointError, ConfigError, KtliteError
from ktlite.tools import doctor
from tests.checkpoints import write_v4
from tests.ktlite.checkpoint.conftest import hub  # noqa: F401
from tests.ktlite.checkpoint.hollow import write_from_config
from tests.ktlite.checkpoint.stand_in_hub import MODEL
from tests.ktlite.engine.harness import DEVICES, running

CONFIGS = Path(__file__).parents[3] / "configs"


def run(*words, status=0):
    result = CliRunner().invoke(ktlite, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.stdout


def test_plan_for_a_machine_that_one_does_not_own(tmp_path):
    flags = write_from_config(tmp_path, "flash", 12), "--gpu-memory", "24GB", "--ram", "8TB"
    flags += "--config", CONFIGS / "xeon-4-nodes-24gb.toml"
    summary, text = json.loads(run("plan", *flags, "--json")), run("plan", *flags)
    assert [(pool["node"], pool["bytes"]) for pool in summary["pools"]] == [(n, 768 * 13_369_344) for n in range(4)]
    assert summary["device"]["total"] <= summary["device"]["budget"] == 24 << 30
    assert f"the most that fits beside this context is {summary['most_gpu_experts']}" in text
    assert "Assumed: a GPU with 24 GB" in text and "node 3: 9.56 GB" in text and "not a measurement" in text


def test_plan_knows_no_other_machines_cpu_and_keeps_a_draft_head_apart(tmp_path):
    folder = write_v4(tmp_path, compress_ratios=[0, 4, 128, 0], num_nextn_predict_layers=1)
    text = run("plan", folder, "--gpu-memory", 24, "--ram", "8TB")
    assert "3 layers of 12 experts, and 1 in its draft head" in text
    assert "the best kernels that the CPU has" in text
    assert "with avx2 kernels" in run("plan", folder, "--gpu-memory", 24, "--ram", "8TB", "--cpu-tier", "avx2")


def test_serve_takes_the_memory_that_plan_shows(v4_folder):
    settings = {"device": "cpu", "precision": "reference", "ram": 2, "gpu_experts": 3, "max_model_len": 640}
    flags = [word for key, value in settings.items() for word in (f"--{key.replace('_', '-')}", value)]
    summary = json.loads(run("plan", v4_folder, *flags, "--max-num-seqs", 4, "--json"))
    with running(v4_folder, **settings) as harness:
        runner, parts = harness.engine.runner, summary["device"]["parts"]
        assert runner.state.pages.nbytes == parts["cache"]
        assert runner.experts.slots.memory.nbytes == parts["hot experts"]
        assert runner.experts.host.store.count * runner.experts.host.shape.mean_bytes == summary["pools"][0]["bytes"]


@pytest.mark.default_model
def test_plan_of_a_hub_id_downloads_no_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    summary = json.loads(run("plan", "--config", CONFIGS / "no-gpu.toml", "--ram", 4, "--json"))
    assert (summary["model"]["layers"], summary["model"]["experts"]) == (24, 32)
    assert sum(file.stat().st_size for file in tmp_path.rglob("*")) < 1 << 20


def test_plan_without_the_hub(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(CheckpointError, match="owner/name"):
        run("plan", "owner/name")


@pytest.mark.parametrize("device", DEVICES)
def test_tune_writes_a_config_that_serves(v4_folder, tmp_path, device):
    output = tmp_path / "tuned.toml"
    words = "tune", v4_folder, "--device", device, "--seconds", 2, "--max-model-len", 512, "--output", output
    run(*words)
    config, text = load_config(output), output.read_text()
    assert config.pools and (config.model, config.max_model_len) == (str(v4_folder), 512)
    assert "GB/s" in text and "(chosen)" in text and "drive: " in text and ("PCIe" in text) == (device == "cuda")
    assert json.loads(run("plan", "--config", output, "--json"))["pools"][0]["cores"] == config.pools[0].cores
    with pytest.raises(ConfigError, match="--force"):
        run(*words)


def test_tune_fetches_each_header_once_and_no_weights(hub, tmp_path):  # noqa: F811
    output = tmp_path / "tuned.toml"
    run("tune", MODEL, "--device", "cpu", "--seconds", 1, "--output", output)
    assert len(hub.range_ends) == sum(name.endswith(".safetensors") for name in hub.files)
    assert not [name for name in hub.downloads if name.endswith(".safetensors")]
    assert "drive was not measured" in output.read_text()


@pytest.mark.parametrize("device", DEVICES)
def test_doctor_passes_a_sound_machine(device):
    report = run("doctor", "--device", device)
    assert "counts correctly" in report and "torch" in report and "FAILED" not in report


def test_doctor_reports_a_wrong_kernel_beside_the_other_checks(monkeypatch):
    def refuse(*arguments):
        raise KtliteError("The kernel rms_norm disagrees with its twin.")

    monkeypatch.setattr(doctor, "open_engine", refuse)
    lines = run("doctor", status=1).splitlines()
    assert lines[-1].startswith("FAILED") and "rms_norm" in lines[-1]
    assert any(line.startswith("ok") and "limits" in line for line in lines)

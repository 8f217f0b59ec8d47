import json
import subprocess

import pytest

from ktlite.llm.remote import Remote
from ktlite.server import ServerSettings
from ktlite.server.backend import Stats
from ktlite.tools.bench import gpu
from ktlite.tools.bench.monitor import Monitor
from tests.ktlite.tools.bench.other_server import other_server
from tests.ktlite.tools.bench.test_sweep import bench, three_words
from tests.server.live_server import serving, wait_until
from tests.server.scripted_backend import ScriptedBackend

# The driver's interface, as nvml.h declares it, for one card that does not report what it sends.
DRIVER = r"""
#include <string.h>
typedef struct { unsigned gpu, memory; } Use;
typedef struct { unsigned long long total, free, used; } Memory;
static int card;
int nvmlInit_v2(void) { return 0; }
const char *nvmlErrorString(int code) { return "Invalid Argument"; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **out) { *out = &card; return index ? 2 : 0; }
int nvmlDeviceGetName(void *it, char *name, unsigned size) { strcpy(name, "Card"); return 0; }
int nvmlDeviceGetPowerUsage(void *it, unsigned *milliwatts) { *milliwatts = 250500; return it != &card; }
int nvmlDeviceGetUtilizationRates(void *it, Use *use) { *use = (Use){87, 12}; return 0; }
int nvmlDeviceGetMemoryInfo(void *it, Memory *out) { *out = (Memory){24ull << 30, 4ull << 30, 20ull << 30}; return 0; }
int nvmlDeviceGetPcieThroughput(void *it, int received, unsigned *kb) { *kb = 25000000; return received ? 0 : 3; }
int nvmlDeviceGetTemperature(void *it, int sensor, unsigned *celsius) { *celsius = 71; return sensor; }
static unsigned long long spent = 1ull << 40;
int nvmlDeviceGetTotalEnergyConsumption(void *it, unsigned long long *millijoules) {
    *millijoules = spent += 12000;
    return 0;
}
"""


@pytest.fixture
def driver(tmp_path, monkeypatch):
    library = tmp_path / "nvml.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=DRIVER.encode(), check=True)
    monkeypatch.setattr(gpu, "_LIBRARY", str(library))


def test_samples_join_the_card_and_the_server(driver):
    backend = ScriptedBackend()
    backend.statistics = Stats(expert_uses=1000, expert_hits=0)
    with serving(backend, ServerSettings()) as url:
        monitor = Monitor(Remote(url), None)
        backend.statistics = Stats(running=2, waiting=5, cache_usage=0.25, expert_uses=1200, expert_hits=150)
        with monitor:
            wait_until(lambda: monitor.samples)
        assert "does not open GPU 1 (Invalid Argument)" in Monitor(Remote(url), 1).notes[0]
    sample = monitor.samples[0]
    assert (sample.gpu_power_w, sample.gpu_busy_percent, sample.gpu_memory_gb) == (250.5, 87, 20)
    assert (sample.pcie_to_gpu_gb_s, sample.pcie_from_gpu_gb_s) == (25, None)
    assert (sample.cache_use_percent, sample.expert_hit_percent, sample.running, sample.waiting) == (25, 75, 2, 5)
    assert monitor.notes == ["The Card does not report pcie_from_gpu_gb_s."]


def test_a_run_has_the_cards_energy_and_temperature(driver, tmp_path):
    with other_server(three_words) as url:
        screen = bench(url, tmp_path).stdout
    figures = json.loads((tmp_path / "results.json").read_text())["cases"][0]["figures"]
    assert (figures["tokens_per_joule"], figures["hottest_c"]) == (pytest.approx(3 / 12), 71)
    assert "0.250       71" in screen
    assert all(title in (tmp_path / "plot.svg").read_text() for title in ("each joule", "GPU temperature"))


def test_this_machines_card_says_nothing_about_another_machine(driver):
    class Elsewhere:
        host = url = "elsewhere"

        def get(self, path):
            return b'sglang:token_usage{model_name="m"} 0.5\n'

    assert "--gpu" in Monitor(Elsewhere(), None).notes[0]
    assert Monitor(Elsewhere(), 0).gpu.name == "Card"


@pytest.mark.gpu
def test_a_real_card():
    reading = gpu.Gpu(0).read()
    assert 5 < reading["gpu_power_w"] < 2000 and 0 <= reading["gpu_busy_percent"] <= 100
    assert 0 < reading["gpu_temperature_c"] < 110 and gpu.Gpu(0).joules() > 0

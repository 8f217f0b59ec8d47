import gc
import importlib.metadata
import os
from pathlib import Path

import pytest

HAS_GPU = not importlib.metadata.version("torch").endswith("+cpu") and Path("/dev/nvidiactl").exists()
if not HAS_GPU:
    # Triton reads this when a kernel is defined, so it has to be set before any test module is imported.
    os.environ.setdefault("TRITON_INTERPRET", "1")

# Their files are long, and at the end would leave one worker running alone.
RUN_FIRST = ("tests/soak/", "tests/gpu_attention/")


def pytest_addoption(parser):
    default = Path(__file__).parents[2] / "shared"
    parser.addoption("--shared", type=Path, default=default, help="the folder of golden data and routing traces")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.nodeid.startswith(RUN_FIRST))


def pytest_configure():
    gc.set_threshold(20_000)  # or collecting takes a quarter of the time of tests that list a real model's tensors


def pytest_collection_finish():
    gc.freeze()  # the modules and the tests stay to the end


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def shared_data(request):
    folder = request.config.getoption("--shared") / "data"
    if not folder.is_dir():
        pytest.skip(f"needs the golden data, which is not at {folder}")
    return folder

import importlib.metadata
import os
from pathlib import Path

import pytest

HAS_GPU = not importlib.metadata.version("torch").endswith("+cpu") and Path("/dev/nvidiactl").exists()
if not HAS_GPU:
    # Triton reads this when a kernel is defined, so it has to be set before any test module is imported.
    os.environ.setdefault("TRITON_INTERPRET", "1")


def pytest_addoption(parser):
    default = Path(__file__).parents[2] / "shared"
    parser.addoption("--shared", type=Path, default=default, help="the folder of golden data and routing traces")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def shared_data(request):
    folder = request.config.getoption("--shared") / "data"
    if not folder.is_dir():
        pytest.skip(f"needs the golden data, which is not at {folder}")
    return folder

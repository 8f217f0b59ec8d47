import pytest
from huggingface_hub import constants

from tests.ktlite.checkpoint.stand_in_hub import serving_hub


@pytest.fixture
def hub(v4_folder, tmp_path, monkeypatch):
    with serving_hub(v4_folder) as hub:
        for name, value in {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        yield hub

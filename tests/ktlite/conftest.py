import pytest


@pytest.fixture(scope="session")
def v4_folder(tmp_path_factory):
    from tests.checkpoints import write_v4

    return write_v4(tmp_path_factory.mktemp("v4"))


@pytest.fixture(scope="session")
def granite_folder(tmp_path_factory):
    from tests.checkpoints import write_granite

    return write_granite(tmp_path_factory.mktemp("granite"))


@pytest.fixture(scope="session", params=["v4", "granite"])
def any_folder(request):
    return request.getfixturevalue(f"{request.param}_folder")


@pytest.fixture(scope="session")
def v4_gguf(v4_folder):
    from tests.gguf_files import v4_as_gguf

    return v4_as_gguf(v4_folder)


@pytest.fixture(scope="session")
def granite_gguf(tmp_path_factory):
    """All its matrices are Q8_0."""
    from tests.checkpoints import write_granite
    from tests.gguf_files import granite_as_gguf

    return granite_as_gguf(write_granite(tmp_path_factory.mktemp("granite")), lambda name: "Q8_0")

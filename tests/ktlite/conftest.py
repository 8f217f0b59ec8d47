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

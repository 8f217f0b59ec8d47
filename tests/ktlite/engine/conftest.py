import itertools
from types import SimpleNamespace

import pytest

from tests.ktlite.engine.harness import SharedEngine
from tests.ktlite.engine.small_models import Model

FAMILIES = ["v4", "granite"]
ON_GPU = [pytest.param(f"{family}-cuda", marks=pytest.mark.gpu) for family in FAMILIES]


@pytest.fixture(scope="module", params=[*(f"{family}-cpu" for family in FAMILIES), *ON_GPU])
def model(request, tmp_path_factory):
    """For proofs on logits."""
    return Model.write(*request.param.split("-"), tmp_path_factory.mktemp(request.param))


@pytest.fixture(scope="module", params=FAMILIES)
def cpu_model(request, tmp_path_factory):
    """For behaviour that no kernel has a part in."""
    return Model.write(request.param, "cpu", tmp_path_factory.mktemp(request.param))


@pytest.fixture(scope="module")
def quickest_model(tmp_path_factory):
    """For behaviour that no family has a part in. With a tied head it would only repeat its last token."""
    return Model.write("granite", "cpu", tmp_path_factory.mktemp("quickest"), tie_word_embeddings=False)


@pytest.fixture(scope="module")
def shared_engine():
    """Call it with `running` and its arguments. It starts an engine only if the last one differs."""
    with SharedEngine() as engine:
        yield engine


@pytest.fixture(scope="module", autouse=True)
def steady_clock():
    """Each look at the clock takes 20 ms, so that prefill and decode take the same turns on any machine."""
    clock = SimpleNamespace(monotonic=itertools.count(0, 0.02).__next__)
    with pytest.MonkeyPatch.context() as patch:
        for module in ("engine", "prefilling"):
            patch.setattr(f"ktlite.engine.{module}.time", clock)
        yield

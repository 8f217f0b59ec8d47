"""An embedding that is not the head too stays in RAM."""

from dataclasses import replace

import numpy as np
import pytest

from ktlite.engine import assembly
from ktlite.engine.loading import RunnerLoader
from ktlite.experts.pinning import PinnedMemory
from ktlite.family.contract import PRECISIONS
from tests.checkpoints import random_ids, transformers_logits
from tests.ktlite.engine.harness import largest_error
from tests.ktlite.engine.small_models import Model


def assert_right_before_and_after_a_sleep(harness, folder):
    ids = random_ids(20)
    expected = transformers_logits(folder, ids)
    assert largest_error(harness.logits_of(ids, 16, use_cache=False), expected) < 1e-4
    harness.engine.runner.unload()
    harness.engine.runner.reload()
    harness._record()
    assert largest_error(harness.logits_of(ids, 16, use_cache=False), expected) < 1e-4


def table_of(harness):
    return harness.engine.runner.prefiller._model._vocabulary._embedding.values


def test_the_model_looks_it_up_in_the_memory_that_was_planned(quickest_model, monkeypatch):
    given = []

    def loader_with_memory(*arguments):
        loader = RunnerLoader(*arguments)
        given.append(np.zeros(loader.architecture.footprint(PRECISIONS["fast"]).embedding, np.uint8))
        return replace(loader, embedding=given[0])

    monkeypatch.setattr(assembly, "RunnerLoader", loader_with_memory)
    with quickest_model.running() as harness:
        assert_right_before_and_after_a_sleep(harness, quickest_model.folder)
        assert table_of(harness).data_ptr() == given[0].ctypes.data


@pytest.mark.gpu
@pytest.mark.parametrize("is_refused", [False, True])
def test_it_goes_to_the_gpu_only_if_it_cannot_be_pinned(tmp_path, monkeypatch, caplog, is_refused):
    def refused(size):
        with monkeypatch.context() as patch:
            patch.setattr(PinnedMemory, "_pin", lambda self: "out of memory")
            return PinnedMemory(np.zeros(size, np.uint8))

    if is_refused:
        monkeypatch.setattr(assembly, "allocate_pinned", refused)
    with Model.write("granite", "cuda", tmp_path, tie_word_embeddings=False).running(max_num_seqs=1) as harness:
        assert_right_before_and_after_a_sleep(harness, tmp_path)
        assert table_of(harness).device.type == ("cuda" if is_refused else "cpu")
        assert ("Cannot pin the embedding" in caplog.text) == is_refused
        assert harness.engine.runner.experts.decode.doorbell

"""The tests' own reference against the results of DeepSeek's code."""

import pytest
import torch
from safetensors.torch import load_file

from tests.ktlite.engine.harness import median_error
from tests.ktlite.models.deepseek_v41.plain import Plain, RoundedPlain


@pytest.mark.parametrize("fixture", ["tiny", "tiny-dspark"])
def test_logits_choices_and_drafts(shared_data, fixture):
    folder = shared_data / "deepseek-v4.1" / fixture
    golden = load_file(folder / "expected.safetensors")
    ids = golden["input_ids"].tolist()
    plain = Plain(folder)
    logits = plain.logits(ids)
    assert (logits[:, :128] - golden["logits.f32"]).abs().max() < 3e-5
    assert (logits.logsumexp(1) - golden["logsumexp.f32"]).abs().max() < 3e-5

    for name, ours in plain.trace.items():
        if name.endswith("selected"):
            assert [row.nonzero()[:, 0].tolist() for row in ours] == [row[row >= 0].tolist() for row in golden[name]]
        else:
            torch.testing.assert_close(ours[golden["trace.positions"].long()], golden[name], atol=1e-4, rtol=0)

    for index, position in enumerate(golden.get("draft.positions", [])):
        drafts, logits, confidence = plain.drafts(int(position), ids[position + 1])
        assert drafts == golden["draft.ids"][index].tolist()
        assert (logits[:, :128] - golden["draft.logits"][index]).abs().max() < 3e-5
        assert (confidence - golden["draft.confidence"][index]).abs().max() < 3e-5


def test_the_roundings(shared_data):
    folder = shared_data / "deepseek-v4.1/tiny"
    golden = load_file(folder / "expected.safetensors")
    assert median_error(RoundedPlain(folder).logits(golden["input_ids"].tolist()), golden["logits.f32_cache"]) < 0.015

"""Replayed decode steps on the CPU, against transformers."""

import pytest
import torch

from cpu_experts.crew import Crew
from ktlite.engine.cpu_graphs import CpuGraphs
from ktlite.engine.runner.decode import exhaust
from ktlite.family.batch import Batch
from tests.checkpoints import random_ids, transformers_logits, write_granite
from tests.gguf_files import granite_as_gguf
from tests.ktlite.engine.harness import largest_error, running


def test_steps_of_each_size_are_replayed_over_pages_and_lanes(tmp_path):
    folder = write_granite(tmp_path / "official")
    types = {"attn_v": "F16", "ffn_gate_inp": "F32"}
    file = granite_as_gguf(folder, lambda name: types.get(name.split(".")[-2], "Q8_0")).write(tmp_path / "m.gguf")
    ids = random_ids(300)
    texts = [(ids[:140], 100), (ids[140:170], 5), (ids[170:185], 7)]
    with running(file, gpu_experts="auto", cpu_threads=2) as harness:
        names = [harness.follow(text, prefilled) for text, prefilled in texts]
        harness.run()
        for name, (text, _) in zip(names, texts, strict=True):
            assert largest_error(harness.logits(name), transformers_logits(folder, text)) < 1e-4
        graphs = harness.engine.runner.decoder._model.forward.__self__.graphs
        assert graphs.keys() == {1, 2, 3} and all(graphs.values())


class Model:
    def __init__(self, layers):
        self._layers = layers

    def embed(self, ids):
        return ids.float()[:, None].repeat(1, 2)

    def run_layers(self, embeddings, batch):
        yield
        return self._layers(embeddings)


@pytest.mark.parametrize(
    "layers",
    [
        lambda x: x + 1,
        lambda x: x.mul_(2),
        lambda x: x[[0]],
        lambda x: x.T.flatten(),
        lambda x: torch.tensor(x.tolist()),
    ],
)
def test_a_pass_that_needs_torch_is_never_replayed(layers):
    model = Model(layers)
    experts = object()
    graphs = CpuGraphs(model, Crew(1), experts)
    for ids in torch.arange(6).view(3, 2):
        assert torch.equal(exhaust(graphs.forward(Batch([], ids, ids, experts))), layers(model.embed(ids)))

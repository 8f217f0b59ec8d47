import gzip
import json

import msgspec
import numpy as np
import pytest
import torch
from click.testing import CliRunner
from safetensors import safe_open
from safetensors.torch import load_file

from ktlite.cli.bench import command
from ktlite.errors import ConfigError
from ktlite.experts.prefill import PrefillExperts
from ktlite.models.deepseek_v4.config import Config
from ktlite.tools.synthetic import write_checkpoint
from ktlite.tools.synthetic.description import families, model_config
from ktlite.tools.synthetic.safetensors_files import shards_of
from tests.ktlite.engine.harness import running

IDS = list(range(500, 650))


@pytest.fixture(scope="module")
def synthetic_folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("synthetic"))


def write_trace(path, tokens=70, layers=2, experts=32, top_k=6):
    trace = np.random.default_rng(0).random((tokens, layers, experts)).argsort()[..., :top_k]
    np.savez(path, experts=trace.astype(np.uint8))
    return np.sort(trace)


def test_the_model_counts_and_replays_the_trace(tmp_path, monkeypatch):
    trace = write_trace(tmp_path / "trace.npz", experts=150)[np.array(IDS) % 70]
    # There are channels for two layers of 150 experts, so the third scored layer shares the first's.
    folder, scores = write_checkpoint(tmp_path / "model", experts=150, trace=tmp_path / "trace.npz"), []
    with running(folder, precision="fast") as engine:
        start = PrefillExperts.start
        monkeypatch.setattr(PrefillExperts, "start", lambda *given: scores.append(given[3].clone()) or start(*given))
        assert engine.logits_of(IDS).argmax(1).tolist() == [token + 1 for token in IDS]
    chosen = torch.stack(scores, 1).topk(6).indices.sort().values.numpy()
    np.testing.assert_array_equal(chosen[:, 1:3], trace)
    first, shared = (np.bincount(chosen[:, layer].ravel(), minlength=150) for layer in (1, 3))
    assert sorted(first) == sorted(shared) and (first != shared).any()


@pytest.mark.parametrize("kind", ["mtp", "dspark"])
@pytest.mark.parametrize("accuracy", [0.2, 0.8])
def test_drafts_are_right_at_the_set_rate(tmp_path, kind, accuracy):
    write_checkpoint(tmp_path, layers=1, experts=8, draft=kind, draft_accuracy=accuracy)
    stored = {name: each.float() for file in tmp_path.glob("*.safetensors") for name, each in load_file(file).items()}
    if kind == "mtp":
        logits = stored["embed.weight"][:1000] @ stored["mtp.0.e_proj.weight"].T @ stored["head.weight"].T
    else:
        hints = stored["mtp.2.markov_head.markov_w1.weight"][:1000]
        logits = hints @ stored["mtp.2.markov_head.markov_w2.weight"].T
        confidence = (hints @ stored["mtp.2.confidence_head.proj.weight"][0, 512:]).sigmoid()
        assert confidence.tolist() == pytest.approx([accuracy] * 1000, abs=0.01)
    assert (logits.argmax(1) == torch.arange(1, 1001)).float().mean().item() == pytest.approx(accuracy, abs=0.04)


@pytest.mark.parametrize("kind", ["mtp", "dspark"])
def test_the_engine_accepts_the_drafts(tmp_path, kind):
    write_checkpoint(tmp_path, layers=1, experts=8, draft=kind, draft_accuracy=1)
    with running(tmp_path, precision="fast", speculate=kind) as harness:
        assert harness.generate([500, 501], 24) == list(range(502, 526))
        status = harness.engine.status()
    assert status.accepted_tokens == status.drafted_tokens > 0


def test_the_seed_decides_every_byte(tmp_path, synthetic_folder):
    def contents(folder):
        return [file.read_bytes() for file in sorted(folder.glob("*.safetensors"))]

    assert contents(write_checkpoint(tmp_path)) == contents(synthetic_folder)
    assert not set(contents(write_checkpoint(tmp_path, seed=1))) & set(contents(synthetic_folder))


def test_experts_differ(synthetic_folder):
    with safe_open(synthetic_folder / "model-00002-of-00006.safetensors", "np") as shard:
        matrices = {shard.get_tensor(f"layers.0.ffn.experts.{expert}.w1.weight").tobytes() for expert in range(32)}
    assert len(matrices) == 32


@pytest.mark.parametrize(("release", "width", "kind"), [("flash-0731", "flash", "dspark"), ("pro", "pro", "mtp")])
def test_full_depth_is_the_published_model(shared_data, release, width, kind):
    folder = shared_data / "deepseek-v4" / release
    published = json.loads((folder / "config.json").read_text())
    config = model_config(width, None, None, None, kind)
    assert msgspec.convert(config, Config) == msgspec.convert(published, Config)
    manifest = json.loads(gzip.decompress((folder / "manifest.json.gz").read_bytes()))
    shards = shards_of(families()["deepseek_v4"].parts(config, kind))
    assert {file: {name: tensor[:2] for name, tensor in shard.items()} for file, shard in shards.items()} == {
        file: {name: (tuple(tensor["shape"]), tensor["dtype"]) for name, tensor in header["tensors"].items()}
        for file, header in manifest.items()
    }


def test_fewer_layers_are_the_repeating_ones_unless_asked():
    repeating, official = (model_config("flash", 5, 32, pattern) for pattern in (None, "official"))
    assert (repeating["compress_ratios"], repeating["num_hash_layers"]) == ([4, 128, 4, 128, 4], 0)
    assert (official["compress_ratios"], official["num_hash_layers"]) == ([0, 0, 4, 128, 4], 3)


def test_the_command_replaces_its_own_checkpoint(tmp_path):
    for layers in (3, 1):
        arguments = ["checkpoint", str(tmp_path), "--width", "tiny", "--layers", str(layers), "--experts", "8"]
        assert CliRunner().invoke(command, arguments).exit_code == 0
        assert len(list(tmp_path.glob("*.safetensors"))) == layers + 2


@pytest.mark.parametrize("name", ["config.json", "notes.txt"])
def test_other_files_are_never_overwritten(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(ConfigError, match="empty folder"):
        write_checkpoint(tmp_path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["{}"]


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors.index.json"])
def test_what_the_user_changed_in_a_checkpoint_is_kept(tmp_path, name):
    write_checkpoint(tmp_path, layers=1, experts=8)
    (tmp_path / name).write_text(json.dumps(json.loads((tmp_path / name).read_text()) | {"mine": 1}))
    before = {file: file.read_bytes() for file in tmp_path.rglob("*.*")}
    with pytest.raises(ConfigError, match="empty folder"):
        write_checkpoint(tmp_path, layers=2, experts=8)
    assert {file: file.read_bytes() for file in tmp_path.rglob("*.*")} == before


def test_other_weights_beside_a_checkpoint_are_kept(tmp_path):
    write_checkpoint(tmp_path, layers=1, experts=8)
    mine = tmp_path / "model-00001-of-00004.safetensors"
    mine.write_text("mine")
    write_checkpoint(tmp_path, layers=1, experts=8, seed=1)
    with pytest.raises(ConfigError, match=mine.name):
        write_checkpoint(tmp_path, layers=2, experts=8)
    assert mine.read_text() == "mine"


def test_a_sparse_checkpoint_lacks_only_the_experts_codes_and_counts(tmp_path, synthetic_folder):
    write_checkpoint(tmp_path, sparse=True)
    for file in synthetic_folder.glob("*.safetensors"):
        sparse = load_file(tmp_path / file.name)
        for name, tensor in load_file(file).items():
            stored = tensor.view(torch.uint8)
            is_codes = ".experts." in name and name.endswith(".weight")
            assert sparse[name].view(torch.uint8).equal(torch.zeros_like(stored) if is_codes else stored), name
    layer = (tmp_path / "model-00002-of-00006.safetensors").stat()
    assert layer.st_blocks * 512 < 0.6 * layer.st_size
    with running(tmp_path, precision="fast") as harness:
        assert harness.generate([500, 501], 4) == [502, 503, 504, 505]


def test_a_full_disk_is_reported_before_writing(tmp_path, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: type("Usage", (), {"free": 1000}))
    with pytest.raises(ConfigError, match="fewer layers"):
        write_checkpoint(tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ({"width": "huge"}, "flash, pro, tiny"),
        ({"width": "flash", "layers": 44}, "1 to 43 layers"),
        ({"layers": 0}, "1 to 4 layers"),
        ({"experts": 5}, "6 to 384 experts"),
        ({"draft": "eagle"}, "mtp or dspark"),
        ({"gguf": True}, "Q2_K needs whole blocks of 256"),
        ({"gguf": True, "expert_types": "Q4_X"}, "one or two of"),
        ({"gguf": True, "sparse": True}, "no holes"),
        ({"expert_types": "Q8_0"}, "Add --gguf"),
        ({"draft_accuracy": 80}, "from 0 to 1"),
        ({"guess_accuracy": 70}, "to 1. It cannot be 70"),
        ({"guess_accuracy": 0.1}, "from 0.1875, which chance alone gives"),
        ({"trace": __file__}, "not a NumPy archive"),
    ],
)
def test_impossible_choices(tmp_path, choices, message):
    with pytest.raises(ConfigError, match=message):
        write_checkpoint(tmp_path, **choices)


@pytest.mark.parametrize(("shape", "message"), [({"experts": 40}, "only 32"), ({"top_k": 4}, r"\[70, 2, 4\]")])
def test_a_trace_that_does_not_fit(tmp_path, shape, message):
    write_trace(tmp_path / "trace.npz", **shape)
    with pytest.raises(ConfigError, match=message):
        write_checkpoint(tmp_path / "model", trace=tmp_path / "trace.npz")

"""The cache folder never serves state from other weights, and keeps what the first release stored for the same ones."""

import hashlib
import json
import os
import shutil
from unittest.mock import patch

import pytest

from ktlite.checkpoint import open_checkpoint
from ktlite.engine import assembly
from ktlite.engine.identity import Identity, identify
from ktlite.engine.loading import RunnerLoader
from ktlite.errors import CheckpointError
from ktlite.family.contract import PRECISIONS
from tests.checkpoints import random_ids
from tests.ktlite.checkpoint.editing import edit_json, flip_last_bit
from tests.ktlite.engine.harness import running

SHARD = "model-00003-of-00004.safetensors"
PROMPT = random_ids(130)


@pytest.fixture
def model(v4_folder, tmp_path):
    return shutil.copytree(v4_folder, tmp_path / "model")


@pytest.fixture
def twin(model, tmp_path):
    """One bit differs, and no name, size or modification time."""
    twin = shutil.copytree(model, tmp_path / "twin")
    flip_last_bit(twin / SHARD)
    return twin


def identity_of(model, precision="reference", conversion=""):
    checkpoint = open_checkpoint(model)
    checkpoint.check_downloads()
    return identify(checkpoint, PRECISIONS[precision], conversion)


def cached(model):
    with running(model, cache_dir=str(model.parent / "cache")) as harness:
        name = harness.add(PROMPT)
        harness.run()
        return harness.cached(name)


def fill_as_the_first_release(model):
    stamps = [[file.name, file.stat().st_size, file.stat().st_mtime_ns] for file in sorted(model.glob("*.safetensors"))]
    text = json.dumps([json.loads((model / "config.json").read_text()), stamps], sort_keys=True, separators=(",", ":"))
    digest = hashlib.sha256(text.replace("1e-06", "1e-6").encode()).hexdigest()
    identity = Identity(f"1 {digest} Numerics(activations=torch.float32, rounded_cache=False)", None, 0)
    with patch.object(assembly, "identify", return_value=identity):
        assert cached(model) == 0


def test_all_that_changes_the_state_changes_the_identity(model, twin):
    identities = [identity_of(model), identity_of(twin), identity_of(model, "fast"), identity_of(model, conversion="x")]
    flip_last_bit(model / SHARD)
    identities.append(identity_of(model))
    edit_json(model / "config.json", lambda config: config.update(swiglu_limit=7.0))
    identities.append(identity_of(model))
    assert len({identity.current for identity in identities}) == len(identities)
    assert identity_of(model.rename(model.with_name("moved"))).current == identities[-1].current


def test_copies_that_match_the_publishers_checksums_are_one_model(model, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (notes := model / ".cache/huggingface/download").mkdir(parents=True)
    for file in model.glob("*.safetensors"):
        (notes / f"{file.name}.metadata").write_text(f"0\n{hashlib.sha256(file.read_bytes()).hexdigest()}\n0\n")
    copy = shutil.copytree(model, tmp_path / "copy", copy_function=shutil.copyfile)
    assert identity_of(copy).current == identity_of(model).current


def test_state_that_the_first_release_computed_otherwise_is_not_taken_over(model):
    assert identity_of(model).former and not identity_of(model, conversion="BF16 experts as Q8_0").former
    edit_json(model / "config.json", lambda config: config.update(rope_parameters=config.pop("rope_scaling")))
    assert not identity_of(model).former


def test_old_entries_serve_their_model_and_then_no_twin(model, twin):
    fill_as_the_first_release(model)
    assert [cached(model), cached(twin)] == [128, 0]


def test_old_entries_do_not_serve_files_that_changed_after_one_of_them(model, tmp_path):
    fill_as_the_first_release(model)
    flip_last_bit(model / SHARD)
    _, *others = (tmp_path / "cache").glob("*/*")
    for entry in others:
        os.utime(entry)  # as a server does that still has the old weights
    assert others and cached(model) == 0


def test_a_file_that_changes_between_the_experts_and_the_dense_weights_stops_the_start(model):
    def change_and_load(*arguments, load=RunnerLoader.load, **options):
        flip_last_bit(model / SHARD)
        return load(*arguments, **options)

    with patch.object(RunnerLoader, "load", change_and_load), pytest.raises(CheckpointError, match="changed while"):
        cached(model)


def test_granites_old_entries_are_a_miss_since_its_experts_are_converted_otherwise(granite_folder, tmp_path):
    model = shutil.copytree(granite_folder, tmp_path / "model")
    fill_as_the_first_release(model)
    assert cached(model) == 0

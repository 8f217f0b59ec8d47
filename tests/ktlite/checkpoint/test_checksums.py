"""The publisher's SHA-256 decides, where a download left it."""

import hashlib
import json
import logging
import shutil
import time

import pytest

from ktlite.checkpoint import open_checkpoint
from ktlite.config import Config
from ktlite.engine.headers import describe_without_weights
from ktlite.errors import CheckpointError
from tests.ktlite.checkpoint.editing import flip_last_bit, write_zeros
from tests.ktlite.engine.harness import running

SHARD = "model-00003-of-00004.safetensors"


def sha256(file):
    return hashlib.sha256(file.read_bytes()).hexdigest()


def as_snapshot(folder):
    (folder.parent / "blobs").mkdir()
    for file in list(folder.glob("*.safetensors")):
        blob = file.rename(folder.parent / "blobs" / sha256(file))
        file.symlink_to(f"../blobs/{blob.name}")


def as_shared_store(folder):
    """Each blob is itself a link, to a file that is named by another hash."""
    as_snapshot(folder)
    (folder.parent / "store/blobs/ab").mkdir(parents=True)
    for blob in list((folder.parent / "blobs").iterdir()):
        blob.symlink_to(blob.rename(folder.parent / "store/blobs/ab" / blob.name[::-1]))


def as_local_dir(folder):
    (notes := folder / ".cache/huggingface/download").mkdir(parents=True)
    for file in folder.glob("*.safetensors"):
        (notes / f"{file.name}.metadata").write_text(f"{'c' * 40}\n{sha256(file)}\n{time.time()}\n")


@pytest.fixture
def folder(v4_folder, tmp_path):
    return shutil.copytree(v4_folder, tmp_path / "model")


@pytest.fixture(autouse=True)
def record(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/ktlite/checksums.json"


@pytest.fixture
def hashes(caplog):
    """Checks a folder's downloads, and says whether that took any hashing."""

    def hashes(folder):
        caplog.clear()
        with caplog.at_level(logging.INFO):
            open_checkpoint(folder).check_downloads()
        return "Checking the publisher's SHA-256" in caplog.text

    return hashes


@pytest.mark.parametrize("download", [as_snapshot, as_shared_store, as_local_dir])
def test_files_are_hashed_once_and_again_when_they_change(folder, hashes, record, download):
    download(folder)
    before = set(folder.rglob("*"))
    assert [hashes(folder), hashes(folder)] == [True, False]
    assert set(folder.rglob("*")) == before and json.loads(record.read_text())["version"] == 1
    flip_last_bit(folder / SHARD)
    for _ in range(2):
        with pytest.raises(CheckpointError, match=f"{SHARD} does not match the publisher's SHA-256"):
            hashes(folder)
    flip_last_bit(folder / SHARD)
    assert [hashes(folder), hashes(folder)] == [True, False]


def test_one_wrong_bit_stops_the_start_but_plan_reads_only_headers(folder, record):
    as_local_dir(folder)
    flip_last_bit(folder / SHARD)
    assert describe_without_weights(Config(model=str(folder))).vocab_size == 300 and not record.exists()
    with pytest.raises(CheckpointError, match=f"on purpose, delete .*{SHARD}.metadata"), running(folder):
        pass


def test_zeros_that_the_publisher_vouches_for_are_no_hole(folder):
    stored = open_checkpoint(folder).tensors["layers.1.attn.wq_b.weight"]
    write_zeros(stored.file, stored.offset + 100, 5000)
    as_snapshot(folder)
    checkpoint = open_checkpoint(folder)
    checkpoint.check_downloads()
    assert not checkpoint.read("layers.1.attn.wq_b.weight").ravel()[100:5100].any()


@pytest.mark.parametrize("note", [b"", b"\xff", b"c" * 40 + b"\n" + b"1" * 40 + b"\n0\n"])
def test_a_note_without_a_sha256_is_passed_over(folder, hashes, note):
    (notes := folder / ".cache/huggingface/download").mkdir(parents=True)
    (notes / f"{SHARD}.metadata").write_bytes(note)
    assert not hashes(folder)


@pytest.mark.parametrize(("content", "replaced"), [("{", True), ('{"version": 1}', True), ('{"version": 2}', False)])
def test_a_broken_record_is_replaced_and_a_newer_one_is_left(folder, hashes, record, content, replaced):
    as_snapshot(folder)
    record.parent.mkdir(parents=True)
    record.write_text(content)
    assert [hashes(folder), hashes(folder)] == [True, not replaced]
    assert (record.read_text() != content) == replaced


def test_a_record_that_cannot_be_written_only_costs_time(folder, hashes, record, caplog):
    as_snapshot(folder)
    record.parents[1].touch()
    assert hashes(folder) and caplog.text.count("will be hashed at each start") == 1


def test_a_file_that_aria2_has_marked_is_refused(folder, hashes):
    (folder / f"{SHARD}.aria2").touch()
    with pytest.raises(CheckpointError, match=f"{SHARD} is not fully downloaded"):
        hashes(folder)


def test_a_file_that_is_left_unread_is_trusted_only_if_it_has_passed_before(folder):
    as_local_dir(folder)

    def checked(*unread):
        checkpoint = open_checkpoint(folder)
        checkpoint.check_downloads(unread)
        return set(checkpoint.checksums)

    others = checked(folder / SHARD)
    assert others == set(folder.glob("*.safetensors")) - {folder / SHARD}
    assert checked() == checked(folder / SHARD) == others | {folder / SHARD}

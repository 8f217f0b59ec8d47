"""Engram in the engine, with its table on disk."""

import gzip
import json
import os
import threading

import pytest
from safetensors.torch import load_file, save_file

from ktlite.engine.speculation.policy import DraftPolicy
from ktlite.models import open_model
from ktlite.tables.reader import TableReader
from tests.checkpoints import random_ids
from tests.ktlite.engine.harness import DEVICES, SharedEngine, largest_error, running
from tests.ktlite.engine.test_speculating import Oracle
from tests.ktlite.models.deepseek_v41.checkpoints import write_v41

ON_DISK = {"lookup_tables": "disk", "dispatch": "doorbell", "speculate": "lookup"}
# So many rows that two texts share none.
TABLE = {"engram_vocab_size": 100_000, "engram_num_embeddings": [100_003 + 100_019 + 100_043 + 100_049]}
LAYERS = {"num_hidden_layers": 2, "compress_ratios": [0, 1], "candidate_source_layer_id": -1}
SOURCES = {"kv_source_layer_ids": [1], "index_source_layer_ids": [1]}
SCALES = "layers.1.engram.embed.scale"
IDS = random_ids(150)
OTHER = IDS[::-1]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_v41(tmp_path_factory.mktemp("engram"), **TABLE, **LAYERS, **SOURCES)


@pytest.fixture(scope="module", params=DEVICES)
def start(request, folder):
    with SharedEngine() as shared:
        yield lambda: shared(running, folder, device=request.param, **ON_DISK)


@pytest.fixture
def reads(monkeypatch):
    """The rows that prompts have had read."""
    rows = []
    read = TableReader.read
    monkeypatch.setattr(TableReader, "read", lambda *given: rows.append(set(given[2].tolist())) or read(*given))
    return rows


@pytest.fixture
def spoil(folder):
    """Puts NaN into a row behind the file system's back, as a failing disk might."""
    stored = open_model(folder).tensors[SCALES]
    original = stored.file.read_bytes()

    def write(offset, data):
        with stored.file.open("r+b") as file:
            os.pwrite(file.fileno(), data, offset)
        os.utime(stored.file, ns=(0, stored.stamp.mtime_ns))
        return stored.file

    yield lambda row: write(stored.offset + row * stored.shape[1], b"\xff")
    write(0, original)


def test_the_history_lasts_through_chunks_hits_and_rejected_drafts(start, reads):
    harness = start()
    ids = IDS[:140] + IDS[20:26] + OTHER[:8]  # the repeat brings drafts, and its end rejects them
    whole = harness.logits_of(ids, use_cache=False, prompt_logprobs=True)
    harness.cut_chunks(37)
    reads.clear()
    assert largest_error(harness.logits_of(ids, prompt_logprobs=True), whole.cpu()) < 1e-4
    assert len(reads) == 5  # each chunk's rows were read ahead, and only then

    name = harness.follow(ids, 130)
    harness.run()
    assert harness.cached(name) == 128
    assert largest_error(harness.logits(name)[: len(ids) - 129], whole[129:].cpu()) < 1e-4
    status = harness.engine.status()
    assert status.drafted_tokens > status.accepted_tokens
    assert largest_error(harness.logits_of(ids[:5], 1), whole[:5].cpu()) < 1e-4  # in a lane that has been used


@pytest.mark.parametrize("prefilled", [20, 10], ids=["prefill", "decode"])
def test_a_bad_row_fails_only_its_request(start, reads, spoil, prefilled):
    harness = start()
    expected = harness.logits_of(OTHER[:20], 10, use_cache=False)
    reads.clear()
    for length in 14, 15:
        harness.generate(IDS[:length], 1, use_cache=False)
    file = spoil(min(reads[1] - reads[0]))
    bad = harness.follow(IDS[:20], prefilled)
    good = harness.follow(OTHER[:20], 10)
    harness.run()
    assert f"{file} holds NaN or infinity in {SCALES}" in harness.outputs[bad][-1].error
    assert harness.tokens(bad) == IDS[prefilled:15]
    assert largest_error(harness.logits(good)[-10:], expected[-10:].cpu()) < 1e-4


def test_a_file_that_changes_is_named(start, folder, spoil):
    harness = start()
    decoding = harness.add(IDS[:10], 50)
    harness.run(until=lambda: len(harness.tokens(decoding)) > 2)
    file = open_model(folder).tensors[SCALES].file
    os.truncate(file, file.stat().st_size // 2)
    prefilling = harness.add(OTHER[:10], 5)
    harness.run()
    for name in decoding, prefilling:
        assert f"{file} has changed" in harness.outputs[name][-1].error


def test_the_engine_outlives_a_check_of_drafts_in_which_every_request_fails(start, folder, spoil, monkeypatch):
    harness = start()
    speculation = harness.engine.speculation
    monkeypatch.setattr(speculation, "drafter", Oracle([IDS], lambda position: False))
    monkeypatch.setattr(speculation, "policy", DraftPolicy())
    name = harness.follow(IDS, 10)
    drafted = speculation.drafted
    harness.run(until=lambda: speculation.drafted > drafted)
    monkeypatch.setattr(speculation.policy, "wants_drafts", lambda sequences: True)
    os.utime(open_model(folder).tensors[SCALES].file)
    harness.run()
    assert "has changed" in harness.outputs[name][-1].error


def test_a_prompt_that_waits_for_the_disk_holds_up_no_reply(start, monkeypatch):
    harness = start()
    expected = harness.generate(OTHER[:10], 3, use_cache=False)
    decoding = harness.add(IDS[:10], 6)
    harness.run(until=lambda: harness.tokens(decoding))
    disk = threading.Event()
    read = TableReader.read
    monkeypatch.setattr(TableReader, "read", lambda *given: disk.wait() and read(*given))
    waiting = harness.add(OTHER[:10], 3)
    harness.run(until=lambda: len(harness.tokens(decoding)) == 6)
    disk.set()
    assert not harness.tokens(waiting)
    harness.run()
    assert harness.tokens(waiting) == expected


def test_steps_whose_rows_are_late_are_replayed(start, caplog):
    harness = start()
    expected = harness.generate(IDS[:10], 8, use_cache=False)
    name = harness.add(IDS[:10], 8)
    harness.run(until=lambda: len(harness.tokens(name)) > 1)
    look_up = harness.engine.runner.decoder.look_up
    # As after a wait that ran out: the device goes on with whatever rows the mailbox holds. More often than pools may.
    while caplog.text.count("The disk is slow") < 7:
        look_up._bell.state[1] = 1
        harness.step()
    harness.run()
    assert harness.tokens(name) == expected


def test_tokens_are_hashed_by_their_classes(shared_data, tmp_path):
    tiny = shared_data / "deepseek-v4.1/tiny"
    config = json.loads((tiny / "config.json").read_text())
    config["text_config"] |= {"vocab_size": 129280, "engram_compressed_vocab_size": 99092}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "tokenizer.json").write_bytes(gzip.decompress((tiny.parent / "tokenizer.json.gz").read_bytes()))
    weights = load_file(tiny / "model.safetensors")
    grown = {name: weights[name].repeat(202, 1) for name in ("embed.weight", "head.weight")}
    save_file(weights | grown, tmp_path / "model.safetensors")
    golden = load_file(tiny / "expected.safetensors")
    ids = golden["grown.input_ids"].tolist()
    with running(tmp_path, lookup_tables="disk") as harness:
        logits = harness.logits_of(ids, len(ids) - 4, prompt_logprobs=True)
    assert largest_error(logits, golden["grown.logits.f32"]) < 1e-4

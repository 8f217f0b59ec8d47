import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, hf_hub_download

from ktlite.checkpoint.hub_cache import CachedModel
from ktlite.checkpoint.locate import locate
from ktlite.config import Config
from ktlite.engine.headers import describe_without_weights
from ktlite.errors import CheckpointError
from ktlite.models import family_of
from tests.ktlite.checkpoint.stand_in_hub import MODEL

SHARD = "model-00002-of-00004.safetensors"


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def experts_of(model):
    return describe_without_weights(Config(model=str(model))).experts


def weights_fetched(hub):
    return [name for name in hub.downloads if not name.endswith(".json")]


def test_only_what_is_needed_is_fetched_and_only_once(hub, v4_folder):
    hub.files |= dict.fromkeys(["pytorch_model.bin", "modeling.py", "other.safetensors", "code/config.json"], b"x")
    folder = locate(MODEL, family_of)
    assert contents(folder) == contents(v4_folder)
    hub.requests = 0
    assert (locate(MODEL, family_of), hub.requests) == (folder, 0)


def test_a_copy_with_a_dangling_link_is_completed(hub, v4_folder):
    (locate(MODEL) / SHARD).resolve().unlink()
    hub.downloads.clear()
    assert contents(locate(MODEL)) == contents(v4_folder)
    assert hub.downloads == [SHARD]


def test_an_unsupported_architecture_is_refused_before_its_weights(hub):
    hub.files["config.json"] = json.dumps({"model_type": "deepseek_v3"}).encode()
    with pytest.raises(CheckpointError, match="unsupported architecture"):
        locate(MODEL, family_of)
    assert not weights_fetched(hub)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["config.json", "pytorch_model.bin"], "looks like a pickle"),
        (["config.json", "model.safetensors.index.json", SHARD], "lacks its file model-00001"),
        (["README.md"], "has no config.json"),
    ],
)
def test_a_repository_without_usable_weights(hub, names, message):
    hub.files = {name: hub.files.get(name, b"x") for name in names}
    with pytest.raises(CheckpointError, match=message):
        locate(MODEL)
    with pytest.raises(CheckpointError, match=message):
        describe_without_weights(Config(model=MODEL))
    assert not weights_fetched(hub)


def test_headers_alone_describe_a_repository_and_name_its_faults(hub, v4_folder):
    assert experts_of(MODEL) == experts_of(v4_folder)
    hub.files[SHARD] = hub.files[SHARD][:-1]
    with pytest.raises(CheckpointError, match=f"^{MODEL}/{SHARD} is cut short"):
        describe_without_weights(Config(model=MODEL))
    assert not weights_fetched(hub)


def test_a_long_header_is_read_whole_and_no_further(hub, v4_folder):
    data, long = hub.files[SHARD], 3_000_000
    end = 8 + int.from_bytes(data[:8], "little")
    hub.files[SHARD] = long.to_bytes(8, "little") + data[8:end].ljust(long) + data[end:]
    assert experts_of(MODEL) == experts_of(v4_folder)
    *others, longest = sorted(hub.range_ends)
    assert longest == 8 + long - 1 and max(others) < 1 << 20


@pytest.mark.parametrize("method", ["GET", "HEAD"])
def test_a_failed_request_for_a_header_or_a_size_is_repeated(hub, v4_folder, method):
    hub.fail_once.add((method, SHARD))
    assert experts_of(MODEL) == experts_of(v4_folder)
    assert not hub.fail_once


def test_a_download_that_does_not_fit_never_starts(hub, tmp_path, monkeypatch):
    needed = sum(len(data) for name, data in hub.files.items() if name.endswith(".safetensors"))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=needed - 1))
    with pytest.raises(CheckpointError, match=f"more on the disk of {tmp_path}, .* set HF_HOME"):
        locate(MODEL)
    assert not weights_fetched(hub)


def test_a_wrong_name_and_a_dead_connection(hub):
    with pytest.raises(CheckpointError, match=r"did not deliver it: 404.*Check the name"):
        locate("owner/typo")
    hub.shutdown()
    hub.server_close()
    with pytest.raises(CheckpointError, match=r"did not deliver it: .*refused.*the connection"):
        locate(MODEL)


def commit_upstream(hub, **files):
    """Then another program asks for one file, which moves the cache's `main` to a snapshot without weights."""
    hub.commit = "d" * 40
    hub.files |= files
    hf_hub_download(MODEL, "config.json")


@pytest.mark.parametrize("offline", [False, True])
@pytest.mark.parametrize("changed", ["README.md", SHARD])
def test_a_whole_copy_is_used_after_any_commit(hub, v4_folder, monkeypatch, offline, changed):
    folder = locate(MODEL)
    commit_upstream(hub, **{changed: b"new"})
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
    hub.requests = 0
    assert (locate(MODEL), experts_of(MODEL), hub.requests) == (folder, experts_of(v4_folder), 0)


def test_a_newer_commit_is_used_once_it_is_whole(hub):
    locate(MODEL)
    commit_upstream(hub)
    for name in hub.files.keys() - {"tokenizer.json"}:
        hf_hub_download(MODEL, name)
    assert locate(MODEL).name == "c" * 40
    hf_hub_download(MODEL, "tokenizer.json")
    assert locate(MODEL).name == "d" * 40


def test_another_branch_does_not_stand_in_for_main(hub):
    refs = locate(MODEL).parents[1] / "refs"
    (refs / "main").rename(refs / "pruned")
    commit_upstream(hub)
    assert locate(MODEL).name == "d" * 40


def test_only_what_a_commit_lacks_needs_room(hub, v4_folder, monkeypatch):
    (locate(MODEL) / SHARD).resolve().unlink()
    commit_upstream(hub)
    hub.downloads.clear()
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=len(hub.files[SHARD])))
    assert contents(locate(MODEL)) == contents(v4_folder)
    assert hub.downloads == [SHARD]


def test_named_templates_are_fetched(hub):
    hub.files["additional_chat_templates/tool_use.jinja"] = b"x"
    assert (locate(MODEL) / "additional_chat_templates/tool_use.jinja").read_text() == "x"


def test_a_download_counts_the_bytes_of_its_weights(hub, monkeypatch, capfd):
    seen = []

    @contextmanager
    def observed(title, total, bytes_done):
        before = bytes_done()
        yield
        seen.append((title, total, before, bytes_done()))

    monkeypatch.setattr("ktlite.checkpoint.hub_client.observed_progress", observed)
    locate(MODEL)
    size = sum(len(data) for name, data in hub.files.items() if name.endswith(".safetensors"))
    assert seen == [(f"Downloading {MODEL}", size, 0, size)]
    assert not capfd.readouterr().err


def parts_in(cache):
    return set(cache.rglob("*.incomplete"))


@contextmanager
def stalled_download(hub, cache):
    """Another process, which takes Ctrl-C as `ktlite serve` does, and has begun all four shards."""
    code = "import signal, ktlite.checkpoint.locate as l; signal.signal(2, signal.SIG_DFL); l.locate('owner/model')"
    settings = {"HF_ENDPOINT": hub.url, "HF_HOME": str(cache), "HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": "0"}
    settings |= {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    hub.weights_flow.clear()
    with subprocess.Popen([sys.executable, "-c", code], env=os.environ | settings) as process:
        try:
            while len(weights_fetched(hub)) < 4:
                assert process.poll() is None
                time.sleep(0.02)
            yield process
        finally:
            process.kill()
            hub.weights_flow.set()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_download_leaves_no_parts(hub, tmp_path, number):
    with stalled_download(hub, tmp_path) as process:
        assert len(parts_in(tmp_path)) == 4
        process.send_signal(number)
        assert (process.wait(), parts_in(tmp_path)) == (-number, set())


def test_the_filled_bytes_of_a_part_count_as_downloaded(hub, tmp_path):
    cache = CachedModel(MODEL)
    blobs = cache.home / "models--owner--model/blobs"
    blobs.mkdir(parents=True)
    for name in ("whole", "begun.0123abcd.incomplete", "unwanted"):
        (blobs / name).write_bytes(b"x" * 8192)
    os.truncate(blobs / "begun.0123abcd.incomplete", 1 << 30)
    assert cache.bytes_stored({"whole", "begun", "absent"}) == 2 * 8192


def test_parts_are_kept_while_their_download_lives_and_removed_after_it_is_killed(hub, tmp_path):
    with stalled_download(hub, tmp_path) as process:
        CachedModel(MODEL).remove_orphans()
        process.kill()
        process.wait()
    assert len(parts_in(tmp_path)) == 4
    locate(MODEL)
    assert not parts_in(tmp_path)

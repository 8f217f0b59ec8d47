import errno
import os
import shutil
import signal
import stat
import struct
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from ktlite.engine.cache import SnapshotKind, folder
from tests.ktlite.engine.cache.rig import PAGE_BYTES, Rig, keys_of

KEYS = keys_of((1, 8))
SNAPSHOTS = {3: SnapshotKind.MARK, 8: SnapshotKind.PROMPT_END}


@pytest.fixture
def boot(tmp_path):
    rigs = []

    def start(pages=20, **settings):
        rigs.append(Rig(pages, 4, ram_pages=0, **{"folder": tmp_path / "cache"} | settings))
        return rigs[-1]

    yield start
    for rig in rigs:
        rig.cache.close()


@pytest.fixture
def saved(boot, tmp_path):
    """The folder of entries, after a server has served KEYS and stopped."""
    rig = boot()
    rig.serve(KEYS, SNAPSHOTS)
    rig.cache.close()
    return tmp_path / "cache" / folder.SUBFOLDER


def size_of(path):
    return sum(file.stat().st_size for file in path.rglob("*") if file.is_file())


def test_a_restart_resumes_from_private_files(boot, saved):
    rig = boot()
    assert rig.cache.has_snapshot(KEYS, 8)
    assert rig.serve(KEYS) == 8
    assert {stat.S_IMODE(path.stat().st_mode) for path in (saved, saved.parent)} == {0o700}
    assert {stat.S_IMODE(path.stat().st_mode) for path in saved.iterdir()} == {0o600}


def test_what_was_written_behind_survives_sigkill(boot, tmp_path):
    script = (
        "import os, pathlib, sys; from tests.ktlite.engine.cache.rig import Rig, keys_of\n"
        "rig = Rig(20, 4, 0, pathlib.Path(sys.argv[1])); rig.serve(keys_of((1, 8))); rig.write_behind()\n"
        "os.kill(os.getpid(), 9)"
    )
    child = subprocess.run([sys.executable, "-c", script, tmp_path / "cache"], cwd=Path(__file__).parents[4])
    assert child.returncode == -signal.SIGKILL
    assert boot().serve(KEYS) == 8


@pytest.mark.parametrize("victim", ["*-6-*.page", "*.prompt_end"])
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "checksum"),
        (lambda data: data[:-1], "truncated"),
        (lambda data: b"", "truncated"),
        (lambda data: data + b"x", "size"),
        (lambda data: bytes(len(data)), "not a cache entry"),
        (lambda data: data[:8] + struct.pack("<I", 2) + data[12:], "version 2"),
        (lambda data: data[:12] + bytes(32) + data[44:], "another model"),
        (lambda data: data[:44] + bytes(32) + data[76:], "another entry"),
    ],
)
def test_a_bad_entry_is_a_logged_miss_and_is_replaced(boot, saved, caplog, victim, damage, cause):
    (path,) = saved.glob(victim)
    original = path.read_bytes()
    path.write_bytes(damage(original))
    rig = boot()
    assert rig.serve(KEYS) == 3
    assert cause in caplog.text
    rig.cache.audit()
    rig.cache.close()
    assert path.read_bytes() == original


def test_another_model_misses_and_leaves_the_entries_alone(boot, saved, caplog):
    caplog.set_level("INFO")
    other = boot(identity="other")
    assert other.serve(KEYS) == 0
    assert "10 are for another model" in caplog.text
    other.cache.close()
    assert boot().serve(KEYS) == 8


def test_a_folder_emptied_under_the_server_is_a_miss_and_fills_again(boot, saved):
    rig = boot()
    shutil.rmtree(saved.parent)
    assert rig.serve(KEYS) == 0
    rig.cache.close()
    assert boot().serve(KEYS) == 8


def test_forgetting_reaches_the_files(boot, saved):
    boot().cache.forget(KEYS, 4)
    assert boot().cache.peek(KEYS, 8)[:2] == (3, 4)


def test_two_servers_keep_to_one_limit_and_spare_the_long_conversation(boot, tmp_path):
    limit, long = 16_000, keys_of((0, 20))
    servers = [boot(folder_bytes=limit), boot(folder_bytes=limit)]
    servers[0].serve(long)
    for name in range(1, 60):
        servers[name % 2].serve(keys_of((name, 2)))
        for server in servers:
            server.write_behind()
        assert size_of(tmp_path) <= limit
    assert size_of(tmp_path) > limit * 3 // 4
    assert boot(folder_bytes=limit).serve(long) == 20


def test_only_our_own_files_are_deleted(boot, saved):
    name = next(saved.iterdir()).name
    others = [saved / "notes.txt", saved / f"{name}.bak", saved.parent / name]
    abandoned, in_progress = saved / f"{name}.partial-0", saved / f"{name}.partial-1"
    for path in [*others, abandoned]:
        path.write_text("old")
        os.utime(path, (0, 0))
    in_progress.touch()
    boot(folder_bytes=0)
    assert {path for path in saved.parent.rglob("*") if path.is_file()} == {*others, in_progress}


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_disk_that_refuses_writes_is_one_warning_and_is_still_read(boot, saved, monkeypatch, caplog, code):
    def refuse(*args):
        raise OSError(code, os.strerror(code))

    before = set(saved.iterdir())
    monkeypatch.setattr(Path, "replace", refuse)
    monkeypatch.setattr(folder, "RETRY_SECONDS", 0)
    rig = boot()
    for name in range(2, 8):
        rig.serve(keys_of((name, 8)))
        rig.write_behind()
    assert rig.serve(KEYS) == 8
    rig.write_behind()  # that request queued writes too, and one under way has a temporary file
    assert [os.strerror(code) in record.message for record in caplog.records] == [True]
    assert set(saved.iterdir()) == before


def test_a_disk_that_hangs_bounds_the_queue_and_is_given_up(boot, monkeypatch, caplog):
    answer = threading.Event()
    monkeypatch.setattr(folder.Folder, "_write_file", lambda *args: answer.wait() and False)
    monkeypatch.setattr(folder, "QUEUE_BYTES", 3 * PAGE_BYTES)
    monkeypatch.setattr(folder, "STALL_SECONDS", 0.2)
    rig = boot()
    rig.serve(KEYS)
    while rig.cache.idle():
        assert len(rig.tiers.folder._queue) <= 4
    answer.set()
    assert "has not answered" in caplog.text
    assert rig.serve(KEYS) == 8


def test_costly_snapshots_get_few_files_and_the_latest_survive_a_restart(boot, tmp_path):
    def saved_depths():
        files = (tmp_path / "cache" / folder.SUBFOLDER).iterdir()
        return sorted(int(file.name.split("-")[1]) for file in files if file.suffix != ".page")

    rig = boot(pages=50, cost=3)
    for depth in range(4, 41, 3):
        rig.serve(keys_of((1, depth)), {2: SnapshotKind.TURN, depth: SnapshotKind.PROMPT_END})
        rig.write_behind()
    assert saved_depths() == [16, 34]
    rig.cache.close()
    assert saved_depths() == [2, 16, 34, 40]
    assert boot(pages=50, cost=3).serve(keys_of((1, 41))) == 40

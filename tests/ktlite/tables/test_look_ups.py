import gc
import threading
from dataclasses import replace

import pytest
import torch

from gpu_attention.formats.numbers import unpack_fp8
from gpu_attention.kernels import Kernels
from ktlite.family.transfer import Uploader
from ktlite.tables import host
from ktlite.tables.look_ups import LookUps
from ktlite.tables.reader import TableReader
from tests.ktlite.engine.harness import DEVICES
from tests.ktlite.tables.files import PER_TOKEN, ROWS, TableFile

BAD_ROW = ROWS - 1


@pytest.fixture
def files(tmp_path):
    files = [TableFile(tmp_path / f"{layer}.bin", layer) for layer in (1, 3)]
    files[1].overwrite("scales", BAD_ROW, b"\xff")
    return files


def look_ups(files, device, doorbell):
    kernels = Kernels.twins() if device == "cpu" else Kernels.triton()
    reader = TableReader([file.table() for file in files], (), ())
    return LookUps(reader, kernels, Uploader(torch.device(device), kernels), doorbell)


def random_rows(tokens, device, highest=BAD_ROW):
    return torch.randint(highest, (tokens, 2, PER_TOKEN), generator=torch.Generator().manual_seed(tokens)).to(device)


def expected(files, rows, table):
    codes, scales = (torch.from_numpy(plane)[rows[:, table].cpu()] for plane in files[table].planes.values())
    return unpack_fp8(codes, scales).flatten(1)


@pytest.mark.parametrize("device", DEVICES)
def test_a_prompts_equal_rows_are_read_once(files, device, monkeypatch):
    monkeypatch.setattr(host, "_PIECE_ROWS", 1000)
    counts = []
    read = TableReader.read
    monkeypatch.setattr(TableReader, "read", lambda *given: counts.append(len(given[2])) or read(*given))
    rows = random_rows(500, device, highest=40)
    look_up = look_ups(files, device, doorbell=False).for_prefill()
    look_up.start(rows)
    for table in (0, 1):
        assert look_up.take(table, 100, 300, torch.float32).cpu().equal(expected(files, rows[100:400], table))
    assert counts == [40] * 6 and look_up.is_ready(3, 0) and not look_up.failures()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("doorbell", [False, True])
def test_steps_get_their_own_rows_and_failures(files, device, doorbell):
    look_up = look_ups(files, device, doorbell).decode
    steps = [random_rows(tokens, device) for tokens in (16, 1, 4, 2, 16)]
    steps[2][3, 1, 2] = BAD_ROW
    results, failures, waiting = [], [], []
    for rows in steps:  # each is queued before the one before it is read
        look_up.begin_step()
        look_up.start(rows)
        results.append([look_up.take(table, 0, len(rows), torch.float32) for table in (0, 1)])
        waiting.append(look_up.end_step())
        if len(waiting) == 2:
            failures.append(waiting.pop(0)())
    assert [list(each) for each in failures] == [[], [], [3], []]
    assert str(files[1].path) in failures[2][3]
    for rows, result in zip(steps, results, strict=True):
        for table, found in enumerate(result):
            assert found.cpu()[:3].equal(expected(files, rows[:3], table))


@pytest.mark.parametrize("device", DEVICES)
def test_late_rows_are_there_for_the_replay(files, device):
    look_up = look_ups(files, device, doorbell=True).decode
    bell = look_up._bell
    rows = random_rows(3, device)

    def step(rows):
        look_up.begin_step()
        look_up.start(rows)
        return look_up.take(1, 0, len(rows), torch.float32), look_up.end_step()

    unanswered = torch.zeros(2, dtype=torch.int32, pin_memory=device == "cuda")
    look_up._bell = replace(bell, done=unanswered, deadline_ms=1)
    assert [outcome() for _, outcome in [step(rows), step(random_rows(2, device))]] == [None, None]
    look_up.recover()
    look_up._bell = bell
    while bell.done[1] != 1:
        pass
    look_up._reader.planes["start"] += 1  # from now on a read would give other bytes
    found, outcome = step(rows)
    assert outcome() == {} and found.cpu().equal(expected(files, rows, 1))


def test_the_thread_ends_with_its_look_up(files):
    before = set(threading.enumerate())
    owner = look_ups(files, "cpu", doorbell=True)
    (thread,) = set(threading.enumerate()) - before
    del owner
    gc.collect()
    assert not thread.is_alive()

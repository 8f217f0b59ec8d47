"""Zeros that a failed download left are refused while loading, and those that a model may have are not."""

import os
import random
import shutil
from contextlib import nullcontext

import numpy as np
import pytest

from ktlite.checkpoint import open_checkpoint
from ktlite.checkpoint.holes import has_hole
from ktlite.errors import CheckpointError
from ktlite.tools.synthetic import write_checkpoint
from tests.ktlite.checkpoint.editing import write_zeros
from tests.ktlite.engine.harness import running

EXPERT = "layers.1.ffn.experts.3"
STACK = "model.layers.1.block_sparse_moe.input_linear.weight"
BLOCK = 4096


@pytest.fixture
def v4(v4_folder, tmp_path):
    return shutil.copytree(v4_folder, tmp_path / "v4")


@pytest.fixture
def granite(granite_folder, tmp_path):
    return shutil.copytree(granite_folder, tmp_path / "granite")


def zero(folder, name, start=0.0, end=1.0):
    """From and to these shares of the tensor."""
    stored = open_checkpoint(folder).tensors[name]
    first = round(start * stored.size)
    write_zeros(stored.file, stored.offset + first, round(end * stored.size) - first)
    return stored.file


def read_all(folder):
    checkpoint = open_checkpoint(folder)
    checkpoint.check_downloads()
    return sum(checkpoint.read(name).size for name in checkpoint.tensors)


def missed_holes(folder, shard, length):
    """Of 40 holes at random blocks of a shard, the offsets of those that no tensor's reading refuses."""
    rng = random.Random(length)
    sound = shard.read_bytes()
    first = min(stored.offset for stored in open_checkpoint(folder).tensors.values() if stored.file == shard)
    missed = []
    for start in rng.choices(range(BLOCK * (first // BLOCK + 1), len(sound) - BLOCK, BLOCK), k=40):
        end = min(start + length, len(sound))
        write_zeros(shard, start, end - start)
        checkpoint = open_checkpoint(folder)
        try:
            for name, stored in checkpoint.tensors.items():
                if stored.file == shard and start - stored.size < stored.offset < end:
                    checkpoint.read(name)
            missed.append(start)
        except CheckpointError as error:
            assert str(error).startswith(f"{shard} is damaged or not fully downloaded")
        with shard.open("r+b") as file:
            file.seek(start)
            file.write(sound[start:end])
    return missed


@pytest.mark.parametrize("length", [BLOCK, 1 << 17, 1 << 30])
@pytest.mark.parametrize(("family", "shard"), [("v4", "model-00003-of-00004"), ("granite", "model")])
def test_a_hole_anywhere_is_refused(request, family, shard, length):
    folder = request.getfixturevalue(family)
    assert missed_holes(folder, folder / f"{shard}.safetensors", length) == []


@pytest.mark.parametrize(
    ("family", "name", "start", "end"),
    [
        ("v4", f"{EXPERT}.w1.weight", 0.5, 0.75),
        ("v4", f"{EXPERT}.w1.weight", 0.5, 1),
        ("v4", f"{EXPERT}.w1.weight", 0.999, 1),
        ("v4", f"{EXPERT}.w2.scale", 0, 1),
        ("v4", f"{EXPERT}.w2.scale", 0.5, 0.51),
        ("v4", "layers.1.attn.wq_b.scale", 0, 1),
        ("v4", "layers.1.attn.wq_b.weight", 0, 1),
        ("v4", "layers.1.attn.wq_b.weight", 0.25, 0.5),
        ("v4", "layers.1.hc_ffn_fn", 0.31, 0.35),
        ("v4", "layers.0.ffn.gate.tid2eid", 0.305, 0.705),
        ("v4", "embed.weight", 0.305, 0.5),
        ("v4", "norm.weight", 0, 1),
        ("granite", STACK, 0.35, 0.6),
    ],
)
def test_the_refusal_names_the_file_and_the_tensor(request, family, name, start, end):
    folder = request.getfixturevalue(family)
    file = zero(folder, name, start, end)
    with pytest.raises(CheckpointError) as error:
        read_all(folder)
    assert str(error.value).startswith(str(file)) and f"a hole of zeros in {name}." in str(error.value)


def test_a_sparse_end_stops_the_start(v4):
    shard = v4 / "model-00003-of-00004.safetensors"
    size = shard.stat().st_size
    os.truncate(shard, size - 100_000)
    os.truncate(shard, size)
    with pytest.raises(CheckpointError, match=f"{shard.name} is damaged or not fully downloaded"), running(v4):
        pass


@pytest.mark.parametrize(("matrices", "loads"), [(1, True), (2, False), (3, True), (8, False), (36, True)])
def test_an_end_of_whole_matrices_must_be_one_matrix_or_whole_experts(v4, matrices, loads):
    stored = open_checkpoint(v4).tensors[f"{EXPERT}.w1.weight"]
    write_zeros(stored.file, stored.stamp.size - matrices * stored.size, matrices * stored.size)
    with nullcontext() if loads else pytest.raises(CheckpointError, match="hole of zeros"):
        read_all(v4)


def test_v4_with_dead_experts_and_unused_rows_starts(v4):
    for name in open_checkpoint(v4).tensors:
        if name.startswith((EXPERT, "layers.2.ffn.experts.")) or name.endswith((".bias", "_base", "attn_sink", ".ape")):
            zero(v4, name)
        elif name.startswith("layers.0.ffn.experts.") and name.endswith(".weight"):
            zero(v4, name)  # and their scales are not
    for name in ("embed.weight", "head.weight"):
        zero(v4, name, 0.8, 1)
        zero(v4, name, 0.1, 0.2)
    zero(v4, "layers.0.ffn.gate.weight")
    zero(v4, "layers.1.ffn.gate.weight", 0.5, 1)
    with running(v4) as harness:
        assert len(harness.generate([5, 6], 2)) == 2


def test_a_stack_with_dead_experts_is_read(granite):
    zero(granite, STACK, 0.3, 0.6)
    checkpoint = open_checkpoint(granite)
    dead = [expert for expert in range(10) if not checkpoint.read(STACK, expert).any()]
    assert dead == [3, 4, 5] and read_all(granite)


@pytest.mark.parametrize("share", [0.002, 0.02, 0.5, 0.98])
@pytest.mark.parametrize("axis", ["rows", "columns"])
def test_dead_channels_are_no_hole(share, axis):
    rng = np.random.default_rng(0)
    matrix = rng.integers(0, 256, (1024, 1024), np.uint8)
    channels = matrix if axis == "rows" else matrix.T
    channels[rng.random(1024) < share] = 0
    assert not has_hole(f"{EXPERT}.w1.weight", matrix, may_be_zero=True)


def test_a_large_matrix_is_judged_by_the_same_rules():
    matrix = np.ones((5000, 8192), np.uint8)
    matrix[1000:4500] = 0
    assert has_hole("wq_b.weight", matrix, may_be_zero=False) and has_hole("w1.weight", matrix, may_be_zero=True)
    assert not has_hole("embed.weight", matrix, may_be_zero=False)
    matrix[4500, :4096] = 0
    assert has_hole("embed.weight", matrix, may_be_zero=False)


@pytest.mark.parametrize(
    "options", [{"draft": "dspark", "sparse": True}, {"draft": "mtp", "experts": 6}, {"experts": 384}], ids=str
)
def test_synthetic_checkpoints_are_read_and_their_holes_are_seen(tmp_path, options):
    write_checkpoint(tmp_path, layers=2, **options)
    assert read_all(tmp_path)
    zero(tmp_path, "head.weight", 0.3001, 0.4001)
    with pytest.raises(CheckpointError, match=r"hole of zeros in head\.weight"):
        read_all(tmp_path)
